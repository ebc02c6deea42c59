"""Building the policy and the buffer from a model's settings."""

from __future__ import annotations

from typing import Any, cast

from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv

from sb3_per._buffers import adoption
from sb3_per._buffers.access import meet
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import handover
from sb3_per._buffers.stacking import keys_transposed_by, stack_depth
from sb3_per._dqn import defaults, migration, replay
from sb3_per._dqn.base import BURN_IN, SEQUENCE_LENGTH, DQNBase
from sb3_per._dqn.stepper.plain import Stepper
from sb3_per._dqn.stepper.shortcuts import FastStepper
from sb3_per._dqn.update.augmentation import image_layouts
from sb3_per._envs import masks, normalizers
from sb3_per._networks.branches import branches_of
from sb3_per._networks.network import starts_of
from sb3_per._networks.policies import (
    BranchingPolicy,
    RainbowPolicy,
    check_same_distribution,
    rainbow_options,
    with_dueling_option,
)
from sb3_per._networks.recurrent import (
    RecurrentPolicy,
    hidden_size_of,
)
from sb3_per._offline import exploration
from sb3_per._store.store import Store
from sb3_per._util import checks, switches
from sb3_per._util.patching import temporarily
from sb3_per._util.settings import check_settings
from sb3_per._util.warn import warn


def _is_kind(policy_class: object, kind: type) -> bool:
    return isinstance(policy_class, type) and issubclass(policy_class, kind)


class Building(DQNBase):
    def _published_defaults(self) -> dict[str, Any]:
        """Give the defaults of SB3, or of the algorithm's paper."""
        return dict(defaults.SB3S)

    def _with_defaults(self, **arguments: Any) -> dict[str, Any]:
        """Replace each ``None`` by its published default, and note which arguments those were."""
        published = self._published_defaults()
        left_out = {name: published[name] for name, value in arguments.items() if value is None}
        vars(self)[exploration.LEFT_OUT] = left_out
        return arguments | left_out

    def _setup_model(self) -> None:
        self.replay_buffer_class = replay.chosen_class(self.replay_buffer_class)
        if _is_kind(bare := getattr(self.policy_class, "func", None), RainbowPolicy):  # its file binds options to it
            if hasattr(self, "_sb3_per_format"):
                check_same_distribution(cast(Any, self.policy_class).keywords, rainbow_options(self))
            self.policy_class = cast(Any, bare)
        migration.take_over_stock_settings(self)
        self._check_options()
        if self.env is not None:
            self._stack_depth = stack_depth(self.env)
        # SB3 builds the buffer and the policy from attributes, which are saved as the user gave them.
        for_buffer: dict[str, Any] = {}
        if issubclass(self.replay_buffer_class, SumTreeReplayBuffer):
            for_buffer = {"replay_buffer_kwargs": self._buffer_keywords()}
            if self.env is None and self.replay_buffer is None:  # SB3 would refuse to load a model with hindsight
                self.set_random_seed(self.seed)
                self.replay_buffer = adoption.new_buffer(self)
        else:
            if issubclass(self.replay_buffer_class, NStepReplayBuffer):  # to which SB3 gives neither, once it is named
                for_buffer = {
                    "replay_buffer_kwargs": self.replay_buffer_kwargs | handover.returns_of(self),
                    "n_steps": 1,
                }
            warn(
                f"{self.replay_buffer_class.__name__} is not one of sb3-per's buffers, so "
                f"{type(self).__name__} trains without priorities or importance weights."
            )
        with temporarily(self, **for_buffer, **self._policy_settings()):
            super()._setup_model()
        self._prepare_optimizer()
        self._prepare_buffer(self.replay_buffer)
        if self.action_masking:
            masks.refuse_predictions(self.policy)
        if self.action_masking and self.env is not None:
            masks.MaskReader(self.env).check_early()
        self._sb3_per_format = 1

    def _check_options(self) -> None:
        """And derive what follows from them."""
        check_settings(self)
        checks.flag("policy_kwargs['dueling']", self.policy_kwargs.get("dueling", True))
        self._branches, self._is_recurrent = (
            branches_of(self.action_space),
            _is_kind(self.policy_class, RecurrentPolicy),
        )
        self._acts_unlike_sb3 = self._is_recurrent or not self._branches.is_plain
        if self._is_recurrent:
            self._lstm_hidden_size = hidden_size_of(self.policy_class, self.policy_kwargs)
        elif (self.sequence_length, self.burn_in) != (SEQUENCE_LENGTH, BURN_IN):
            warn("sequence_length and burn_in have no effect without a recurrent policy, such as 'MlpLstmPolicy'.")
        self._takes_shortcuts = switches.takes_shortcuts()
        self._stepper = FastStepper() if self._takes_shortcuts else Stepper()
        self._image_layouts = {}
        if self.augment_images:
            self._image_layouts = image_layouts(
                self.observation_space,
                not self.policy_kwargs.get("normalize_images", True),
                keys_transposed_by(self.env),
            )

    def _policy_settings(self) -> dict[str, Any]:
        if _is_kind(self.policy_class, RainbowPolicy):  # as when this class loads the file of a Rainbow
            return {"policy_kwargs": rainbow_options(self) | self.policy_kwargs}
        if "dueling" in self.policy_kwargs:
            return {"policy_class": with_dueling_option(self.policy_class)}
        suits_sb3 = self._branches.is_plain and not starts_of(self.observation_space)
        if suits_sb3 or _is_kind(self.policy_class, BranchingPolicy):
            return {}
        return {
            "policy_class": with_dueling_option(self.policy_class),
            "policy_kwargs": {"dueling": False} | self.policy_kwargs,
        }

    def _prepare_optimizer(self) -> None:
        if not {"optimizer_class", "optimizer_kwargs"} & self.policy_kwargs.keys():
            self._stepper.prepare(self.policy.optimizer, self.device)

    def _buffer_keywords(self) -> dict[str, Any]:
        return replay.keywords(self, self._proportional_defaults)

    def _equip_buffer(self, store: Store) -> None:
        replay.equip(self, store)

    def _prepare_buffer(self, buffer: Any) -> None:
        """Raises if it cannot serve this model."""
        replay.prepare(self, buffer)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. An env without ``VecNormalize`` statistics gets the model's, and hindsight gets the env."""
        env = normalizers.with_statistics(self._wrap_env(env, self.verbose), normalizers.statistics_of(self))
        super().set_env(env, force_reset)
        meet(self)
