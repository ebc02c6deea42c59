"""Tasks that need memory: CartPole with the velocities hidden, and a cue to remember for 30 steps."""

import functools
from collections.abc import Callable

import gymnasium as gym
import torch as th
from rl_zoo3.wrappers import MaskVelocityWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete, example
from benchmarks.learning.settings import as_schedule, shipped_settings
from sb3_per import PrioritizedDQN

CUE = example("recurrent_q")
CART_POLE_ARMS = ("LSTM", "four frames", "no memory", "RecurrentPPO")


def cart_pole(n_frames: int) -> gym.Env:
    env = MaskVelocityWrapper(gym.make("CartPole-v1"))
    if n_frames == 1:
        return env
    return gym.wrappers.FrameStackObservation(env, n_frames)


def zoos_recurrent_ppo(job: Job, make_env: Callable[[], gym.Env]) -> RecurrentPPO:
    return RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(make_env, 8), gamma=0.98),
        learning_rate=LinearSchedule(1e-3, 0, 1),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        clip_range=LinearSchedule(0.2, 0, 1),
        policy_kwargs={"ortho_init": False, "activation_fn": th.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]},
        seed=8 * job.seed,  # each env adds its index
        device="cpu",
    )


def commands_dqn(job: Job, make_env: Callable[[], gym.Env]) -> PrioritizedDQN:
    """Build the model of `sb3-per train`, or the same with an MLP in place of its LSTM."""
    settings = shipped_settings("per-dqn", job.task)
    del settings["n_timesteps"]
    settings["learning_rate"] = as_schedule(settings["learning_rate"])
    if job.arm != "LSTM":
        network = {"net_arch": [64, 64], "dueling": True}
        settings |= {"policy": "MlpPolicy", "batch_size": 256, "policy_kwargs": network}
    env = VecNormalize(make_vec_env(make_env), **settings.pop("normalize"))
    return PrioritizedDQN(env=env, seed=job.seed, device="cpu", **settings)


def hidden_velocities(job: Job) -> Curve:
    make_env = functools.partial(cart_pole, n_frames=4 if job.arm == "four frames" else 1)
    build = zoos_recurrent_ppo if job.arm == "RecurrentPPO" else commands_dqn
    model = build(job, make_env)
    evaluations = Evaluations(job, 10_000, make_env)
    model.learn(100_000, evaluations)
    return evaluations.curve


def cue(job: Job) -> Curve:
    evaluations = Evaluations(job, 2_000, CUE["Cue"], episodes=100)
    model = CUE["make_model"]("MlpLstmPolicy" if job.arm == "LSTM" else "MlpPolicy", job.seed)
    model.learn(30_000, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    complete("hidden_velocities", all_jobs(["CartPoleNoVel-v1"], CART_POLE_ARMS, n_seeds=3), hidden_velocities)
    complete("cue", all_jobs(["A cue for 30 steps"], ["LSTM", "no memory"], n_seeds=3), cue)
