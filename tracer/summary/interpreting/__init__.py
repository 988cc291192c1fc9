"""Runs a function's code once, with symbolic loop counters."""
