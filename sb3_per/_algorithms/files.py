"""How our DQNs, and their buffers, are saved and loaded."""

from __future__ import annotations

import contextlib
import io
import pickle
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._algorithms import migration
from sb3_per._algorithms.setup import DQNSetup
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.state import with_n_envs
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._store.files.container import SIGNATURE
from sb3_per._training import generators, handover
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.warn import warn

_Model = TypeVar("_Model", bound="DQNFiles")


def _expanded(path: Any) -> Any:
    return checks.path("path", path) if isinstance(path, (str, Path)) else path


class DQNFiles(DQNSetup):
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
        """As in SB3, but a seeded run's generators do not start again. A stock DQN's file loads too."""
        overridden = {*kwargs, *(custom_objects or ())}
        model = super().load(
            _expanded(path), env, device, custom_objects, *args, _overridden_by_load=overridden, **kwargs
        )
        if model.seed is not None and model.num_timesteps:
            generators.move_on(model)
        return model

    def save(self, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """As in SB3."""
        super().save(_expanded(path), *args, **kwargs)

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """As in SB3."""
        super().set_parameters(_expanded(load_path_or_dict), *args, **kwargs)
        self._tune_optimizer()

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """As in SB3, but an interrupted save leaves the previous file whole."""
        if not isinstance(path, (str, Path)):
            return super().save_replay_buffer(path)
        with replacing(path if Path(path).suffix else f"{path}.pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load one of our buffers, pickled or written by its ``save``, or convert a stock one.

        The buffer is adapted to the model's ``n_envs``. If this raises, the model keeps the buffer it had.
        """
        current = self.replay_buffer
        try:
            loaded = self._read_buffer(path, truncate_last_traj)
        finally:
            self.replay_buffer = current
        if migration.replaces(cast(type, self.replay_buffer_class), type(loaded)):
            loaded = migration.copy_stock_buffer(loaded, self._new_buffer())
        if isinstance(loaded, SumTreeReplayBuffer):
            if loaded.n_envs != self.n_envs:
                loaded = with_n_envs(loaded, self.n_envs)
            self._adopt_buffer(loaded)
        else:
            if self._uses_our_buffer():
                warn(f"The loaded {type(loaded).__name__} has no priorities, so training uses none.")
            self.replay_buffer = loaded

    def _read_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool) -> ReplayBuffer:
        file = open_path(_expanded(path), "r", suffix="pkl")
        with file if file is not path else contextlib.nullcontext():
            start, signature = file.tell(), file.read(len(SIGNATURE))
            file.seek(start)
            if signature == SIGNATURE:
                return SumTreeReplayBuffer.load(cast(BinaryIO, file), self.device, n_envs=self.n_envs)
            before = self.replay_buffer
            try:
                super().load_replay_buffer(file, truncate_last_traj)
            except (pickle.UnpicklingError, EOFError, AssertionError) as error:
                # SB3 also asserts that a hindsight buffer has an env at once. Ours gets it from set_env.
                if self.replay_buffer is before or not isinstance(self.replay_buffer, ReplayBuffer):
                    raise ValueError(f"{path} is cut short or is no saved replay buffer: {error}") from error
                self.replay_buffer.device = self.device
            return cast(ReplayBuffer, self.replay_buffer)

    def _adopt_buffer(self, buffer: SumTreeReplayBuffer) -> None:
        check_same_spaces(buffer, self)
        handover.hand_over(self, buffer, self._buffer_keywords())
        self.replay_buffer = buffer
