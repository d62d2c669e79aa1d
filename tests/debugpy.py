"""Hides the debugger from the tests' kernels, which have this folder on their path. It is half of a kernel's start."""

raise ImportError("the tests' kernels have no debugger")
