"""The random generators of a run.

SB3's ``load`` seeds them all as at the run's start, so a resumed run would play its first steps a second time.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of


def seed_for_resuming(model: BaseAlgorithm) -> int:
    """Return a seed of 31 bits that depends only on the run and on its step count."""
    origin = int(model.start_time) if model.seed is None else model.seed
    (word,) = np.random.SeedSequence([origin, model.num_timesteps]).generate_state(1)
    return int(word) >> 1


def move_on(model: BaseAlgorithm) -> None:
    """Seed all generators for the step at which a loaded model was saved."""
    seed = seed_for_resuming(model)
    random.seed(seed)
    np.random.seed(seed)
    th.manual_seed(seed)
    model.action_space.seed(seed)
    if model.env is not None:
        with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not take a seed
            model.env.seed(seed + 1)
    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, SumTreeReplayBuffer) and buffer.n_transitions == 0:  # a loaded buffer brings its own state
        buffer_seed = np.random.randint(2**31 - 1)
        store_of(buffer).random.bit_generator.state = np.random.PCG64(buffer_seed).state


class SavedGenerators(TypedDict):
    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: bytes
    cuda: bytes | None
    actions: Mapping[str, Any]
    buffer: Mapping[str, Any]  # older checkpoints lack it


class Generators(NamedTuple):
    """Saves and restores all of a model's generators but those of its envs, which are out of reach."""

    model: OffPolicyAlgorithm

    def state_dict(self) -> SavedGenerators:
        device = self.model.device
        cuda_state = _as_bytes(th.cuda.get_rng_state(device)) if device.type == "cuda" else None
        _, words, *rest = np.random.get_state()
        return SavedGenerators(
            python=random.getstate(),
            numpy=("MT19937", np.asarray(words).tolist(), *rest),
            torch=_as_bytes(th.get_rng_state()),
            cuda=cuda_state,
            actions=self.model.action_space.np_random.bit_generator.state,
            buffer=self._of_buffer().state,
        )

    def load_state_dict(self, saved: SavedGenerators) -> None:
        device = self.model.device
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        th.set_rng_state(_as_tensor(saved["torch"]))
        if saved["cuda"] is not None and device.type == "cuda":
            th.cuda.set_rng_state(_as_tensor(saved["cuda"]), device)
        self.model.action_space.np_random.bit_generator.state = saved["actions"]
        if "buffer" in saved:  # the buffer's file has this state too, but move_on may have seeded it since
            self._of_buffer().state = saved["buffer"]

    def _of_buffer(self) -> np.random.BitGenerator:
        return store_of(our_buffer(self.model, "a checkpoint")).random.bit_generator


def _as_bytes(state: th.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> th.Tensor:
    return th.tensor(list(state), dtype=th.uint8, device="cpu")
