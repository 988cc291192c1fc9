"""IREE modules: host bytecode that records commands, and a library of kernels that the commands dispatch."""
