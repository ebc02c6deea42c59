"""How our DQNs act when some actions are forbidden."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._algorithms.files import DQNFiles
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._policies import speedups
from sb3_per._policies.noisy import fresh_noise
from sb3_per._training import masks
from sb3_per._util import checks
from sb3_per._util.warn import warn


def without_forbidden(values: th.Tensor, allowed: th.Tensor) -> th.Tensor:
    """``(B, n_actions)``, in which no forbidden action is the best. A row that allows none allows all."""
    forbidden = ~allowed.bool() & allowed.bool().any(dim=1, keepdim=True)
    return values.clamp(min=th.finfo(values.dtype).min).masked_fill_(forbidden, -th.inf)


class DQNMasking(DQNFiles):
    action_space: spaces.Discrete
    action_masking = False
    _mask_reader: masks.MaskReader | None = None
    _masks_are_of_step: int | None = None
    _has_warned_of_masks = False

    def _setup_model(self) -> None:
        self.action_masking = checks.flag("action_masking", self.action_masking)
        super()._setup_model()
        if self.action_masking:
            self._expect_masks_in(self.replay_buffer)
            if self.env is not None:
                masks.MaskReader(self.env).check_early()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mask_reader", "_masks_are_of_step", "_has_warned_of_masks"]

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = super()._buffer_keywords()
        if self.action_masking:
            keywords["extras"] = {
                masks.EXTRA: spaces.MultiBinary(int(self.action_space.n)),
                **(keywords.get("extras") or {}),
            }
        return keywords

    def _expect_masks_in(self, buffer: Any) -> None:
        if not (isinstance(buffer, SumTreeReplayBuffer) and masks.EXTRA in store_of(buffer).extras):
            raise TypeError(
                f"action_masking=True needs one of sb3-per's buffers with the extra {masks.EXTRA!r}: let the model "
                "build its own, and copy other data in with add_from()"
            )
        store_of(buffer).default_extra(masks.EXTRA, 1)

    def _new_buffer(self) -> SumTreeReplayBuffer:
        buffer = super()._new_buffer()
        if self.action_masking:
            self._expect_masks_in(buffer)
        return buffer

    def _adopt_buffer(self, buffer: SumTreeReplayBuffer) -> None:
        if self.action_masking and masks.EXTRA not in store_of(buffer).extras:
            unmasked, buffer = buffer, self._new_buffer()
            buffer.add_from(unmasked)
            warn("The loaded buffer has no action masks, so its transitions go to a new one, without their priorities.")
        if self.action_masking:
            self._expect_masks_in(buffer)
        super()._adopt_buffer(buffer)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if not self.action_masking:
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._expect_masks_in(self.replay_buffer)
        # A callback that stops training leaves the env one step ahead of what is known of it.
        if (
            self._mask_reader is None
            or self._mask_reader.env is not self.env
            or self._masks_are_of_step != self.num_timesteps
        ):
            self._last_obs = None
        resets = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if resets:
            self._masks_are_of_step, self._mask_reader = None, masks.MaskReader(cast(VecEnv, self.env))
            self._mask_reader.after_reset(self._last_obs)
            self._masks_are_of_step = self.num_timesteps
        return result

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: Any,
        new_obs: Any,
        reward: Any,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.action_masking:
            reached = cast(masks.MaskReader, self._mask_reader).after_step(new_obs, dones, infos)
            infos = [{**info, masks.EXTRA: mask} for info, mask in zip(infos, reached, strict=True)]
            self._masks_are_of_step = self.num_timesteps
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.action_masking:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        allowed = cast(masks.MaskReader, self._mask_reader).current
        if self.num_timesteps < learning_starts:
            actions = self._random_actions(allowed)
        else:
            actions, _ = self.predict(cast(Any, self._last_obs), action_masks=allowed)
        return actions, actions

    def _random_actions(self, allowed: np.ndarray) -> np.ndarray:
        return np.array([self.action_space.sample(mask) for mask in allowed.astype(np.int8)])

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but never a forbidden action.

        :param action_masks: true for each allowed action. With ``action_masking``, by default a Dict observation's own.
        """
        is_observed = self.action_masking and isinstance(observation, dict) and masks.KEY in observation
        if action_masks is None and not is_observed:
            if self.action_masking and not self._has_warned_of_masks:
                self._has_warned_of_masks = True
                warn(
                    "predict() got no action mask, so it may choose a forbidden action: pass action_masks=, "
                    "and evaluate with sb3_per.MaskedEvalCallback."
                )
            if not speedups.needs_no_conversion(self.policy, super().predict, observation):
                return super().predict(observation, state, episode_start, deterministic)
            if not deterministic and np.random.rand() < self.exploration_rate:
                return np.array([self.action_space.sample() for _ in range(len(observation))]), state
            return speedups.best_actions(self.policy, cast(Any, observation), deterministic, self.device), state

        obs, is_batch = self.policy.obs_to_tensor(observation)
        count, n_actions = len(obs[next(iter(obs))] if isinstance(obs, dict) else obs), int(self.action_space.n)
        if action_masks is None:
            allowed = masks.masks_in(
                cast(Any, observation), count, n_actions, self._stack_depth, self._vec_normalize_env
            )
        else:
            allowed = masks.checked_masks(action_masks, count, n_actions, "action_masks")
        masks.check_allows_some(allowed)
        if not deterministic and np.random.rand() < self.exploration_rate:
            actions = self._random_actions(allowed)
        else:
            speedups.set_training_mode(self.policy, False)
            with th.no_grad(), fresh_noise(() if deterministic else getattr(self.q_net, "noisy_layers", ())):
                values = without_forbidden(speedups.call(self.q_net, obs), th.as_tensor(allowed, device=self.device))
            actions = values.argmax(dim=1).numpy(force=True)
        return actions if is_batch else actions.squeeze(0), state
