"""Back ends: they turn a graph into a `Program` of kernels."""
