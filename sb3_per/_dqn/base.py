"""The settings and attributes that all sides of our DQN share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, get_args

from stable_baselines3 import DQN

from sb3_per._dqn import replay
from sb3_per._dqn.arguments import PrioritySignal
from sb3_per._dqn.stepper.plain import Stepper
from sb3_per._dqn.stepper.precision import MixedPrecision
from sb3_per._envs import masks
from sb3_per._loop import evaluation
from sb3_per._loop.own_algorithm import OwnAlgorithm
from sb3_per._networks.branches import Branches
from sb3_per._util import checks
from sb3_per._util.settings import setting

SEQUENCE_LENGTH = 20
BURN_IN = 10


class DQNBase(DQN, OwnAlgorithm):
    """The settings that our algorithms share.

    ``PrioritizedDQN`` looks for a method in ``Units``, ``Watching``, ``Learning``, ``Acting``, ``Files`` and
    ``Building``, in that order, and then here.
    """

    # A default here serves only a pickled model from before that setting existed. The constructors have the others.
    double_q: bool = setting(checks.flag)
    priority_signal: PrioritySignal = setting(checks.choice, choices=get_args(PrioritySignal))
    action_masking: bool = setting(checks.flag, default=False, is_fixed=True)
    augment_images: bool = setting(checks.flag, default=False, is_fixed=True)
    conservative_weight: float = setting(checks.number, default=0.0)
    munchausen_weight: float = setting(checks.number, default=0.0)
    munchausen_temperature: float = setting(checks.number, default=0.03, low=1e-12)
    value_rescaling: bool = setting(checks.flag, default=False)
    sequence_length: int = setting(checks.integer, default=SEQUENCE_LENGTH, low=1, high=checks.MAX_SEQUENCE_LENGTH)
    burn_in: int = setting(checks.integer, default=BURN_IN, low=0, high=checks.MAX_SEQUENCE_LENGTH)
    mixed_precision: bool = setting(checks.flag, default=False)
    replay_buffer = replay.ModelsBuffer()
    _proportional_defaults: ClassVar[dict[str, float]] = {}  # for the buffer
    _network_defaults: Mapping[str, Any] = {}  # the policy's keywords for our default network, if the model has that
    _stack_depth = 1
    _only_plays = False
    _masks: masks.MaskReader | None = None
    _precision: MixedPrecision | None = None
    _follower: evaluation.Follower | None = None  # of the env that is being evaluated on
    _state: Any = None  # the LSTM's, before the step under way
    _next_state: Any = None
    # What follows from the settings
    _stepper: Stepper
    _branches: Branches
    _acts_unlike_sb3: bool
    _lstm_hidden_size: int
    _image_layouts: dict[Any, bool]
