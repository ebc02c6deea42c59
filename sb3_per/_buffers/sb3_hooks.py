"""The two places at which SB3 acts before any of our code is called. For other buffers, both do what they did."""

from __future__ import annotations

import warnings
from typing import Any

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.save_util import load_from_pkl

from sb3_per._buffers.adoption import adopt, asks_for_ours
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.opening import open_for
from sb3_per._buffers.serving.callers import calling
from sb3_per._util.patching import Overlay


def _warn_unless_false(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    """SB3 says that ``n_steps`` is ignored. A filter would not do, since users put theirs in front of it."""
    caller = calling("_setup_model") if str(message).startswith("`n_steps=") else None
    if caller is None or not asks_for_ours(caller.model):
        warnings.warn(message, category, stacklevel + 1, *args, **kwargs)


def _load_what_is_asked_for(path: Any, verbose: int = 0) -> Any:
    """SB3's ``load_replay_buffer`` would put any saved buffer in the place of ours, and train without priorities."""
    caller = calling("load_replay_buffer")
    if caller is not None and asks_for_ours(caller.model):
        return open_for(caller.model, path)
    loaded = load_from_pkl(path, verbose)
    if caller is not None and isinstance(loaded, SumTreeReplayBuffer):
        adopt(caller.model, loaded)
    return loaded


vars(off_policy_algorithm).update(
    warnings=Overlay(warnings, warn=_warn_unless_false), load_from_pkl=_load_what_is_asked_for
)
