"""Attacks on a recovered network, and their measurement on the binary."""
