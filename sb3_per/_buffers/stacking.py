"""What an env's wrappers show of how its observations are stacked and laid out."""

from __future__ import annotations

from typing import Any

from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecTransposeImage

from sb3_per._store.layout import can_be_stack, subspaces


def layers_of(env: VecEnv) -> list[VecEnv]:
    """From the outermost inwards. A third party's wrapper may hold something that is no VecEnv."""
    return [env, *layers_of(env.venv)] if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv) else [env]


def keys_transposed_by(env: VecEnv | None) -> list[Any]:
    """The images whose channels SB3 has moved to the front. The key is ``None`` if the whole observation is one."""
    for layer in [] if env is None else layers_of(env):
        if isinstance(layer, VecTransposeImage) and not layer.skip:
            return [key for key, space in subspaces(layer.observation_space).items() if is_image_space(space)]
    return []


def stack_depth(env: VecEnv) -> int:
    """How many frames the env's wrappers stack, or 1 if the observations do not show it."""
    depth, layers = 1, layers_of(env)
    inner = next((layer for layer in layers if isinstance(layer, VecFrameStack)), layers[-1])
    if isinstance(inner, VecFrameStack):
        depth = inner.stacked_obs.n_stack
    else:
        try:
            if all(inner.env_is_wrapped(FrameStackObservation)):
                depth = inner.get_attr("stack_size", indices=0)[0]
        except (NotImplementedError, AttributeError, TypeError):  # a third-party VecEnv need not answer
            pass
    return depth if any(can_be_stack(space, depth) for space in subspaces(env.observation_space).values()) else 1
