"""Seeds for actors, of which a run gives out none twice."""

from __future__ import annotations

import secrets

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

_N_TAKEN = "_sb3_per_next_actor_seed"  # an attribute of the model, so that its file keeps it
_N_SEEDS = 2**32


class ActorSeeds:
    """A model with another seed gets others."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._entropy = secrets.randbits(32)

    def take(self, count: int) -> int:
        """The first of so many consecutive ones."""
        origin = self._entropy if self._model.seed is None else self._model.seed
        first = int(np.random.SeedSequence(origin).generate_state(1)[0]) // count * count
        n_taken = vars(self._model).get(_N_TAKEN, 0)
        vars(self._model)[_N_TAKEN] = (n_taken + count) % _N_SEEDS
        return (first + n_taken) % _N_SEEDS
