"""Libraries from PyTorch's AOTInductor, which call libtorch through its C interface."""
