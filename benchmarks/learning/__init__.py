"""The learning studies behind docs/results.md."""
