"""Pickles of version 0.1.0 name this path."""

from sb3_per._buffers.batches import OneStep

__all__ = ["OneStep"]
