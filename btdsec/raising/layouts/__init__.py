"""How a tensor may lie in a buffer."""
