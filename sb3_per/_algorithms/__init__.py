"""Our algorithms."""
