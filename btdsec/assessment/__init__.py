"""The task `assess`: decompile, attack within a time budget, and report findings to a client. See docs/assess.md."""
