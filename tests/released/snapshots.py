"""What a saved thing holds, as arrays by name: taken when it is written, and again when it is opened."""

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv


def cart_pole():
    return gym.make("CartPole-v1")


def taxi():
    return gym.make(next(name for name in gym.registry if name.startswith("Taxi")))


class TwoDecisions(gym.ActionWrapper):
    """CartPole with a second decision, which does nothing and whose last choice is forbidden."""

    action_space = gym.spaces.MultiDiscrete([2, 3])

    def action(self, action):
        return action[0]

    def action_masks(self):
        return np.array([1, 1, 1, 1, 0], bool)


def two_decisions():
    return TwoDecisions(cart_pole())


class BitsWithCosts(BitFlippingEnv):
    """Its reward needs each step's info."""

    def step(self, action):
        *step, info = super().step(action)
        return *step, {**info, "cost": np.float32(action / 8)}

    def compute_reward(self, achieved, desired, infos):
        return super().compute_reward(achieved, desired, infos) - (
            0 if infos is None else [one["cost"] for one in infos]
        )


def flipping_bits():
    return BitsWithCosts(4)


def pendulums():
    return make_vec_env("Pendulum-v1", 2)


def stacked_step(t):
    """Three envs, each with a dot that moves. They end their episodes at different steps."""
    frames = np.zeros((3, 5, 12, 12), np.uint8)
    for env, age in np.ndindex(3, 5):
        frames[env, age, (t + age) % 12, env] = 200
    ended = [t % period == period - 1 for period in (17, 40, 999)]
    infos = [{"TimeLimit.truncated": env == 1 and ended[env]} for env in range(3)]
    return frames[:, :4], frames[:, 1:], [t % 3] * 3, [t % 5, 0, -1], ended, infos


def _flattened(name, value):
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: array for part in value for key, array in _flattened(f"{name}.{part}", value[part]).items()}
    return {} if value is None else {name: value.numpy(force=True) if th.is_tensor(value) else np.asarray(value)}


def snapshot_of_buffer(buffer):
    indices = buffer.stored_indices()
    parts = {
        "class": type(buffer).__name__,
        "settings": [buffer.buffer_size, buffer.n_envs, buffer.alpha, buffer.beta, buffer.n_steps, buffer.gamma or 0],
        "streams": buffer.stream_names,
        "contents": buffer.get(indices),
        "priorities": buffer.get_priorities(indices),
        "next draw": buffer.sample(16),
    }
    return _flattened("buffer", parts)


def snapshot_of_policy(policy):
    return _flattened("policy", dict(policy.state_dict()))


def snapshot_of_model(model):
    optimizer = getattr(model.policy, "optimizer", None) or model.critic.optimizer
    parts = {
        "class": type(model).__name__,
        "counts": [model.num_timesteps, model._n_updates],
        "optimizer": optimizer.state_dict()["state"],
    }
    if (normalizer := model.get_vec_normalize_env()) is not None:
        parts["statistics"] = {"obs": vars(normalizer.obs_rms), "returns": vars(normalizer.ret_rms)}
    return _flattened("model", parts) | snapshot_of_policy(model.policy) | snapshot_of_buffer(model.replay_buffer)
