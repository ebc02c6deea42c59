"""``train`` and ``enjoy``: all that reaches into RL Zoo."""
