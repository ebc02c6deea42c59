"""The random generators of a run. SB3's ``load`` starts them all again, so the first steps would be played twice."""

from __future__ import annotations

import contextlib
import random
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of


def seed_for_resuming(model: BaseAlgorithm) -> int:
    """Differs from that of every other moment of the run, and is the same each time that this one is resumed."""
    origin = int(model.start_time) if model.seed is None else model.seed
    return int(np.random.SeedSequence([origin, model.num_timesteps]).generate_state(1)[0] >> 1)


def move_on(model: BaseAlgorithm) -> None:
    """Seed everything for the moment at which a loaded model was saved."""
    seed = seed_for_resuming(model)
    for start in (random.seed, np.random.seed, th.manual_seed, model.action_space.seed):
        start(seed)
    if model.env is not None:
        with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not take a seed
            model.env.seed(seed + 1)
    if isinstance(buffer := getattr(model, "replay_buffer", None), SumTreeReplayBuffer) and not buffer.n_transitions:
        store_of(buffer).random.bit_generator.state = np.random.PCG64(np.random.randint(2**31 - 1)).state


class Generators(NamedTuple):
    """All but the env's own, which is out of reach."""

    model: Any

    def state_dict(self) -> dict[str, Any]:
        (_, words, *rest), device = np.random.get_state(), self.model.device
        return {
            "python": random.getstate(),
            "numpy": ("MT19937", np.asarray(words).tolist(), *rest),
            "torch": th.get_rng_state().numpy().tobytes(),
            "cuda": th.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None,
            "actions": self.model.action_space.np_random.bit_generator.state,
            "buffer": store_of(self.model.replay_buffer).random.bit_generator.state,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        th.set_rng_state(th.tensor(list(saved["torch"]), dtype=th.uint8, device="cpu"))
        if saved["cuda"] is not None and self.model.device.type == "cuda":
            th.cuda.set_rng_state(th.tensor(list(saved["cuda"]), dtype=th.uint8, device="cpu"), self.model.device)
        self.model.action_space.np_random.bit_generator.state = saved["actions"]
        if "buffer" in saved:  # its file has it too, but move_on may have seeded it since
            store_of(self.model.replay_buffer).random.bit_generator.state = saved["buffer"]
