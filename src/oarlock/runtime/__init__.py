"""The runtime: it binds sizes, plans memory and runs a back end's program."""
