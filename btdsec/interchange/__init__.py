"""Readers of model files that other tools wrote. Each gives a graph, and none runs anything from the file."""
