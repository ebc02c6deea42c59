"""The one way in which tests build a model: small, seeded and on the CPU."""

import runpy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import ROOT
from stable_baselines3 import DQN
from stable_baselines3.common.preprocessing import is_image_space

from sb3_per import DQfD, PrioritizedDQN, Rainbow
from sb3_per._dqn.defaults import has_images

PICTURE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
SPACES = {  # one for each policy
    "MlpPolicy": spaces.Box(-1, 1, (3,)),
    "CnnPolicy": PICTURE,
    "MultiInputPolicy": spaces.Dict(a=PICTURE, b=spaces.Box(-1, 1, (2,))),
}


def build_with_defaults(env="CartPole-v1", cls=PrioritizedDQN, policy=None, replay=None, **settings):
    """``replay`` is short for ``replay_buffer_kwargs``. The policy is by default the one that suits the env."""
    space = space_of(env)
    suited = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if is_image_space(space) else None
    defaults = {"buffer_size": 1_000, "learning_starts": 20, "seed": 0, "device": "cpu", "replay_buffer_kwargs": replay}
    return cls(policy or suited or "MlpPolicy", env, **defaults | settings)


def build(env="CartPole-v1", cls=PrioritizedDQN, policy=None, replay=None, **settings):
    """The same with SB3's network and the published settings, so that ours can be compared with SB3's own DQN."""
    if issubclass(cls, PrioritizedDQN):
        settings = published(cls) | settings
        network = settings.get("policy_kwargs") or {}
        is_open = not {"activation_fn", "features_extractor_class"} & network.keys()
        if is_open and not has_images(space_of(env), network):
            settings["policy_kwargs"] = {"net_arch": [64, 64], **network}
    return build_with_defaults(env, cls, policy, replay, **settings)


def published(cls):
    """The changelog's arguments that bring the defaults of 0.2.0 back, but for the network and ``learning_starts``."""
    old = {"learning_rate": 1e-4, "batch_size": 32, "target_update_interval": 10_000, "exploration_fraction": 0.1}
    if issubclass(cls, Rainbow):
        old |= {"learning_rate": 6.25e-5, "target_update_interval": 8_000, "v_min": -10, "v_max": 10}
    return old


def space_of(env):
    return (gym.make(env) if isinstance(env, str) else env).observation_space


def exploring(env="CartPole-v1", cls=PrioritizedDQN, **settings):
    """A DQN's exploration rate then falls through the whole run, and so shows how far that has come."""
    return build(env, cls, **({"exploration_fraction": 1} if issubclass(cls, DQN) else {}) | settings)


def record_expert(model, **settings):
    return runpy.run_path(str(ROOT / "examples" / "dqfd_mountain_car.py"))["record_expert"](model, **settings)


def taught(**settings):
    model = build("MountainCar-v0", DQfD, buffer_size=100, learning_starts=0, **settings)
    record_expert(model, seed=0, episodes=3)
    return model


def priorities(model):
    return model.replay_buffer.get_priorities(model.replay_buffer.stored_indices())


def all_bits(model):
    """All that an exact resume promises."""
    buffer, parameters = model.replay_buffer, model.get_parameters()
    normalizer = model.get_vec_normalize_env()
    moments = [] if normalizer is None else [normalizer.ret_rms, normalizer.obs_rms]
    moments = [one for each in moments for one in (each.values() if isinstance(each, dict) else [each])]
    return {
        "counts": (model.num_timesteps, model._n_updates, model._episode_num),
        "weights": {name: dict(state.get("state", state)) for name, state in parameters.items()},
        "buffer": tuple(buffer.get(buffer.stored_indices())),
        "priorities": priorities(model),
        "statistics": tuple(vars(one) for one in moments),
        "episodes": [(one["r"], one["l"]) for one in model.ep_info_buffer],
    }
