"""Seeds for actors, of which a run gives out none twice."""

from __future__ import annotations

import secrets

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

MOST_ENVS = 4_096  # of one actor, and so the distance between two actors' seeds

_N_TAKEN = "_sb3_per_next_actor_seed"  # an attribute of the model, so that its file keeps it
_N_SEEDS = 2**32


class ActorSeeds:
    """Counts seeds up from a start that the model's seed decides, or chance if the model has none."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._entropy = secrets.randbits(32)

    def take(self, count: int) -> int:
        """Reserve so many consecutive seeds, and return the first."""
        entropy = self._entropy if self._model.seed is None else self._model.seed
        start = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        start -= start % count  # so that no range runs past the largest seed
        n_taken = vars(self._model).get(_N_TAKEN, 0)
        vars(self._model)[_N_TAKEN] = (n_taken + count) % _N_SEEDS
        return (start + n_taken) % _N_SEEDS
