"""Taking over a stock DQN's model and buffer."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.presets import PrioritizedReplayBuffer
from sb3_per._util.warn import warn

OVERRIDDEN = "_overridden_by_load"  # the attributes that the caller of load() gave
STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def check_is_a_dqns(policy: Any) -> None:
    """As ``load`` does, a user may pass the policy class of another of SB3's algorithms."""
    if not isinstance(policy, type) or issubclass(policy, DQNPolicy):
        return
    for cls in policy.__mro__:
        package, _, rest = cls.__module__.partition(".")
        if package in ("stable_baselines3", "sb3_contrib") and cls not in BasePolicy.__mro__:
            algorithm = "QR-DQN" if rest.startswith("qrdqn") else "another algorithm"
            remedy = ", and for quantiles train a Rainbow with distribution='quantile'" if algorithm == "QR-DQN" else ""
            raise TypeError(
                f"{policy.__name__} is a policy of {algorithm}, whose networks no DQN can use. Load its file with that "
                f"algorithm's own load(), which also takes our replay_buffer_class{remedy}"
            )


def take_over_stock_settings(model: Any) -> None:
    """If ``model`` is being loaded from a stock DQN's file."""
    overridden = vars(model).pop(OVERRIDDEN, None)
    if overridden is None or hasattr(model, "_sb3_per_format"):
        return
    changes = [f"double_q is {model.double_q}"]
    if model.replay_buffer_class in STOCK_BUFFERS and "replay_buffer_class" not in overridden:
        changes.insert(0, f"PrioritizedReplayBuffer replaces {model.replay_buffer_class.__name__}")
        model.replay_buffer_class = PrioritizedReplayBuffer
    if not issubclass(model.replay_buffer_class, SumTreeReplayBuffer):
        return
    written = {"n_steps", "gamma"} & model.replay_buffer_kwargs.keys()
    if model.n_steps > 1 and written and "replay_buffer_kwargs" not in overridden:
        changes.append(f"{' and '.join(sorted(written))} now come from the model, not from replay_buffer_kwargs")
        model.replay_buffer_kwargs = {k: v for k, v in model.replay_buffer_kwargs.items() if k not in written}
    warn(f"Loading a stock DQN as {type(model).__name__}: {'; '.join(changes)}.")
