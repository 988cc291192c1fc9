"""An executable that wraps a kernel library, run whole under a debugger so that any stretch of it can be replayed."""
