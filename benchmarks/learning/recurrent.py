"""Tasks that need memory: CartPole with the velocities hidden, a cue to remember, and POPGym's RepeatPrevious."""

import functools
import runpy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from popgym.envs.repeat_previous import RepeatPreviousEasy
from rl_zoo3.wrappers import MaskVelocityWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.learning.runs import Curve, Evaluations, Job, TimedEvaluations, complete
from benchmarks.learning.settings import shipped_settings
from benchmarks.learning.summary import report_curves
from sb3_per import PrioritizedDQN, PrioritizedReplayBuffer

CUE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recurrent_q.py"))
SEEDS = range(3)


def falling(start: float) -> LinearSchedule:
    return LinearSchedule(start, 0, 1)


def cartpole(n_frames: int = 1) -> gym.Env:
    env = MaskVelocityWrapper(gym.make("CartPole-v1"))
    return gym.wrappers.FrameStackObservation(env, n_frames) if n_frames > 1 else env


def hidden_velocities(job: Job) -> Curve:
    """The command's settings, with and without their LSTM, beside RL Zoo's for RecurrentPPO."""
    make_env = functools.partial(cartpole, 4 if job.arm == "four frames" else 1)
    if job.arm == "RecurrentPPO":
        network = {"ortho_init": False, "activation_fn": th.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
        settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        settings |= {"learning_rate": falling(1e-3), "clip_range": falling(0.2), "policy_kwargs": network}
        env = VecNormalize(make_vec_env(make_env, 8), gamma=0.98)
        model = RecurrentPPO("MlpLstmPolicy", env, seed=8 * job.seed, device="cpu", **settings)
    else:
        settings = shipped_settings("per-dqn", job.task)
        del settings["n_timesteps"]
        settings["learning_rate"] = falling(float(settings["learning_rate"].removeprefix("lin_")))
        if job.arm != "LSTM":
            network = {"net_arch": [64, 64], "dueling": True}
            settings |= {"policy": "MlpPolicy", "batch_size": 256, "policy_kwargs": network}
        env = VecNormalize(make_vec_env(make_env), **settings.pop("normalize"))
        model = PrioritizedDQN(env=env, seed=job.seed, device="cpu", **settings)
    model.learn(100_000, evaluations := TimedEvaluations(job, 10_000, make_env))
    return evaluations.curve


def cue(job: Job) -> Curve:
    evaluations = Evaluations(job, 2_000, CUE["Cue"], episodes=100)
    CUE["make_model"]("MlpLstmPolicy" if job.arm == "LSTM" else "MlpPolicy", job.seed).learn(30_000, evaluations)
    return evaluations.curve


class WithoutStates(PrioritizedReplayBuffer):
    """Each sequence then starts from zeros."""

    def add(self, *args: Any) -> None:
        super().add(*args, extras={"lstm_state": np.zeros_like(args[-1][0]["lstm_state"])[None]})


def repeat_previous(job: Job) -> Curve:
    make_env = RepeatPreviousEasy
    model = PrioritizedDQN(
        "MlpLstmPolicy",
        gym.wrappers.TransformReward(make_env(), np.sign),
        learning_rate=falling(3e-3),
        gamma=0.5,
        train_freq=8,
        target_update_interval=500,
        exploration_fraction=0.1,
        sequence_length=6,
        burn_in=0 if job.arm == "neither" else 10,
        replay_buffer_class=WithoutStates if job.arm == "neither" else PrioritizedReplayBuffer,
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]},
        seed=job.seed,
        device="cpu",
    )
    model.learn(40_000, evaluations := Evaluations(job, 2_000, make_env))
    return evaluations.curve


STUDIES = {
    "hidden_velocities": (hidden_velocities, "CartPoleNoVel-v1", ("LSTM", "four frames", "no memory", "RecurrentPPO")),
    "cue": (cue, "A cue for 30 steps", ("LSTM", "no memory")),
    "repeat_previous": (repeat_previous, "RepeatPreviousEasy", ("stored state and burn-in", "neither")),
}

if __name__ == "__main__":
    for study, (run, task, arms) in STUDIES.items():
        curves = complete(study, [Job(task, arm, seed) for seed in SEEDS for arm in arms], run)
        report_curves(study, curves, [task], arms, SEEDS, decimals=0 if run is hidden_velocities else 2)
