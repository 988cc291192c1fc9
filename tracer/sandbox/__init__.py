"""The confined child process, and its parent's side."""
