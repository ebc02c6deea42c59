"""What an env's wrappers show of how its observations are stacked and laid out."""

from __future__ import annotations

from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecTransposeImage

from sb3_per._store.layout import can_be_stack, subspaces


def layers_of(env: VecEnv) -> list[VecEnv]:
    """Return the env and all the vector envs that it wraps, from the outermost inwards."""
    layers = [env]
    # A third party's wrapper may hold something that is no VecEnv.
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        env = env.venv
        layers.append(env)
    return layers


def keys_transposed_by(env: VecEnv | None) -> list[str | None]:
    """Return the keys of the images whose channels SB3 has moved to the front. ``None`` is the whole observation."""
    if env is None:
        return []
    for layer in layers_of(env):
        if isinstance(layer, VecTransposeImage) and not layer.skip:
            return [key for key, space in subspaces(layer.observation_space).items() if is_image_space(space)]
    return []


def stack_depth(env: VecEnv) -> int:
    """Return how many frames the env's wrappers stack, or 1 if its observations do not show such a stack."""
    depth = _depth_of_wrappers(env)
    is_shown = any(can_be_stack(space, depth) for space in subspaces(env.observation_space).values())
    return depth if is_shown else 1


def _depth_of_wrappers(env: VecEnv) -> int:
    layers = layers_of(env)
    for layer in layers:
        if isinstance(layer, VecFrameStack):
            return layer.stacked_obs.n_stack
    innermost = layers[-1]
    try:
        if all(innermost.env_is_wrapped(FrameStackObservation)):
            return innermost.get_attr("stack_size", indices=0)[0]
    except (NotImplementedError, AttributeError, TypeError):  # a third-party VecEnv need not answer
        pass
    return 1
