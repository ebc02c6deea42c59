"""The two Bellman equations of an estimate: that of the logged actions, and that of the policy."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_per._offline.estimate.encoding import Encoded, Encoder, as_floats
from sb3_per._offline.estimate.fitting import Problem
from sb3_per._offline.estimate.steps import Steps
from sb3_per._store.layout import subspaces

_FEWEST_AT_DEADLINE = 5  # fewer episodes may share the greatest length by chance
_LARGEST_ENDLESS_GAMMA = 0.99999  # float32 can hardly tell a larger one from 1
# Early steps count more in a return, so they do in the fit, though not so much that a few would decide it.
_EVERY_STEPS_WEIGHT = 0.3
_MOST_EARLY_WEIGHT = 3.0


def deadline_of(steps: Steps) -> int | None:
    """Return the number of steps after which every episode terminates, if the log shows that there is one."""
    last_time = steps.times.max()
    at_deadline = steps.terminations[steps.times == last_time]
    if len(at_deadline) >= _FEWEST_AT_DEADLINE and at_deadline.all():
        return int(last_time) + 1
    return None


def encode_states(steps: Steps, space: spaces.Space) -> tuple[Encoded, Encoded]:
    """Return the states and the next states. Before a deadline, a state's value also depends on the time."""
    parts = list(subspaces(space).values())
    observations = list(steps.observations.values())
    next_observations = [array.copy() for array in steps.next_observations.values()]
    for array, next_array in zip(observations, next_observations, strict=True):
        next_array[steps.terminations] = array[steps.terminations]  # a log may hold anything there
    if deadline_of(steps) is not None:
        parts.append(spaces.Box(0, np.inf, ()))
        observations.append(steps.times)
        next_observations.append(steps.times + 1)
    encoder = Encoder(parts, observations)
    return encoder.encode(observations), encoder.encode(next_observations)


@dataclasses.dataclass(frozen=True)
class Units:
    """A fitted value of ``v`` stands for a return of ``offset + scale * v``."""

    offset: float
    scale: float


def logged_problem(steps: Steps, states: Encoded, next_states: Encoded, gamma: float) -> tuple[Problem, Units]:
    """Set up the equation of the logged actions. Its values are those of states, so a timeout needs no next action."""
    deadline = deadline_of(steps)
    horizon = _horizon(steps, deadline, gamma)
    # If every episode is as long, whatever is done, then the mean reward adds the same to every return.
    ends_early = steps.terminations & (steps.times + 1 != deadline)
    level = 0.0 if ends_early.any() else float(steps.rewards.mean())
    scale = float(np.sqrt(np.mean(np.square(steps.rewards - level))))
    rewards = as_floats((steps.rewards - level) / (scale or 1.0))

    changes = next_states.numbers - states.numbers
    side_targets = th.column_stack([changes, rewards, as_floats(steps.terminations)])
    side_targets = (side_targets - side_targets.mean(dim=0)) / side_targets.std(dim=0).clamp(min=1e-4)
    discounted = gamma**steps.times
    problem = Problem(
        inputs=states,
        next_inputs=next_states,
        first_inputs=states,
        rewards=rewards,
        discounts=as_floats(gamma * ~steps.terminations),
        horizon=horizon,
        is_first=steps.times == 0,
        relevance=_EVERY_STEPS_WEIGHT + np.minimum(discounted / discounted.mean(), _MOST_EARLY_WEIGHT),
        side_targets=side_targets,
    )
    return problem, Units(offset=level * horizon, scale=scale)


def _horizon(steps: Steps, deadline: int | None, gamma: float) -> float:
    """Return the greatest discounted length of an episode."""
    if deadline is not None:
        return float(np.sum(gamma ** np.arange(deadline)))
    if gamma <= _LARGEST_ENDLESS_GAMMA:
        return 1 / (1 - gamma)
    if 2 * steps.terminations.sum() < np.count_nonzero(steps.times == 0):
        raise ValueError(
            f"with gamma={gamma:g} a return is finite only if episodes terminate, and most of the log's end in a "
            "timeout. Pass a lower one, such as gamma=0.99, or mark the last rows as terminated if nothing follows them"
        )
    return 10.0 * (steps.times.max() + 1)  # the policy's episodes may last much longer than the log's


def policy_problem(
    logged: Problem, actions: Encoded, chosen: Encoded, next_chosen: Encoded, nearness: np.ndarray
) -> Problem:
    """Set up the equation of a policy that takes ``chosen`` in the log's states, and ``next_chosen`` in the next."""

    # An action is given by its difference from the policy's own. The values that count then all have zeros there.
    states = logged.inputs.beside(chosen)
    no_difference = chosen.less(chosen)
    return dataclasses.replace(
        logged,
        inputs=states.beside(actions.less(chosen)),
        next_inputs=logged.next_inputs.beside(next_chosen).beside(no_difference),
        first_inputs=states.beside(no_difference),
        relevance=logged.relevance * nearness,
    )
