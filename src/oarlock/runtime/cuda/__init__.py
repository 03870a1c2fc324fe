"""Runs programs on an NVIDIA GPU, through its driver alone."""
