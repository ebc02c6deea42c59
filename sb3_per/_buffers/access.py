"""What the layers above may do with a buffer, beyond what its users may."""

from __future__ import annotations

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers.batches import Batch, Builder, Read, ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import logs


def our_buffer(model: object, caller: str) -> SumTreeReplayBuffer:
    """Return the model's buffer. If that is not one of ours, raise ``TypeError`` in the name of ``caller``."""
    buffer = getattr(model, "replay_buffer", None)
    if not isinstance(buffer, SumTreeReplayBuffer):
        raise TypeError(
            f"{caller} needs an off-policy model with one of sb3-per's buffers, such as "
            f"replay_buffer_class=sb3_per.SumTreeReplayBuffer; this {type(model).__name__} has {type(buffer).__name__}"
        )
    return buffer


def on_device(buffer: SumTreeReplayBuffer, build: Builder[Read, Batch], read: Read, env: VecNormalize | None) -> Batch:
    """Build a batch on the buffer's device from arrays that its store has read."""
    return buffer._on_device(build, read, env)


def reads_in_its_own_way(buffer: SumTreeReplayBuffer) -> bool:
    """Return whether the buffer's class overrides ``sample`` or ``_get_samples``."""
    return buffer._changes_batches()


def uses_errors(buffer: SumTreeReplayBuffer) -> bool:
    """Return whether the buffer has priorities, or overrides ``update_priorities``."""
    return buffer._takes_errors()


# The rest also take a buffer that is not ours, and then do nothing.


def meet(model: OffPolicyAlgorithm) -> None:
    """Give the model's buffer what it needs to take the model's data."""
    if isinstance(model.replay_buffer, SumTreeReplayBuffer):
        model.replay_buffer._link.meet(model, model.replay_buffer)


def start_learning(model: OffPolicyAlgorithm) -> None:
    """Give the model's buffer the model's settings too. Call this once ``learn()`` has set itself up."""
    if isinstance(model.replay_buffer, SumTreeReplayBuffer):
        model.replay_buffer._link.start_learning(model, model.replay_buffer)


def log_stats(model: OffPolicyAlgorithm) -> None:
    """Record the figures of the model's buffer in the model's log."""
    if isinstance(model.replay_buffer, SumTreeReplayBuffer):
        logs.log_stats(model.logger, model.replay_buffer.stats())


def last_batch(buffer: object) -> ReplaySamples | None:
    """Return the newest batch that a stock ``train()`` has drawn."""
    return buffer._link.last_batch if isinstance(buffer, SumTreeReplayBuffer) else None


def lap_threshold(buffer: object) -> float | None:
    """Return the threshold of the Huber loss that LAP calls for, or ``None`` if the buffer does not use LAP."""
    return buffer._huber_threshold() if isinstance(buffer, SumTreeReplayBuffer) else None
