"""What the learner's model has to tell its actors."""

from __future__ import annotations

import math
import pickle
from typing import NamedTuple

import cloudpickle
import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_per._actors.messages import Identity, Orders
from sb3_per._actors.seeds import MOST_ENVS, ActorSeeds
from sb3_per._actors.weights import acting_weights, sample_of_weights

_ORDERS_BETWEEN_SAMPLES = 3


class WeightsVersion(NamedTuple):
    """Tells whether the model's weights have changed."""

    n_updates: int  # the count of gradient steps
    sample: bytes  # of the weights, since a callback may change them between gradient steps


class OrderWriter:
    """Reads from the model, whenever the team asks, what an actor is to do next."""

    def __init__(
        self, model: OffPolicyAlgorithm, n_actors: int, chunk_steps: int, epsilon_ladder: bool, sends_errors: bool
    ) -> None:
        self._model = model
        self._n_actors = n_actors
        self._chunk_steps = chunk_steps
        self._sends_errors = sends_errors
        self._first_step = model.num_timesteps
        self._ladder = _exploration_ladder(n_actors) if epsilon_ladder else None
        self._seeds = ActorSeeds(model)
        self._n_orders = 0
        self._sample = b""
        self._sampled_at: tuple[int, bool] | None = None

    def new_identity(self, number: int) -> Identity:
        """Return the identity of a new actor, with the first of ``MOST_ENVS`` seeds that no other has had."""
        return Identity(number, self._seeds.take(MOST_ENVS))

    def weights_version(self) -> WeightsVersion:
        """Return the weights' version. Between gradient steps, they are sampled only for every few orders."""
        model = self._model
        uses_weights = model.num_timesteps >= model.learning_starts or model.use_sde
        moment = (model._n_updates, uses_weights)
        self._n_orders += 1
        is_sample_due = uses_weights and self._n_orders % _ORDERS_BETWEEN_SAMPLES == 0
        if moment != self._sampled_at or is_sample_due:
            self._sample = sample_of_weights(model.policy)
            self._sampled_at = moment
        return WeightsVersion(model._n_updates, self._sample)

    def weights(self) -> bytes:
        weights = acting_weights(self._model.policy, with_target=self._sends_errors)
        return pickle.dumps(weights, pickle.HIGHEST_PROTOCOL)

    def steps_to_order(self, n_ordered: int, n_envs: int | None) -> int:
        """Return how many steps an actor's next chunk may have. An env may be a robot, so none plays past the end.

        :param n_ordered: how many steps all actors have been asked for so far
        :param n_envs: how many envs this actor has, if that is known
        """
        model = self._model
        n_needed = math.ceil((model._total_timesteps - self._first_step) / model.n_envs) * model.n_envs
        fair_share = math.ceil(n_needed / self._n_actors)
        whole_chunk = self._chunk_steps * (n_envs or model.n_envs)
        return min(n_needed - n_ordered, fair_share, whole_chunk)

    def orders(self, actor: int, n_steps: int) -> bytes:
        """Return the pickled ``Orders`` for the next chunk of the actor with this number."""
        model = self._model
        attributes: dict[str, float] = {}
        rate = _exploration_rate(model) if self._ladder is None else self._ladder[actor]
        if rate is not None:
            attributes["exploration_rate"] = rate
        if model.use_sde:
            attributes["sde_sample_freq"] = _steps_per_sde_noise(model)
            attributes["use_sde_at_warmup"] = model.use_sde_at_warmup
        orders = Orders(
            n_steps=n_steps,
            is_warming_up=model.num_timesteps < model.learning_starts,
            attributes=attributes,
            action_noises=_action_noises(model),
            normalizer=model.get_vec_normalize_env(),
        )
        if orders.action_noises:  # their class may be a script's own, which only cloudpickle can send
            return cloudpickle.dumps(orders)
        return pickle.dumps(orders)


def _exploration_ladder(n_actors: int) -> list[float]:
    """Return each actor's exploration rate as in Ape-X (Horgan et al. 2018): from 0.4 down to 0.4 ** 8."""
    exponents = np.linspace(1, 8, n_actors)
    return (0.4**exponents).tolist()


def _exploration_rate(model: OffPolicyAlgorithm) -> float | None:
    """Return the present exploration rate of an epsilon-greedy model, and None for any other."""
    if not (hasattr(model, "exploration_schedule") and hasattr(model, "exploration_rate")):
        return None
    if model.num_timesteps > model._num_timesteps_at_start:
        return model.exploration_rate
    # The model's attribute is 0 until its first step.
    progress_remaining = 1 - model.num_timesteps / max(model._total_timesteps, 1)
    return model.exploration_schedule(progress_remaining)


def _steps_per_sde_noise(model: OffPolicyAlgorithm) -> int:
    """Return after how many steps an actor draws new gSDE noise.

    ``learn()`` also draws at the start of each rollout, and a chunk may be longer than a rollout.
    """
    assert isinstance(model.train_freq, TrainFreq)
    rollout_length, unit = model.train_freq
    draws_within_a_rollout = 0 < model.sde_sample_freq < rollout_length
    if unit is TrainFrequencyUnit.STEP and not draws_within_a_rollout:
        return rollout_length
    return model.sde_sample_freq


def _action_noises(model: OffPolicyAlgorithm) -> list[ActionNoise]:
    if model.action_noise is None:
        return []
    return getattr(model.action_noise, "noises", [model.action_noise])  # a vectorized noise has one for each env
