"""What the learner's model has to tell its actors."""

from __future__ import annotations

import pickle
import secrets
from typing import Any

import numpy as np

from sb3_per._actors.actor import MOST_ENVS
from sb3_per._actors.messages import Orders
from sb3_per._training.stock import loop

_NEXT_SEED = "_sb3_per_next_actor_seed"  # on the model, so that its files keep it


class Commander:
    def __init__(self, model: Any, n_actors: int, epsilon_ladder: bool, sends_errors: bool) -> None:
        self._model = model
        # Ape-X's (Horgan et al. 2018)
        self._ladder = (0.4 ** np.linspace(1, 8, n_actors)).tolist() if epsilon_ladder else None
        unused = ("critic",) if sends_errors else ("critic", "target")
        self._parts = {
            name: part for name, part in model.policy.named_children() if not any(word in name for word in unused)
        }

    def new_seed(self) -> int:
        """The first of ``MOST_ENVS`` that no actor of this run has had."""
        origin = secrets.randbits(32) if self._model.seed is None else self._model.seed
        seed = vars(self._model).get(
            _NEXT_SEED, int(np.random.SeedSequence(origin).generate_state(1)[0]) // MOST_ENVS * MOST_ENVS
        )
        vars(self._model)[_NEXT_SEED] = (seed + MOST_ENVS) % 2**32
        return seed

    @property
    def weights_version(self) -> int:
        return loop.n_updates(self._model)

    def weights(self) -> bytes:
        """Of the networks that acting needs."""
        states = {name: part.state_dict() for name, part in self._parts.items()}
        arrays = {
            name: {key: tensor.numpy(force=True) for key, tensor in state.items()} for name, state in states.items()
        }
        return pickle.dumps(arrays, pickle.HIGHEST_PROTOCOL)

    def orders(self, actor: int) -> bytes:
        model = self._model
        rate = loop.exploration_rate(model) if self._ladder is None else self._ladder[actor]
        normalizer = model.get_vec_normalize_env()
        return pickle.dumps(Orders(model.num_timesteps < model.learning_starts, rate, normalizer))
