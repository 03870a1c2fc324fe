"""The kernels that are no dense product: loop nests, scans, scatters and sorts."""
