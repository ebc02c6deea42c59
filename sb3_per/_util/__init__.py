"""Plumbing that knows nothing of replay."""
