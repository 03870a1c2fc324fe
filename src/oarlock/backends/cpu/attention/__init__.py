"""Attention as one op, whose scores are never stored and whose keys and values are read where they lie."""
