"""Direct and depthwise convolution, plain or transposed."""
