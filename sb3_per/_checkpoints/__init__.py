"""Checkpoints of a whole run: model, buffer, ``VecNormalize`` and random generators as one unit."""
