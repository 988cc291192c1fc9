"""Symbolic machine values, path conditions, loops and memory: what an instruction acts on."""
