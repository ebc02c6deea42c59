"""Policies saved by version 0.1.0 name this path."""

from sb3_per._policies.dueling import DuelingHead, DuelingQNetwork, _blank_policy

__all__ = ["DuelingHead", "DuelingQNetwork", "_blank_policy"]
