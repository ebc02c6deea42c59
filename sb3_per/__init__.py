"""Prioritized, n-step, frame-stacked and compressed replay for Stable-Baselines3."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from sb3_per._actors.learner import learn_with_actors as learn_with_actors
    from sb3_per._algorithms.dqfd import DQfD as DQfD
    from sb3_per._algorithms.dqn import PrioritizedDQN as PrioritizedDQN
    from sb3_per._algorithms.rainbow import Rainbow as Rainbow
    from sb3_per._buffers.batches import ReplaySamples as ReplaySamples, SequenceSamples as SequenceSamples
    from sb3_per._buffers.buffer import SumTreeReplayBuffer as SumTreeReplayBuffer
    from sb3_per._buffers.hindsight import HindsightReplayBuffer as HindsightReplayBuffer
    from sb3_per._buffers.presets import (
        FrameStackReplayBuffer as FrameStackReplayBuffer,
        MultiStepReplayBuffer as MultiStepReplayBuffer,
        MultiStreamReplayBuffer as MultiStreamReplayBuffer,
        PrioritizedReplayBuffer as PrioritizedReplayBuffer,
        RewardBalancedReplayBuffer as RewardBalancedReplayBuffer,
    )
    from sb3_per._policies.encoders import DataEfficientCNN as DataEfficientCNN
    from sb3_per._policies.policies import (
        DuelingCnnPolicy as DuelingCnnPolicy,
        DuelingMlpPolicy as DuelingMlpPolicy,
        DuelingMultiInputPolicy as DuelingMultiInputPolicy,
        RainbowCnnPolicy as RainbowCnnPolicy,
        RainbowMlpPolicy as RainbowMlpPolicy,
        RainbowMultiInputPolicy as RainbowMultiInputPolicy,
    )
    from sb3_per._policies.recurrent import (
        CnnLstmPolicy as CnnLstmPolicy,
        MlpLstmPolicy as MlpLstmPolicy,
        MultiInputLstmPolicy as MultiInputLstmPolicy,
        RainbowCnnLstmPolicy as RainbowCnnLstmPolicy,
        RainbowMlpLstmPolicy as RainbowMlpLstmPolicy,
        RainbowMultiInputLstmPolicy as RainbowMultiInputLstmPolicy,
    )
    from sb3_per._registry import get_algorithm_class as get_algorithm_class, get_buffer_class as get_buffer_class
    from sb3_per._store.reading import Episode as Episode
    from sb3_per._sum_tree import SumTree as SumTree
    from sb3_per._training.callback import PrioritizedReplayCallback as PrioritizedReplayCallback
    from sb3_per._training.checkpoints.callback import AtomicCheckpointCallback as AtomicCheckpointCallback
    from sb3_per._training.checkpoints.contents import load_checkpoint as load_checkpoint
    from sb3_per._training.cloning import CloningCallback as CloningCallback
    from sb3_per._training.evaluation import MaskedEvalCallback as MaskedEvalCallback
    from sb3_per._training.nesting import FlattenNesting as FlattenNesting
    from sb3_per._training.offline import learn_offline as learn_offline
    from sb3_per._training.placeholder import PlaceholderEnv as PlaceholderEnv
    from sb3_per._training.resuming.wrapper import Resumable as Resumable

__version__ = "0.3.0"

# The same for Python, which imports them on first use, so that the command line can answer without loading torch.
_EXPORTS = {
    "_actors.learner": ("learn_with_actors",),
    "_algorithms.dqfd": ("DQfD",),
    "_algorithms.dqn": ("PrioritizedDQN",),
    "_buffers.batches": ("ReplaySamples", "SequenceSamples"),
    "_buffers.buffer": ("SumTreeReplayBuffer",),
    "_buffers.hindsight": ("HindsightReplayBuffer",),
    "_buffers.presets": (
        "FrameStackReplayBuffer",
        "MultiStepReplayBuffer",
        "MultiStreamReplayBuffer",
        "PrioritizedReplayBuffer",
        "RewardBalancedReplayBuffer",
    ),
    "_algorithms.rainbow": ("Rainbow",),
    "_policies.encoders": ("DataEfficientCNN",),
    "_policies.policies": (
        *("DuelingCnnPolicy", "DuelingMlpPolicy", "DuelingMultiInputPolicy"),
        *("RainbowCnnPolicy", "RainbowMlpPolicy", "RainbowMultiInputPolicy"),
    ),
    "_policies.recurrent": (
        *("MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"),
        *("RainbowMlpLstmPolicy", "RainbowCnnLstmPolicy", "RainbowMultiInputLstmPolicy"),
    ),
    "_training.evaluation": ("MaskedEvalCallback",),
    "_training.resuming.wrapper": ("Resumable",),
    "_registry": ("get_algorithm_class", "get_buffer_class"),
    "_store.reading": ("Episode",),
    "_sum_tree": ("SumTree",),
    "_training.checkpoints.callback": ("AtomicCheckpointCallback",),
    "_training.checkpoints.contents": ("load_checkpoint",),
    "_training.cloning": ("CloningCallback",),
    "_training.nesting": ("FlattenNesting",),
    "_training.offline": ("learn_offline",),
    "_training.placeholder": ("PlaceholderEnv",),
    "_training.callback": ("PrioritizedReplayCallback",),
}
# Saved files name these as ``sb3_per.X`` too, but they are no part of the interface.
_SAVED = {
    "_buffers.batches": ("OneStep",),
    "_policies.network": ("DuelingHead", "DuelingQNetwork", "FractionEmbedding", "RainbowQNetwork"),
    "_policies.noisy": ("NoisyLinear",),
    "_policies.policies": ("_blank_policy",),
    "_training.last_masks": ("_StepWithLastMask",),
    "_training.masks": ("_predict_without_masks",),
}

if not _typing.TYPE_CHECKING:  # a type checker would take any misspelt name for one of these
    __all__ = sorted(name for names in _EXPORTS.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in (*_EXPORTS.items(), *_SAVED.items()):
            if name in names:
                return getattr(_importlib.import_module(f"sb3_per.{module}"), name)
        raise AttributeError(f"module 'sb3_per' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
