"""``VecNormalize``'s statistics, from stored steps."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers.serving.handover import LOST_STATISTICS, WAS_NORMALIZED
from sb3_per._core import Ending
from sb3_per._datasets.blocks import by_episode, steps_per_block
from sb3_per._envs.normalizers import has_statistics
from sb3_per._store.layout import subspaces
from sb3_per._store.store import Store
from sb3_per._util.warn import warn


def prepare_normalizer(model: Any, store: Store) -> None:
    """Before a model learns from stored steps alone."""
    check_has_statistics(model)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        _warn_if_reshaped_outside(model, normalizer)
        if normalizer.training and not has_statistics(normalizer):
            _fit(normalizer, store)
        vars(model)[WAS_NORMALIZED] = has_statistics(normalizer)


def check_has_statistics(model: Any) -> None:
    """A stock model's file does not hold them, and neither did ours before version 0.3.0."""
    normalizer = model.get_vec_normalize_env()
    if vars(model).get(WAS_NORMALIZED) and (normalizer is None or not has_statistics(normalizer)):
        raise ValueError(LOST_STATISTICS)


def _warn_if_reshaped_outside(model: Any, normalizer: VecNormalize) -> None:
    """Online, SB3 would store the normalizer's own observations."""
    outer, inner = subspaces(model.observation_space), subspaces(normalizer.observation_space)
    if any(inner[key].shape != outer[key].shape for key in inner.keys() & outer.keys()):
        warn(
            "A wrapper outside VecNormalize changes the observations' shape, so this env cannot serve to go on online. "
            "Put VecFrameStack, and for channel-last images VecTransposeImage, inside it, as in "
            "VecNormalize(VecTransposeImage(env))."
        )


def _fit(normalizer: Any, store: Store) -> None:
    """Give it what it would have if it had seen the stored steps."""
    blank: Any = getattr(normalizer, "obs_rms", {}) if normalizer.norm_obs else {}
    blank = blank if isinstance(blank, dict) else {None: blank}
    moments = {key: RunningMeanStd(0, one.mean.shape) for key, one in blank.items()}
    of_returns, keys, size = RunningMeanStd(0), store.layout.keys or (None,), steps_per_block(store.layout)
    with store.lock:
        originals = [name for name, settings in store.options.streams.items() if "keep" not in settings]
        for indices in filter(len, map(store.stored_indices, originals)):
            with store.locating(indices) as steps:
                order, endings = by_episode(*steps.episodes())
                of_returns.update(running_returns(steps.rewards()[order, 0], endings, normalizer.gamma))
                for start in range(0, len(indices), size):
                    block = steps.take(np.arange(start, min(start + size, len(indices)), dtype=np.int64))
                    for key, one in moments.items():
                        one.update(block.observation(keys.index(key), False).astype(np.float64))
    if not all(np.isfinite(one.var).all() for one in moments.values()):
        raise ValueError(
            "the stored observations hold NaN or infinity, so VecNormalize would turn all of them into NaN: "
            "replace those values, and load the data again"
        )
    for key, one in moments.items():
        blank[key].__dict__.update(vars(one))
    vars(normalizer.ret_rms).update(vars(of_returns))


def running_returns(rewards: np.ndarray, endings: np.ndarray, gamma: float) -> np.ndarray:
    """``gamma * the one before + reward`` within each episode. Each pass doubles how far back the sums reach."""
    returns, factors = rewards.astype(np.float64), gamma * np.append(False, endings[:-1] == Ending.GOES_ON)
    distance = 1
    while factors.any():
        returns[distance:] += factors[distance:] * returns[:-distance]
        factors[distance:] *= factors[:-distance]
        distance *= 2
    return returns
