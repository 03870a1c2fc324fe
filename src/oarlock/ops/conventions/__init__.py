"""Ops with the arguments and edge cases of the Paddle family: its files and `NetBuilder` both use them."""
