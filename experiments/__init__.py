"""Benchmarks and studies. Run each from the checkout: python -m experiments.NAME --help."""
