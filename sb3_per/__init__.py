"""Prioritized, n-step, frame-stacked and compressed replay for Stable-Baselines3."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from sb3_per._algorithms.dqfd import DQfD
    from sb3_per._algorithms.dqn import PrioritizedDQN
    from sb3_per._buffers.batches import ReplaySamples, SequenceSamples
    from sb3_per._buffers.buffer import SumTreeReplayBuffer
    from sb3_per._buffers.presets import (
        FrameStackReplayBuffer,
        MultiStepReplayBuffer,
        MultiStreamReplayBuffer,
        PrioritizedReplayBuffer,
        RewardBalancedReplayBuffer,
    )
    from sb3_per._registry import get_algorithm_class, get_buffer_class
    from sb3_per._sum_tree import SumTree
    from sb3_per._training.checkpoints import AtomicCheckpointCallback, load_checkpoint
    from sb3_per._training.stock.callback import PrioritizedReplayCallback

__version__ = "0.1.0"

__all__ = [
    "AtomicCheckpointCallback",
    "DQfD",
    "FrameStackReplayBuffer",
    "MultiStepReplayBuffer",
    "MultiStreamReplayBuffer",
    "PrioritizedDQN",
    "PrioritizedReplayBuffer",
    "PrioritizedReplayCallback",
    "ReplaySamples",
    "RewardBalancedReplayBuffer",
    "SequenceSamples",
    "SumTree",
    "SumTreeReplayBuffer",
    "get_algorithm_class",
    "get_buffer_class",
    "load_checkpoint",
]

# Names are imported on first use, so that the command line can answer without loading torch.
_MODULES = {
    "AtomicCheckpointCallback": "_training.checkpoints",
    "DQfD": "_algorithms.dqfd",
    "FrameStackReplayBuffer": "_buffers.presets",
    "MultiStepReplayBuffer": "_buffers.presets",
    "MultiStreamReplayBuffer": "_buffers.presets",
    "PrioritizedDQN": "_algorithms.dqn",
    "PrioritizedReplayBuffer": "_buffers.presets",
    "PrioritizedReplayCallback": "_training.stock.callback",
    "ReplaySamples": "_buffers.batches",
    "RewardBalancedReplayBuffer": "_buffers.presets",
    "SequenceSamples": "_buffers.batches",
    "SumTree": "_sum_tree",
    "SumTreeReplayBuffer": "_buffers.buffer",
    "get_algorithm_class": "_registry",
    "get_buffer_class": "_registry",
    "load_checkpoint": "_training.checkpoints",
}

if not _typing.TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'sb3_per' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"sb3_per.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
