"""Benchmarks and studies. Run each from the checkout: python -m experiments.NAME --help."""

import btdsec  # noqa: F401  (it turns telemetry off, which must precede a script's import of onnxruntime)
