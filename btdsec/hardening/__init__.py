"""Adversarial fine-tuning of a recovered classifier, written back into its binary and attacked afresh."""
