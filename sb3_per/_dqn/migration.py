"""Taking over a stock DQN's model and buffer."""

from __future__ import annotations

from collections.abc import Mapping

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.presets import PrioritizedReplayBuffer
from sb3_per._dqn import replay
from sb3_per._dqn.base import DQNBase
from sb3_per._networks.layers import Standardizer
from sb3_per._util.warn import warn

OVERRIDDEN = "_overridden_by_load"  # the attributes that the caller of load() gave
STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def check_is_a_dqns(policy: object) -> None:
    """Refuse the policy class of another of SB3's algorithms, which ``load`` passes on from that algorithm's file."""
    if not isinstance(policy, type) or issubclass(policy, DQNPolicy):
        return
    for cls in policy.__mro__:
        package, _, rest = cls.__module__.partition(".")
        if package not in ("stable_baselines3", "sb3_contrib") or cls in BasePolicy.__mro__:
            continue
        algorithm = "another algorithm"
        remedy = "Load its file with that algorithm's own load(), which also takes our replay_buffer_class"
        if rest.startswith("qrdqn"):
            algorithm = "QR-DQN"
            remedy += ", and for quantiles train a Rainbow with distribution='quantile'"
        raise TypeError(f"{policy.__name__} is a policy of {algorithm}, whose networks no DQN can use. {remedy}")


def check_same_network(network: nn.Module, weights: Mapping[str, object]) -> None:
    """Refuse a policy's weights of SB3's network for our default one, before any of them is taken."""
    is_default = any(isinstance(layer, Standardizer) for layer in network.modules())
    is_whole = any("q_net_target." in key for key in weights)
    if is_default and is_whole and not any(key.endswith(".gain") for key in weights):
        raise ValueError(
            "these weights are of SB3's network, and this model has sb3-per's default one. Open their file with "
            "load(), or build the model with their net_arch: SB3's default is policy_kwargs={'net_arch': [64, 64]}"
        )


def take_over_stock_settings(model: DQNBase) -> None:
    """Give a model that is being loaded from a stock DQN's file our buffer, and say what changes."""
    overridden = vars(model).pop(OVERRIDDEN, None)
    if overridden is None or hasattr(model, "_sb3_per_format"):
        return
    changes = [f"double_q is {model.double_q}"]
    buffer_class = replay.chosen_class(model.replay_buffer_class)
    if buffer_class in STOCK_BUFFERS and "replay_buffer_class" not in overridden:
        changes.insert(0, f"PrioritizedReplayBuffer replaces {buffer_class.__name__}")
        model.replay_buffer_class = PrioritizedReplayBuffer
    elif not issubclass(buffer_class, SumTreeReplayBuffer):
        return
    keywords = model.replay_buffer_kwargs
    written_by_sb3 = {"n_steps", "gamma"} & keywords.keys()
    if model.n_steps > 1 and written_by_sb3 and "replay_buffer_kwargs" not in overridden:
        changes.append(f"{' and '.join(sorted(written_by_sb3))} now come from the model, not from replay_buffer_kwargs")
        model.replay_buffer_kwargs = {name: value for name, value in keywords.items() if name not in written_by_sb3}
    warn(f"Loading a stock DQN as {type(model).__name__}: {'; '.join(changes)}.")
