"""Where SB3's Atari wrappers and the game would disagree."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

_SKIP_KEYWORDS = {"AtariWrapper": "frame_skip", "MaxAndSkipEnv": "skip"}


def skips_twice(env_id: str, wrappers: Any) -> bool:
    """Whether the game repeats each action, as ``ALE/Pong-v5`` does, and one of these wrappers does so again."""
    for entry in wrappers if isinstance(wrappers, list) else [wrappers]:
        wrapper, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        keyword = _SKIP_KEYWORDS.get(getattr(wrapper, "__name__", str(wrapper)).rpartition(".")[2])
        if keyword is not None and options.get(keyword, 4) > 1:
            return gym.spec(env_id).kwargs.get("frameskip", 4) != 1
    return False


class FireOnLifeLoss(gym.Wrapper):
    """In a whole game, takes the steps that ``AtariWrapper`` takes between two lives in training."""

    def step(self, action: Any) -> Any:
        game: Any = self.unwrapped
        lives = game.ale.lives()
        obs, total, terminated, truncated, info = self.env.step(action)
        if 0 < game.ale.lives() < lives and "FIRE" in game.get_action_meanings():
            for forced in (0, 1, 2):
                if not (terminated or truncated):
                    obs, reward, terminated, truncated, info = self.env.step(forced)
                    total = float(total) + float(reward)
        return obs, total, terminated, truncated, info
