"""Tries shapes and layouts until operators explain a kernel."""
