"""What the learner's model has to tell its actors."""

from __future__ import annotations

import math
import pickle
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_per._actors.actor import MOST_ENVS
from sb3_per._actors.messages import Orders
from sb3_per._actors.seeds import ActorSeeds
from sb3_per._actors.weights import acting_weights, sample_of_weights

_ORDERS_BETWEEN_SAMPLES = 3


class OrderWriter:
    def __init__(self, model: Any, n_actors: int, chunk_steps: int, epsilon_ladder: bool, sends_errors: bool) -> None:
        self._model = model
        self._n_actors = n_actors
        self._chunk_steps = chunk_steps
        self._first_step = model.num_timesteps
        # Ape-X's (Horgan et al. 2018)
        self._ladder = (0.4 ** np.linspace(1, 8, n_actors)).tolist() if epsilon_ladder else None
        self._seeds = ActorSeeds(model)
        self._sends_errors = sends_errors
        self._sample, self._sampled_at, self._n_orders = b"", (-1, False), 0

    def new_seed(self) -> int:
        """The first of ``MOST_ENVS`` that no actor of this run has had."""
        return self._seeds.take(MOST_ENVS)

    def weights_version(self) -> tuple[int, bytes]:
        """The count of gradient steps, and a sample of the weights, which a callback may change between those."""
        model = self._model
        is_acting = model.num_timesteps >= model.learning_starts or model.use_sde
        moment = model._n_updates, is_acting
        self._n_orders += 1
        if moment != self._sampled_at or (is_acting and self._n_orders % _ORDERS_BETWEEN_SAMPLES == 0):
            self._sample, self._sampled_at = sample_of_weights(model.policy), moment
        return model._n_updates, self._sample

    def weights(self) -> bytes:
        return pickle.dumps(acting_weights(self._model.policy, with_target=self._sends_errors), pickle.HIGHEST_PROTOCOL)

    def steps_to_order(self, n_ordered: int, n_envs: int | None) -> int:
        """For an actor with so many envs, if that is known. An env may be a robot, so none plays ahead of the end."""
        model = self._model
        wanted = math.ceil((model._total_timesteps - self._first_step) / model.n_envs) * model.n_envs
        share = math.ceil(wanted / self._n_actors)
        return min(wanted - n_ordered, share, self._chunk_steps * (n_envs or model.n_envs))

    def orders(self, actor: int, n_steps: int) -> bytes:
        model = self._model
        rate = _exploration_rate(model) if self._ladder is None else self._ladder[actor]
        attributes: dict[str, Any] = {} if rate is None else {"exploration_rate": rate}
        if model.use_sde:
            attributes |= {"sde_sample_freq": _steps_per_sde_noise(model), "use_sde_at_warmup": model.use_sde_at_warmup}
        noises = [] if (noise := model.action_noise) is None else getattr(noise, "noises", [noise])
        is_warming_up = model.num_timesteps < model.learning_starts
        orders = Orders(n_steps, is_warming_up, attributes, noises, model.get_vec_normalize_env())
        return cloudpickle.dumps(orders) if noises else pickle.dumps(orders)


def _steps_per_sde_noise(model: Any) -> int:
    """learn() also draws new noise for each rollout, and a chunk may be longer than that."""
    length, unit = model.train_freq
    is_shorter = unit is TrainFrequencyUnit.STEP and not 0 < model.sde_sample_freq < length
    return length if is_shorter else model.sde_sample_freq


def _exploration_rate(model: Any) -> float | None:
    """The model's attribute is 0 until its first step."""
    if not hasattr(model, "exploration_schedule"):
        return None
    if model.num_timesteps > model._num_timesteps_at_start:
        return model.exploration_rate
    return model.exploration_schedule(1 - model.num_timesteps / max(model._total_timesteps, 1))
