"""A site as a formula inside loops, and its code in the kernel language, for any target."""
