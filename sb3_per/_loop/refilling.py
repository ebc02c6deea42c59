"""A model that was loaded without its buffer plays for a while before it trains again.

SB3 would train at once, since the model is past ``learning_starts``, and would learn the first few steps by heart.
"""

from __future__ import annotations

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

# The step count up to which the model only plays. It is an attribute of the model, so that a checkpoint keeps it.
REFILLS_UNTIL = "_sb3_per_refills_until"


def is_refilling(model: OffPolicyAlgorithm) -> bool:
    """Return whether gradient steps have to wait for the buffer."""
    return model.num_timesteps <= vars(model).get(REFILLS_UNTIL, -1)


def plan_refilling(model: OffPolicyAlgorithm, reset_num_timesteps: bool) -> None:
    """Decide at the start of ``learn()`` whether the model first plays ``learning_starts`` steps."""
    if reset_num_timesteps or _count_transitions(model) > model.learning_starts:
        vars(model).pop(REFILLS_UNTIL, None)
    elif model.num_timesteps > 0 and _count_transitions(model) == 0:
        vars(model)[REFILLS_UNTIL] = model.num_timesteps + model.learning_starts


def _count_transitions(model: OffPolicyAlgorithm) -> int:
    buffer = model.replay_buffer
    assert buffer is not None
    if hasattr(buffer, "n_transitions"):
        return buffer.n_transitions
    return buffer.size() * buffer.n_envs  # SB3's buffers count rows, each with a step of every env
