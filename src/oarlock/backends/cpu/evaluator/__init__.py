"""The native code that runs any program, written in the kernel language."""
