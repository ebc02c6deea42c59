"""Fits a ``VecNormalize`` to stored steps, for a model that learns from those before it has played any."""

from __future__ import annotations

import pickle
from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers.serving.handover import WAS_NORMALIZED, check_has_statistics
from sb3_per._core import Ending, Transitions
from sb3_per._datasets.blocks import by_episode, steps_per_block
from sb3_per._envs.normalizers import has_statistics, observation_moments, statistics_of
from sb3_per._store.layout import subspaces
from sb3_per._store.store import Store
from sb3_per._util.warn import warn


def prepare_normalizer(model: BaseAlgorithm, store: Store) -> None:
    """Give the model's ``VecNormalize`` the statistics of the stored steps, unless it has some already."""
    check_has_statistics(model)
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return
    _warn_if_reshaped_outside(model, normalizer)
    if normalizer.training and not has_statistics(normalizer):
        _fit(normalizer, store)
    vars(model)[WAS_NORMALIZED] = has_statistics(normalizer)


def normalizer_of(model: BaseAlgorithm) -> VecNormalize | None:
    """Return the ``VecNormalize`` of the model's env, or the one in the file that it was loaded from without an env."""
    saved = statistics_of(model) if model.env is None else None
    if saved:
        return pickle.loads(saved)
    check_has_statistics(model)
    return model.get_vec_normalize_env()


def _warn_if_reshaped_outside(model: BaseAlgorithm, normalizer: VecNormalize) -> None:
    """Warn of an env with which ``learn()`` would fail, since SB3 stores observations as the normalizer saw them."""
    outer = subspaces(model.observation_space)
    inner = subspaces(normalizer.observation_space)
    if any(inner[key].shape != outer[key].shape for key in inner.keys() & outer.keys()):
        warn(
            "A wrapper outside VecNormalize changes the observations' shape, so this env cannot serve to go on online. "
            "Put VecFrameStack, and for channel-last images VecTransposeImage, inside it, as in "
            "VecNormalize(VecTransposeImage(env))."
        )


def _fit(normalizer: VecNormalize, store: Store) -> None:
    """Give a normalizer the statistics that it would have if it had seen the stored steps."""
    # New moments are fitted first, so that a refusal leaves the normalizer as it was.
    own_moments = observation_moments(normalizer) if normalizer.norm_obs else {}
    of_observations = {key: RunningMeanStd(epsilon=0, shape=own.mean.shape) for key, own in own_moments.items()}
    of_returns = RunningMeanStd(epsilon=0)
    keys = store.layout.keys or (None,)
    with store.lock:
        for indices in _indices_by_stream(store):
            with store.locating(indices) as steps:
                order, endings = by_episode(*steps.episodes())
                rewards = steps.rewards()[order, 0]
                of_returns.update(running_returns(rewards, endings, normalizer.gamma))
                for block in _blocks_of(steps, steps_per_block(store.layout)):
                    for key, moments in of_observations.items():
                        moments.update(block.observation(keys.index(key), False).astype(np.float64))

    if not all(np.isfinite(moments.var).all() for moments in of_observations.values()):
        raise ValueError(
            "the stored observations hold NaN or infinity, so VecNormalize would turn all of them into NaN: "
            "replace those values, and load the data again"
        )
    for key, moments in of_observations.items():
        vars(own_moments[key]).update(vars(moments))
    vars(normalizer.ret_rms).update(vars(of_returns))


def _indices_by_stream(store: Store) -> Iterator[np.ndarray]:
    """Yield the indices of each stream that has steps. A keeping stream is left out, since it holds copies."""
    for name, settings in store.options.streams.items():
        if "keep" not in settings:
            indices = store.stored_indices(name)
            if len(indices):
                yield indices


def _blocks_of(steps: Transitions, size: int) -> Iterator[Transitions]:
    """Yield the steps a few at a time, since all their observations together may not fit into memory."""
    for start in range(0, len(steps), size):
        end = min(start + size, len(steps))
        yield steps.take(np.arange(start, end, dtype=np.int64))


def running_returns(rewards: np.ndarray, endings: np.ndarray, gamma: float) -> np.ndarray:
    """Return what ``VecNormalize`` tracks: ``returns[t] = gamma * returns[t - 1] + rewards[t]``, within each episode.

    Both arrays have shape ``(n_steps,)``, and are in the order of the episodes.
    """
    returns = rewards.astype(np.float64)
    continues_episode = np.append(False, endings[:-1] == Ending.GOES_ON)
    # factors[t] is the weight in returns[t] of the partial sum that lies `distance` steps back. Each pass doubles how
    # far the sums reach, so there is no loop over the steps.
    factors = gamma * continues_episode
    distance = 1
    while factors.any():
        returns[distance:] += factors[distance:] * returns[:-distance]
        factors[distance:] *= factors[:-distance]
        distance *= 2
    return returns
