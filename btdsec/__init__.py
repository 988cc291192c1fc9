"""Recover a neural network from its compiled binary, and measure attacks on that binary."""
