"""From a file to the formula of each element that its kernels write. Knows no operators."""
