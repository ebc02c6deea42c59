"""Our DQN: one class, which builds the parts of a learner from its keywords."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.her import HerReplayBuffer

from sb3_per._buffers import adoption, opening
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import (
    SumTreeReplayBuffer,
    lap_threshold,
    log_stats,
    meet,
    our_buffer,
    start_learning,
    store_of,
)
from sb3_per._buffers.serving import handover, logs
from sb3_per._buffers.stacking import stack_depth, transposed_keys
from sb3_per._checkpoints import generators
from sb3_per._dqn import migration, replay
from sb3_per._dqn.behaviour import EpsilonGreedy, Recurrent
from sb3_per._dqn.stepper.plain import Stepper
from sb3_per._dqn.stepper.precision import MixedPrecision
from sb3_per._dqn.stepper.shortcuts import FastStepper
from sb3_per._dqn.update.augmentation import image_layouts
from sb3_per._dqn.update.sequences import SequenceMemory
from sb3_per._dqn.update.targets import GreedyTarget, MunchausenTarget, TargetRule
from sb3_per._dqn.update.terms import Conservative, Term
from sb3_per._dqn.update.transitions import TransitionMemory
from sb3_per._envs import masks, normalizers
from sb3_per._loop import evaluation
from sb3_per._loop.loop import REFILLS_UNTIL
from sb3_per._loop.own_algorithm import TRANSIENT, OwnAlgorithm
from sb3_per._networks import hidden_states, weights
from sb3_per._networks.branches import branches_of
from sb3_per._networks.heads import SCALAR, Head
from sb3_per._networks.network import starts_of
from sb3_per._networks.noisy import NoisyLinear, fresh_noise
from sb3_per._networks.policies import (
    BranchingPolicy,
    RainbowPolicy,
    check_same_distribution,
    rainbow_options,
    with_dueling_option,
)
from sb3_per._networks.recurrent import (
    CnnLstmPolicy,
    MlpLstmPolicy,
    MultiInputLstmPolicy,
    RecurrentPolicy,
    hidden_size_of,
)
from sb3_per._offline import exploration
from sb3_per._store.options import OPTION_NAMES
from sb3_per._store.store import Store
from sb3_per._util import checks, switches
from sb3_per._util.atomic import replacing
from sb3_per._util.patching import temporarily
from sb3_per._util.settings import check_settings, setting
from sb3_per._util.warn import warn

_Model = TypeVar("_Model", bound="PrioritizedDQN")
_SEQUENCE_LENGTH = 20
_BURN_IN = 10
_FULL_PRECISION = contextlib.nullcontext()
_REBUILT = ("_stepper", "_branches", "_precision")  # parts that are never saved


def given_to_dqn(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name. ``args`` are those that follow the env."""
    return dict(zip(list(inspect.signature(DQN.__init__).parameters)[3:], args, strict=False)) | dict(kwargs)


def with_defaults(defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for ``DQN``, with other defaults than its own. Those yield to ``replay_buffer_kwargs``."""
    given = given_to_dqn(args, kwargs)
    taken = given.keys() | ({"n_steps"} & (given.get("replay_buffer_kwargs") or {}).keys())
    return {name: value for name, value in defaults.items() if name not in taken} | dict(kwargs)


def _check_arguments(policy: Any, kwargs: Mapping[str, Any]) -> None:
    misplaced = sorted(kwargs.keys() & set(OPTION_NAMES) - inspect.signature(DQN.__init__).parameters.keys())
    if misplaced:
        name = misplaced[0]
        raise TypeError(
            f"{name} is an option of the buffer: pass replay_buffer_kwargs={{{name!r}: {kwargs[name]!r:.80}}}"
        )
    if "dueling" in kwargs:
        raise TypeError(f"dueling is an option of the policy: pass policy_kwargs={{'dueling': {kwargs['dueling']!r}}}")
    migration.check_is_a_dqns(policy)


def _is_kind(policy_class: object, kind: type) -> bool:
    return isinstance(policy_class, type) and issubclass(policy_class, kind)


def _expanded(path: Any) -> Any:
    return checks.path("path", path) if isinstance(path, (str, Path)) else path


def _writing(path: Any, suffix: str) -> contextlib.AbstractContextManager[Any]:
    """As in SB3, a path without a suffix gets one."""
    if not isinstance(path, (str, os.PathLike)):
        return contextlib.nullcontext(path)
    return replacing(path if Path(path).suffix else f"{os.fspath(path)}{suffix}")


class PrioritizedDQN(DQN, OwnAlgorithm):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    It takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    ``replay_buffer_class`` defaults to ``PrioritizedReplayBuffer`` and may be a registered name.
    ``policy_kwargs={"dueling": True}`` gives dueling heads.

    To change the algorithm, override ``compute_target``, ``compute_loss`` or ``compute_priority``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``; with an LSTM, ``"MlpLstmPolicy"``,
        ``"CnnLstmPolicy"`` or ``"MultiInputLstmPolicy"``; or a policy class
    :param env: the environment, or its id. Its actions are ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``.
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's
    :param action_masking: never explore, choose or bootstrap from a forbidden action. The mask comes from the env's
        ``action_masks()``, else a Dict observation's ``"action_mask"``, else ``info["action_mask"]``.
    :param augment_images: DrQ's random shift and intensity on the images of training batches
    :param conservative_weight: the weight of CQL's term, ``logsumexp(Q) - Q[action]``, for learning from logs
    :param munchausen_weight: above 0, such as 0.9, for Munchausen targets, which replace those of ``double_q``
    :param munchausen_temperature: that of their softmax policy
    :param value_rescaling: learn roughly the square root of the returns, so that rewards need no clipping
    :param sequence_length: with an LSTM, the most steps of a sequence that are learned from. ``batch_size`` then counts
        sequences.
    :param burn_in: with an LSTM, the most earlier steps that only refresh the stored state
    :param mixed_precision: in gradient steps, large layers and convolutions multiply in bfloat16
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = DQN.policy_aliases | {
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }
    # The defaults are for a whole model that a release pickled.
    double_q: bool = setting(checks.flag)
    priority_signal: str = setting(checks.choice, choices=("td", "reducible"))
    action_masking: bool = setting(checks.flag, default=False, is_fixed=True)
    augment_images: bool = setting(checks.flag, default=False, is_fixed=True)
    conservative_weight: float = setting(checks.number, default=0.0)
    munchausen_weight: float = setting(checks.number, default=0.0)
    munchausen_temperature: float = setting(checks.number, default=0.03, low=1e-12)
    value_rescaling: bool = setting(checks.flag, default=False)
    sequence_length: int = setting(checks.integer, default=_SEQUENCE_LENGTH, low=1, high=checks.MAX_SEQUENCE_LENGTH)
    burn_in: int = setting(checks.integer, default=_BURN_IN, low=0, high=checks.MAX_SEQUENCE_LENGTH)
    mixed_precision: bool = setting(checks.flag, default=False)
    replay_buffer: Any = replay.ModelsBuffer()
    _proportional_defaults: ClassVar[dict[str, float]] = {}  # for the buffer
    _stack_depth = 1
    _only_plays = False
    _masks: masks.MaskReader | None = None
    _precision: MixedPrecision | None = None
    _follower: evaluation.Follower | None = None  # of the env that is being evaluated on
    _state: Any = None  # the LSTM's, before the step under way
    _next_state: Any = None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        double_q: bool = True,
        priority_signal: str = "td",
        action_masking: bool = False,
        augment_images: bool = False,
        conservative_weight: float = 0.0,
        munchausen_weight: float = 0.0,
        munchausen_temperature: float = 0.03,
        value_rescaling: bool = False,
        sequence_length: int = 20,
        burn_in: int = 10,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> None:
        self.double_q, self.priority_signal = double_q, priority_signal
        self.action_masking, self.augment_images = action_masking, augment_images
        self.conservative_weight, self.value_rescaling = conservative_weight, value_rescaling
        self.munchausen_weight, self.munchausen_temperature = munchausen_weight, munchausen_temperature
        self.sequence_length, self.burn_in, self.mixed_precision = sequence_length, burn_in, mixed_precision
        _check_arguments(policy, kwargs)
        super().__init__(policy, env, *args, **kwargs)
        exploration.note_left_out(self, given_to_dqn(args, kwargs))

    # One gradient step, and the three hooks in it

    def _gradient_step(self, memory: TransitionMemory, batch_size: int) -> float:
        stepper, optimizer = self._stepper, self.policy.optimizer
        batch = self._make_head().with_draws(memory.sample(batch_size))
        with self._make_precision(), fresh_noise(self._layers_with_noise()), memory.unrolled(self.q_net_target):
            with th.no_grad():
                targets = self.compute_target(batch)
            q_values = self._predictions(self.q_net, batch)
            losses = memory.as_column(batch, self.compute_loss(batch, q_values, targets))
            if self.conservative_weight:
                losses = losses + self._make_conservative_term()(batch, q_values, targets)
            loss = self._with_penalty(memory.weighted_mean(batch, losses))
            stepper.backward(loss, optimizer)
            with th.no_grad():
                stepper.clip(optimizer, self.max_grad_norm)
                errors = self.compute_priority(batch, q_values, targets) if memory.takes_errors else None
                value = memory.feed_back(batch, errors, loss)  # first, so that NaN leaves the weights intact
                stepper.step(optimizer)
        return value

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients."""
        return self._make_target_rule()(batch)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's loss, ``(B, 1)``, before importance weights.

        :param batch: the transitions
        :param q_values: ``(B, n_actions)``
        :param targets: from ``compute_target``
        """
        threshold, taken = lap_threshold(self.replay_buffer) or 1.0, self._branches.taken(q_values, batch.actions)
        return self._branches.mean(self._make_head().at(batch).loss(taken, targets, threshold))

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's error, ``(B, 1)``, for ``update_priorities``. Runs without gradients."""
        return self._priority_signal(batch, q_values, targets, self.compute_loss)

    def _priority_signal(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor, loss: Term) -> th.Tensor:
        if self.priority_signal == "td":
            errors = self._make_head().error(self._branches.taken(q_values, batch.actions), targets)
            return errors if self._branches.count == 1 else self._branches.mean(errors.abs())
        irreducible = loss(batch, self._predictions(self.q_net_target, batch), targets)
        losses = loss(batch, q_values, targets)
        return (losses - irreducible).clamp(min=0).masked_fill(losses.isinf(), 0)

    def _predictions(self, network: th.nn.Module, batch: ReplaySamples) -> th.Tensor:
        head = self._make_head().at(batch)
        return head.predictions(self._stepper.outputs(network, batch.observations, head))

    def _first_errors(self, batch: ReplaySamples) -> np.ndarray:
        """For the steps that an actor sends."""
        batch = self._make_memory().for_hooks(batch)
        with th.no_grad():
            q_values = self._predictions(self.q_net, batch)
            errors = self.compute_priority(batch, q_values, self.compute_target(batch)).reshape(-1)
        return errors.masked_fill(errors.isinf(), 0).numpy(force=True)

    # The parts. They are made at each use, so an attribute that a callback assigns has its effect at once.

    def _make_head(self) -> Head:
        return SCALAR

    def _make_target_rule(self) -> TargetRule:
        shared = self._stepper, self._make_head(), self._branches, self.q_net_target
        settings = self.gamma, self.action_masking, self.value_rescaling
        if self.munchausen_weight:
            return MunchausenTarget(*shared, *settings, self.munchausen_weight, self.munchausen_temperature)
        chooser = self.q_net if self.double_q else self.q_net_target
        return GreedyTarget(*shared, *settings, chooser, bool(self.batch_norm_stats))

    def _make_conservative_term(self) -> Term:
        return Conservative(self._make_head(), self._branches, self.action_masking, self.conservative_weight)

    def _make_behaviour(self) -> EpsilonGreedy:
        kind = Recurrent if self._is_recurrent else EpsilonGreedy
        return kind(self._stepper, self.policy, self.action_space, self._branches, self.exploration_rate)

    def _make_memory(self) -> TransitionMemory:
        form = masks.MaskFormat.of(self) if self._needs_current_masks() else None
        network: Any = self.q_net
        shared = self.replay_buffer, self._vec_normalize_env, self._stepper, network, self._branches
        if not self._is_recurrent:
            return TransitionMemory(*shared, self._image_layouts, form)
        hooks = self.compute_target, self.compute_loss, self.compute_priority
        are_own = all(getattr(hook, "__globals__", {}).get("__name__", "").startswith("sb3_per.") for hook in hooks)
        are_own = are_own and all(map(self._stepper.is_unobserved, (network, self.q_net_target)))
        return SequenceMemory(*shared, self._image_layouts, form, self.sequence_length, self.burn_in, not are_own)

    def _make_precision(self) -> contextlib.AbstractContextManager[None]:
        if not self.mixed_precision:
            return _FULL_PRECISION
        self._precision = self._precision or MixedPrecision(self.device)
        return self._precision.of(self.q_net, self.q_net_target)

    def _needs_current_masks(self) -> bool:
        return self.action_masking and bool(self.conservative_weight or self.munchausen_weight)

    def _layers_with_noise(self) -> Sequence[NoisyLinear]:
        return ()

    def _with_penalty(self, loss: th.Tensor) -> th.Tensor:
        """For a term that belongs to no row."""
        return loss

    # Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on weighted batches, and feed their errors back."""
        memory = self._make_memory()
        if isinstance(buffer := self.replay_buffer, SumTreeReplayBuffer):
            buffer.set_progress(self._current_progress_remaining)
        self._set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        total_loss = 0.0
        for _ in range(gradient_steps):
            total_loss += self._gradient_step(memory, batch_size)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        if not logs.has_stats(self.logger):
            log_stats(self)

    def _set_training_mode(self, mode: bool) -> None:
        self._stepper.set_training_mode(self.policy, mode)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self._prepare_buffer(buffer := self.replay_buffer)
        self._store_stopped_step()
        if self.action_masking and not (self._masks and self._masks.is_at(self.env, self.num_timesteps)):
            self._last_obs = None  # the masks belong to another env, or to another step
        if resets := reset_num_timesteps or self._last_obs is None:
            self._state = self._next_state = None
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.checked_returns_of(self)  # before anything is reset
        if not self._only_plays:
            self._check_before_learning()
        total, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        start_learning(self)
        if self.action_masking and resets and self._last_obs is not None:  # with actors there is none
            self._masks = masks.MaskReader(cast(VecEnv, self.env))
            self._masks.after_reset(self._last_obs, self.num_timesteps)
        if self.action_masking and self._masks is not None and self._masks.env is self.env:
            self._masks.ask_for_last_masks()
        if not self._only_plays:
            self._warn_before_learning(total)
        return total, callback

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        root = super()._init_callback(*args, **kwargs)
        if self.action_masking:
            evaluation.give_masks_to_evaluations(root)
        return root

    def _check_before_learning(self) -> None:
        pass

    def _on_step(self) -> None:
        super()._on_step()
        is_due = self._n_calls % (self.target_update_interval // self.n_envs or 1) == 0
        if is_due and self._stepper.may_have_buffers(self.q_net):
            weights.copy_buffers(self.q_net, self.q_net_target)  # SB3 copies only those of batch normalisation

    def _warn_before_learning(self, total_timesteps: int) -> None:
        pass

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can pass the end of the run, where a falling learning rate would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def dump_logs(self) -> None:
        """Write SB3's log, with the buffer's ``stats()`` under ``replay/``."""
        log_stats(self)
        super().dump_logs()

    # Acting

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but never a forbidden action.

        :param action_masks: true for each allowed action. With ``action_masking`` it is needed, unless a Dict
            observation has its own.
        """
        if action_masks is None and self._follower is not None:
            action_masks = self._follower.masks_for(observation)
        has_masks = action_masks is not None or (self.action_masking and masks.is_in(observation))
        if self.action_masking and not has_masks:
            raise ValueError(masks.NO_MASKS)
        tensors: Any = self._stepper.as_input(self.policy, None if has_masks else super().predict, observation)
        if tensors is None and not (has_masks or self._acts_unlike_sb3):
            return super().predict(observation, state, episode_start, deterministic)
        tensors, is_batch = self.policy.obs_to_tensor(observation) if tensors is None else (tensors, True)
        allowed = masks.for_prediction(self, observation, action_masks, tensors) if has_masks else None
        actions, state = self._make_behaviour().act(tensors, allowed, state, episode_start, deterministic)
        return actions if is_batch else actions.squeeze(0), state

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not (self.action_masking or self._acts_unlike_sb3):
            return super()._sample_action(learning_starts, action_noise, n_envs)
        given: dict[str, Any] = {"action_masks": self._masks.current} if self.action_masking and self._masks else {}
        is_warming_up, obs = self.num_timesteps < learning_starts, cast(Any, self._last_obs)
        if self._is_recurrent:
            state = self._state = self._state or hidden_states.zeros(n_envs, self._lstm_hidden_size)
            starts: Any = ~state[1].any(axis=(0, 2))
            actions, self._next_state = self.predict(obs, state, starts, deterministic=is_warming_up, **given)
        elif not is_warming_up:
            actions, _ = self.predict(obs, **given)
        if is_warming_up:
            actions = self._make_behaviour().random_actions(n_envs, given.get("action_masks"))
        return actions, actions

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: list[Any]
    ) -> None:
        extras: dict[str, np.ndarray] = {}
        if self.action_masking:
            reader = cast(masks.MaskReader, self._masks)
            extras |= {masks.CURRENT: reader.current} if masks.CURRENT in store_of(replay_buffer).extras else {}
            extras[masks.NEXT] = reader.after_step(new_obs, dones, infos, self.num_timesteps)
        if self._is_recurrent:
            extras[hidden_states.STATE] = hidden_states.stored(self._state)
            self._state = hidden_states.after_step(self._next_state, dones)
        if extras:
            infos = [info | {name: rows[env] for name, rows in extras.items()} for env, info in enumerate(infos)]
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    # Building the policy and the buffer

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
        elif (self.sequence_length, self.burn_in) != (_SEQUENCE_LENGTH, _BURN_IN):
            warn("sequence_length and burn_in have no effect without a recurrent policy, such as 'MlpLstmPolicy'.")
        self._takes_shortcuts = switches.takes_shortcuts()
        self._stepper = FastStepper() if self._takes_shortcuts else Stepper()
        self._image_layouts = {}
        if self.augment_images:
            self._image_layouts = image_layouts(
                self.observation_space, not self.policy_kwargs.get("normalize_images", True), transposed_keys(self.env)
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

    # Files

    @classmethod
    def load(
        cls: type[_Model],
        path: str | Path | io.BufferedIOBase,
        env: gym.Env | VecEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> _Model:
        """As in SB3, but the env gets the saved ``VecNormalize`` statistics if it has none.

        A seeded run's generators do not start again. A stock DQN's file loads too.
        """
        kwargs[migration.OVERRIDDEN] = {*kwargs, *(custom_objects or ())}
        statistics = normalizers.statistics_in(_expanded(path))
        if env is not None and statistics is not None:
            env = normalizers.with_statistics(cls._wrap_env(env), statistics)
        model = super().load(_expanded(path), env, device, custom_objects, *args, **kwargs)
        if statistics is None:
            normalizers.note_unknown(model)
        if model.seed is not None and model.num_timesteps:
            generators.move_on(model)
        return model

    def save(self, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """As in SB3, with ``VecNormalize``'s statistics. An interrupted save leaves the old file whole."""
        statistics = {normalizers.STATISTICS: normalizers.statistics_of(self)}
        with temporarily(self, **statistics), _writing(path, ".zip") as file:
            super().save(file, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        own = (*_REBUILT, "_only_plays", "_masks", "_follower")
        return [*super()._excluded_save_params(), *own, *weights.BATCH_STATISTICS]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (*_REBUILT, *TRANSIENT)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._check_options()
        if self.action_masking:
            masks.refuse_predictions(self.policy)
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            self._equip_buffer(store_of(self.replay_buffer))

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3, with the same keys whether or not a network is compiled."""
        return {name: weights.plain_keys(state) for name, state in super().get_parameters().items()}

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """As in SB3. From a file, an env without ``VecNormalize`` statistics gets those of the weights too."""
        given = load_path_or_dict
        statistics = None
        if not isinstance(given, dict):
            statistics = normalizers.statistics_in(_expanded(given))
            given = load_from_zip_file(_expanded(given), load_data=False, device=self.device)[1]
        if "policy" in given:
            given = {**given, "policy": weights.keys_of(self.policy, given["policy"])}
        super().set_parameters(given, *args, **kwargs)
        if statistics and self.env is not None and not normalizers.has_own_statistics(self.env):
            super().set_env(self._wrap_env(normalizers.with_statistics(self.env, statistics)))
        self._prepare_optimizer()

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """As in SB3, but an interrupted save leaves the previous file whole. A ``.sb3per`` file is no pickle."""
        if opening.names_our_format(path):
            return our_buffer(self, f"a file named {opening.SUFFIX}").save(cast(Any, path))
        with _writing(path, ".pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load one of our buffers, pickled or written by its ``save``, or convert a stock one.

        The data goes into the buffer that the model asks for, with its priorities. If this raises, the model keeps the
        buffer it had.
        """
        buffer = opening.open_for(self, path)
        self._prepare_buffer(buffer)
        if isinstance(buffer, HerReplayBuffer):
            if self.env is not None:
                buffer.set_env(self.env)
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        self.replay_buffer = buffer
        vars(self).pop(REFILLS_UNTIL, None)
