"""Chains of layers that run depth first, a few rows at a time."""
