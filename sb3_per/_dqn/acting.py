"""Choosing actions, and storing the masks and states that go with them."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from sb3_per._buffers.buffer import store_of
from sb3_per._dqn.base import DQNBase
from sb3_per._dqn.behaviour import EpsilonGreedy, Recurrent
from sb3_per._envs import masks
from sb3_per._networks import hidden_states


class Acting(DQNBase):
    """The side of our DQN that plays."""

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but never a forbidden action.

        :param state: an LSTM's ``(h, c)``, each ``(1, n_envs, lstm_hidden_size)``, or None at an episode's start. A
            caller that passes ``episode_start`` but no state goes on from the state that was returned last.
        :param action_masks: true for each allowed action. With ``action_masking`` it is needed, unless a Dict
            observation has its own. To read that from a normalised observation, the model needs its ``VecNormalize``.
        """
        if action_masks is None and self._follower is not None:
            action_masks = self._follower.masks_for(observation)
        has_masks = action_masks is not None or (self.action_masking and masks.is_in(observation))
        if self.action_masking and not has_masks:
            raise ValueError(masks.NO_MASKS)
        if not (has_masks or self._acts_unlike_sb3):
            is_usual = isinstance(observation, (np.ndarray, dict))  # SB3 says what is wrong with any other
            if not (is_usual and self._stepper.may_skip_predict(self.policy, super().predict)):
                return super().predict(observation, state, episode_start, deterministic)
        rows, is_batch = self._stepper.as_batch(self.policy, observation)
        allowed = masks.for_prediction(self, observation, action_masks, rows) if has_masks else None
        actions, state = self._make_behaviour().act(rows, allowed, state, episode_start, deterministic)
        if not is_batch:
            actions = actions.squeeze(0)
        return actions, state

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not (self.action_masking or self._acts_unlike_sb3):
            return super()._sample_action(learning_starts, action_noise, n_envs)
        is_warming_up = self.num_timesteps < learning_starts
        obs: Any = self._last_obs
        keywords: dict[str, Any] = {}  # a subclass's predict need not know of masks
        if self.action_masking and self._masks is not None:
            keywords["action_masks"] = self._masks.current
        if self._is_recurrent:  # the state moves on in the warm-up too
            if self._state is None:
                self._state = hidden_states.zeros(n_envs, self._lstm_hidden_size)
            cells = self._state[1]
            starts = ~cells.any(axis=(0, 2))
            actions, self._next_state = self.predict(obs, self._state, starts, deterministic=is_warming_up, **keywords)
        elif not is_warming_up:
            actions, _ = self.predict(obs, **keywords)
        if is_warming_up:
            actions = self._make_behaviour().random_actions(n_envs, keywords.get("action_masks"))
        return actions, actions

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: list[Any]
    ) -> None:
        extras: dict[str, np.ndarray] = {}
        if self.action_masking:
            reader = cast(masks.MaskReader, self._masks)
            if masks.CURRENT in store_of(replay_buffer).extras:
                extras[masks.CURRENT] = reader.current
            extras[masks.NEXT] = reader.after_step(new_obs, dones, infos, self.num_timesteps)
        if self._is_recurrent:
            extras[hidden_states.STATE] = hidden_states.stored(self._state)
            self._state = hidden_states.after_step(self._next_state, dones)
        if extras:
            infos = [info | {name: rows[env] for name, rows in extras.items()} for env, info in enumerate(infos)]
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _make_behaviour(self) -> EpsilonGreedy:
        kind = Recurrent if self._is_recurrent else EpsilonGreedy
        return kind(self._stepper, self.policy, self.action_space, self._branches, self.exploration_rate)
