"""Finds the kernels of a program, and has each one identified."""
