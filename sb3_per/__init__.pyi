from ._actors.learner import learn_with_actors as learn_with_actors
from ._buffers.batches import ReplaySamples as ReplaySamples, SequenceSamples as SequenceSamples
from ._buffers.buffer import SumTreeReplayBuffer as SumTreeReplayBuffer
from ._buffers.callback import PrioritizedReplayCallback as PrioritizedReplayCallback
from ._buffers.hindsight import HindsightReplayBuffer as HindsightReplayBuffer
from ._buffers.presets import (
    FrameStackReplayBuffer as FrameStackReplayBuffer,
    MultiStepReplayBuffer as MultiStepReplayBuffer,
    MultiStreamReplayBuffer as MultiStreamReplayBuffer,
    PrioritizedReplayBuffer as PrioritizedReplayBuffer,
    RewardBalancedReplayBuffer as RewardBalancedReplayBuffer,
)
from ._checkpoints.callback import AtomicCheckpointCallback as AtomicCheckpointCallback
from ._checkpoints.contents import load_checkpoint as load_checkpoint
from ._datasets.table_log import TableLog as TableLog
from ._datasets.tables import read_log as read_log
from ._dqn.dqfd import DQfD as DQfD
from ._dqn.dqn import PrioritizedDQN as PrioritizedDQN
from ._dqn.rainbow import Rainbow as Rainbow
from ._envs.nesting import FlattenNesting as FlattenNesting
from ._envs.placeholder import PlaceholderEnv as PlaceholderEnv
from ._envs.resumable import Resumable as Resumable
from ._export.onnx_file import export_onnx as export_onnx
from ._loop.evaluation import MaskedEvalCallback as MaskedEvalCallback
from ._networks.encoders import DataEfficientCNN as DataEfficientCNN
from ._networks.policies import (
    DuelingCnnPolicy as DuelingCnnPolicy,
    DuelingMlpPolicy as DuelingMlpPolicy,
    DuelingMultiInputPolicy as DuelingMultiInputPolicy,
    RainbowCnnPolicy as RainbowCnnPolicy,
    RainbowMlpPolicy as RainbowMlpPolicy,
    RainbowMultiInputPolicy as RainbowMultiInputPolicy,
)
from ._networks.recurrent import (
    CnnLstmPolicy as CnnLstmPolicy,
    MlpLstmPolicy as MlpLstmPolicy,
    MultiInputLstmPolicy as MultiInputLstmPolicy,
    RainbowCnnLstmPolicy as RainbowCnnLstmPolicy,
    RainbowMlpLstmPolicy as RainbowMlpLstmPolicy,
    RainbowMultiInputLstmPolicy as RainbowMultiInputLstmPolicy,
)
from ._offline.cloning import CloningCallback as CloningCallback
from ._offline.estimate.estimating import estimate_return as estimate_return
from ._offline.estimate.result import ReturnEstimate as ReturnEstimate
from ._offline.learning import learn_offline as learn_offline
from ._registry import get_algorithm_class as get_algorithm_class, get_buffer_class as get_buffer_class
from ._store.reading import Episode as Episode
from ._sum_tree import SumTree as SumTree

__version__: str
