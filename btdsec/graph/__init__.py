"""The recovered network as a graph of standard operators."""
