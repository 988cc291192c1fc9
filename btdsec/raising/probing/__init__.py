"""Identifies a kernel by running it on chosen inputs, where its code cannot be summarised."""
