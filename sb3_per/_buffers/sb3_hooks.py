"""Steps in at the two places where SB3 acts before any of our code is called. Other buffers are not affected."""

from __future__ import annotations

import io
import pathlib
import warnings
from typing import Any

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.save_util import load_from_pkl

from sb3_per._buffers.adoption import adopt, asks_for_ours
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.opening import open_for
from sb3_per._buffers.serving.callers import calling
from sb3_per._util.patching import Overlay


def _warn_unless_false(
    message: str, category: type[Warning] | None = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    """Pass on each of SB3's warnings, except that one of our buffers would ignore ``n_steps``.

    A filter would not do, since users put their own in front of it.
    """
    if str(message).startswith("`n_steps="):
        caller = calling("_setup_model")
        if caller is not None and asks_for_ours(caller.model):
            return
    warnings.warn(message, category, stacklevel + 1, *args, **kwargs)


def _load_what_is_asked_for(path: str | pathlib.Path | io.BufferedIOBase, verbose: int = 0) -> object:
    """Load a buffer as the kind that the model asks for.

    SB3's own ``load_replay_buffer`` would put any saved buffer in the place of ours, and train without priorities.
    """
    caller = calling("load_replay_buffer")
    if caller is not None and asks_for_ours(caller.model):
        return open_for(caller.model, path)
    loaded = load_from_pkl(path, verbose)
    if caller is not None and isinstance(loaded, SumTreeReplayBuffer):
        adopt(caller.model, loaded)
    return loaded


_sb3s_globals = vars(off_policy_algorithm)
_sb3s_globals["warnings"] = Overlay(warnings, warn=_warn_unless_false)
_sb3s_globals["load_from_pkl"] = _load_what_is_asked_for
