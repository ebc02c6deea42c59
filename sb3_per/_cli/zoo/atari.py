"""Where SB3's Atari wrappers and the game would disagree."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

# The wrappers that repeat an action, each with the keyword that says how often.
_SKIP_KEYWORDS = {"AtariWrapper": "frame_skip", "MaxAndSkipEnv": "skip"}
_DEFAULT_SKIP = 4  # of those wrappers, and of a game
_ACTIONS_BETWEEN_LIVES = (0, 1, 2)  # EpisodicLifeEnv's one, and then FireResetEnv's two


def skips_twice(env_id: str, env_wrapper: object) -> bool:
    """Say whether the game repeats each action, as ``ALE/Pong-v5`` does, and a wrapper in this setting does too."""
    entries = env_wrapper if isinstance(env_wrapper, list) else [env_wrapper]
    if not any(_skips_frames(entry) for entry in entries):
        return False
    return gym.spec(env_id).kwargs.get("frameskip", _DEFAULT_SKIP) != 1


def _skips_frames(entry: object) -> bool:
    """Say whether a wrapper skips frames. It is a class or a dotted path, or a dict from one to its keywords."""
    wrapper = entry
    keywords: dict[str, Any] = {}
    if isinstance(entry, dict):
        wrapper, keywords = next(iter(entry.items()))
    name = getattr(wrapper, "__name__", str(wrapper)).rpartition(".")[2]
    return name in _SKIP_KEYWORDS and keywords.get(_SKIP_KEYWORDS[name], _DEFAULT_SKIP) > 1


class FireOnLifeLoss(gym.Wrapper):
    """In a whole game, takes the steps that ``AtariWrapper`` takes between two lives in training."""

    def step(self, action: int) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        game: Any = self.unwrapped  # ale_py's AtariEnv, which only an extra installs
        lives_before = game.ale.lives()
        obs, total_reward, terminated, truncated, info = self.env.step(action)
        has_lost_a_life = 0 < game.ale.lives() < lives_before
        if has_lost_a_life and "FIRE" in game.get_action_meanings():
            for forced_action in _ACTIONS_BETWEEN_LIVES:
                if terminated or truncated:
                    break
                obs, reward, terminated, truncated, info = self.env.step(forced_action)
                total_reward = float(total_reward) + float(reward)
        return obs, total_reward, terminated, truncated, info
