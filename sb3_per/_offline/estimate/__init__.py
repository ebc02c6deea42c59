"""``estimate_return``: what a policy would earn, from a log alone."""
