"""Kinds of network. Each says how outputs are read, which inputs count, what success is, and the loss."""
