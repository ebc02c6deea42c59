"""Keeps from users SB3's warning that ``n_steps`` is ignored, which is false for our buffers."""

from __future__ import annotations

import warnings
from typing import Any

from stable_baselines3.common import off_policy_algorithm

from sb3_per._buffers.attributes import StockAttributes
from sb3_per._buffers.serving.callers import calling
from sb3_per._util.patching import Overlay


def _warn_unless_false(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    caller = calling("_setup_model") if str(message).startswith("`n_steps=") else None
    buffer_class = None if caller is None else caller.model.replay_buffer_class
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, StockAttributes)):
        warnings.warn(message, category, stacklevel + 1, *args, **kwargs)


# SB3 warns before it calls the buffer. A filter would not do, since users and test runners put theirs in front of it.
vars(off_policy_algorithm)["warnings"] = Overlay(warnings, warn=_warn_unless_false)
