"""Kernels for the ops whose results have a size that depends on the data."""
