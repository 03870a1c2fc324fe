"""Runs a program on a GPU. Its kernels are written as shapes call for them, so this is part of the driver."""
