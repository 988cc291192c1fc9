"""Networks that are one function with no graph beside it: generated C, Glow bundles and firmware."""
