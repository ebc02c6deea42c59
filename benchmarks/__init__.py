"""Measurements behind docs/performance.md and docs/results.md. Run them as modules from the repository's root."""
