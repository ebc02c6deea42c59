"""Building the policy and the buffer from a model's settings."""

from __future__ import annotations

import functools
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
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
    WITH_DUELING,
    BranchingPolicy,
    RainbowPolicy,
    check_same_distribution,
    rainbow_options,
    with_dueling_option,
)
from sb3_per._networks.recurrent import RecurrentPolicy, hidden_size_of
from sb3_per._offline import exploration
from sb3_per._store.store import Store
from sb3_per._util import checks, switches
from sb3_per._util.patching import temporarily
from sb3_per._util.settings import check_settings
from sb3_per._util.warn import warn


def _is_kind(policy_class: object, kind: type) -> bool:
    return isinstance(policy_class, type) and issubclass(policy_class, kind)


class Building(DQNBase):
    """The side of our DQN that builds its policy and its buffer."""

    # Arguments that the user left out. The constructor fills in the published defaults, since it may have no env.

    def _published_defaults(self) -> dict[str, Any]:
        """Give the defaults of SB3, or of the algorithm's paper."""
        return dict(defaults.SB3S)

    def _small_task_defaults(self) -> dict[str, Any]:
        """Give the defaults that replace the published ones where no observation is an image."""
        return defaults.for_small_tasks(is_recurrent=_is_kind(self.policy_class, RecurrentPolicy))

    def _with_defaults(self, **arguments: Any) -> dict[str, Any]:
        """Replace each ``None`` by its published default, and note which arguments those were."""
        published = self._published_defaults()
        left_out = {name: published[name] for name, value in arguments.items() if value is None}
        vars(self)[exploration.LEFT_OUT] = left_out
        return arguments | left_out

    def _suit_defaults_to_task(self) -> None:
        """Choose what the user has left open. This runs once, for a new model, so a saved one stays as it was."""
        if defaults.has_images(self.observation_space, self.policy_kwargs):
            return
        left_out = vars(self)[exploration.LEFT_OUT]
        for name, value in self._small_task_defaults().items():
            if exploration.is_left_out(self, name):
                setattr(self, name, value)
                left_out[name] = value
        self._network_defaults = defaults.small_network(self.policy_class, self.observation_space, self.policy_kwargs)

    # Building

    def _setup_model(self) -> None:
        is_new = migration.OVERRIDDEN not in vars(self) and not hasattr(self, "_sb3_per_format")
        if is_new:
            self._suit_defaults_to_task()
        self.replay_buffer_class = replay.chosen_class(self.replay_buffer_class)
        self._unbind_policy_class()
        migration.take_over_stock_settings(self)
        self._check_options()
        if self.env is not None:
            self._stack_depth = stack_depth(self.env)
        # SB3 builds the buffer and the policy from attributes, which are saved as the user gave them.
        with temporarily(self, **self._buffer_settings(self.replay_buffer_class), **self._policy_settings()):
            super()._setup_model()
        self._prepare_optimizer()
        self._prepare_buffer(self.replay_buffer)
        if self.action_masking:
            masks.refuse_predictions(self.policy)
        if self.action_masking and self.env is not None:
            masks.MaskReader(self.env).check_early()
        self._sb3_per_format = 1

    def _check_options(self) -> None:
        """Check the model's settings, and derive what follows from them."""
        check_settings(self)
        checks.flag("policy_kwargs['dueling']", self.policy_kwargs.get("dueling", True))
        self._branches = branches_of(self.action_space)
        self._is_recurrent = _is_kind(self.policy_class, RecurrentPolicy)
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

    # The policy

    def _own_policy_keywords(self) -> dict[str, Any]:
        """Give the keywords that the model adds to the user's ``policy_kwargs``."""
        if _is_kind(self.policy_class, RainbowPolicy):  # also when another class has loaded a Rainbow's file
            return {**self._network_defaults, **rainbow_options(self)}
        return dict(self._network_defaults)

    def _bound_policy_class(self) -> Any:
        """Give the policy class for a file: with the model's own keywords, so that stock ``DQN.load`` builds it too."""
        policy_class: Any = self.policy_class
        if "dueling" in self.policy_kwargs:
            policy_class = WITH_DUELING.get(policy_class, policy_class)
        keywords = self._own_policy_keywords()
        if not keywords:
            return policy_class
        return functools.partial(policy_class, **keywords)

    def _unbind_policy_class(self) -> None:
        bound: Any = self.policy_class
        if not isinstance(bound, functools.partial):
            return
        is_rainbows = _is_kind(bound.func, RainbowPolicy)
        if is_rainbows and hasattr(self, "_sb3_per_format"):
            check_same_distribution(bound.keywords, rainbow_options(self))
        if is_rainbows or self._network_defaults:  # any other is the user's own
            self.policy_class = bound.func  # type: ignore[assignment]

    def _policy_settings(self) -> dict[str, Any]:
        """Give the ``policy_class`` and ``policy_kwargs`` from which SB3 is to build the policy."""
        policy_class = self.policy_class
        keywords = self._own_policy_keywords() | self.policy_kwargs
        suits_sb3 = self._branches.is_plain and not starts_of(self.observation_space)
        if not (suits_sb3 or _is_kind(policy_class, BranchingPolicy)):
            keywords.setdefault("dueling", False)  # the class with that option serves all spaces
        if "dueling" in keywords and not _is_kind(policy_class, RainbowPolicy):
            policy_class = with_dueling_option(policy_class)
        return {"policy_class": policy_class, "policy_kwargs": keywords}

    def _prepare_optimizer(self) -> None:
        if not {"optimizer_class", "optimizer_kwargs"} & self.policy_kwargs.keys():
            self._stepper.prepare(self.policy.optimizer, self.device)

    # The buffer

    def _buffer_settings(self, buffer_class: type[ReplayBuffer]) -> dict[str, Any]:
        """Give the attributes from which SB3 is to build the buffer. Where SB3 would refuse to, build it here."""
        if issubclass(buffer_class, SumTreeReplayBuffer):
            keywords = self._buffer_keywords()
            if self.env is None and self.replay_buffer is None:  # SB3 refuses hindsight without an env
                self.set_random_seed(self.seed)
                self.replay_buffer = adoption.new_buffer(self)
            return {"replay_buffer_kwargs": keywords}
        warn(
            f"{buffer_class.__name__} is not one of sb3-per's buffers, so "
            f"{type(self).__name__} trains without priorities or importance weights."
        )
        if issubclass(buffer_class, NStepReplayBuffer):  # once that class is named, SB3 gives it no gamma or n_steps
            return {"replay_buffer_kwargs": self.replay_buffer_kwargs | handover.returns_of(self), "n_steps": 1}
        return {}

    def _buffer_keywords(self) -> dict[str, Any]:
        return replay.keywords(self, self._proportional_defaults)

    def _equip_buffer(self, store: Store) -> None:
        replay.equip(self, store)

    def _prepare_buffer(self, buffer: object) -> None:
        """Make a buffer ready for this model's steps, or raise if it cannot serve the model."""
        replay.prepare(self, buffer)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Change the env as SB3 does. An env without ``VecNormalize`` statistics gets the model's."""
        env = normalizers.with_statistics(self._wrap_env(env, self.verbose), normalizers.statistics_of(self))
        super().set_env(env, force_reset)
        meet(self)
