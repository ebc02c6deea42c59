"""Saving and loading a model and its buffer."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_per._buffers import opening
from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._checkpoints import generators
from sb3_per._dqn import migration
from sb3_per._dqn.building import Building
from sb3_per._envs import masks, normalizers
from sb3_per._loop.own_algorithm import TRANSIENT
from sb3_per._loop.refilling import REFILLS_UNTIL
from sb3_per._networks import weights
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.patching import temporarily

_Model = TypeVar("_Model", bound="Files")
_Source = str | Path | io.BufferedIOBase
_REBUILT = ("_stepper", "_branches", "_precision")  # parts that are never saved
_OF_THIS_PROCESS = ("_only_plays", "_masks", "_follower", "_given_warnings")


def _expanded(path: _Source) -> _Source:
    """Expand a path's ``~``. An open file stays as it is."""
    if isinstance(path, (str, Path)):
        return checks.path("path", path)
    return path


def _writing(path: _Source, suffix: str) -> contextlib.AbstractContextManager[Any]:
    """Open a file that replaces the old one only once it is whole. As in SB3, a path without a suffix gets one."""
    if not isinstance(path, (str, os.PathLike)):
        return contextlib.nullcontext(path)
    if not Path(path).suffix:
        path = f"{os.fspath(path)}{suffix}"
    return replacing(path)


class Files(Building):
    """The side of our DQN that saves and loads."""

    @classmethod
    def load(
        cls: type[_Model],
        path: str | Path | io.BufferedIOBase,
        env: gym.Env | VecEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> _Model:
        """Load a model as SB3 does, with the settings and the network that it was trained with.

        An env without ``VecNormalize`` statistics gets the saved ones. A seeded run's generators do not start again.
        A stock DQN's file loads too.
        """
        kwargs[migration.OVERRIDDEN] = {*kwargs, *(custom_objects or ())}
        path = _expanded(path)
        statistics = normalizers.statistics_in(path)
        if env is not None and statistics is not None:
            env = normalizers.with_statistics(cls._wrap_env(env), statistics)
        model = super().load(path, env, device, custom_objects, *args, **kwargs)
        if statistics is None:
            normalizers.note_unknown(model)
        if model.seed is not None and model.num_timesteps:
            generators.move_on(model)
        return model

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model as SB3 does, with ``VecNormalize``'s statistics. An interrupted save leaves the old file."""
        statistics = {normalizers.STATISTICS: normalizers.statistics_of(self)}
        with temporarily(self, policy_class=self._bound_policy_class(), **statistics), _writing(path, ".zip") as file:
            super().save(file, exclude, include)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_REBUILT, *_OF_THIS_PROCESS, *weights.BATCH_STATISTICS]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (*_REBUILT, *TRANSIENT)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._check_options()
        if self.action_masking:
            masks.refuse_predictions(self.policy)
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            self._equip_buffer(store_of(self.replay_buffer))

    def get_parameters(self) -> dict[str, dict]:
        """Give the weights as SB3 does, with the same keys whether or not a network is compiled."""
        return {name: weights.plain_keys(state) for name, state in super().get_parameters().items()}

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Take weights as SB3 does. From a file, an env without ``VecNormalize`` statistics gets those too."""
        given = load_path_or_dict
        statistics = None
        if not isinstance(given, dict):
            path = _expanded(given)
            statistics = normalizers.statistics_in(path)
            _, given, _ = load_from_zip_file(path, load_data=False, device=self.device)
        if "policy" in given:
            migration.check_same_network(self.q_net, given["policy"])
            given = {**given, "policy": weights.keys_of(self.policy, given["policy"])}
        super().set_parameters(given, *args, **kwargs)
        if statistics and self.env is not None and not normalizers.has_own_statistics(self.env):
            super().set_env(self._wrap_env(normalizers.with_statistics(self.env, statistics)))
        self._prepare_optimizer()

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Pickle the buffer, or write a ``.sb3per`` file. An interrupted save leaves the old file whole."""
        if opening.names_our_format(path):
            return our_buffer(self, f"a file named {opening.SUFFIX}").save(cast(Any, path))
        with _writing(path, ".pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load one of our buffers, pickled or written by its ``save``, or convert a stock one.

        The data goes into the buffer that the model asks for, with its priorities. If this raises, the model keeps the
        buffer it had.
        """
        buffer = opening.open_for(self, path)
        self._prepare_buffer(buffer)
        if isinstance(buffer, HerReplayBuffer):
            if self.env is not None:
                buffer.set_env(self.env)
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        self.replay_buffer = buffer
        vars(self).pop(REFILLS_UNTIL, None)
