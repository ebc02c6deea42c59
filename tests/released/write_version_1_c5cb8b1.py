"""Wrote tests/data/version-1-c5cb8b1/ with the code of that commit.

It covers what that release saves and the earlier ones did not. Those files are never written again.
"""

import os
import signal
import sys
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from snapshots import cart_pole, snapshot_of_buffer, snapshot_of_model, taxi, two_decisions
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stock_runs import SETTINGS, STOCK_RUNS, numbers_of, resumable, short_pendulum, stock_outcome

import sb3_per
from sb3_per._cli.main import main

SMALL = {"buffer_size": 200, "learning_starts": 20, "batch_size": 8, "seed": 0, "device": "cpu"}
NETWORK = {"net_arch": [4]}


def footage():
    """Smooth pictures that change everywhere are predicted row by row. The best episodes have left the ring."""
    rng = np.random.default_rng(0)
    frames = rng.integers(-1, 2, size=(161, 1, 32, 32)).cumsum(axis=2) + rng.integers(60, 190, size=(161, 1, 1, 32))
    frames = frames.astype(np.uint8)
    streams = {"agent": {}, "best": {"size": 30, "keep": "best", "share": 0.25}}
    space = spaces.Box(0, 255, frames.shape[1:], np.uint8)
    buffer = sb3_per.PrioritizedReplayBuffer(
        80, space, spaces.Discrete(2), "cpu", compress=True, streams=streams, seed=0
    )
    for step in range(160):
        buffer.add(frames[step], frames[step + 1], [step % 2], 160 - step, step % 10 == 9, errors=[step])
    return buffer


def stopped_in_mid_rollout(name, make_model):
    """Returns what the checkpoint holds, and the end of the same run without a stop."""

    def callbacks(folder):
        return [sb3_per.PrioritizedReplayCallback(), sb3_per.AtomicCheckpointCallback(999, folder)]

    model = make_model()
    stop = ConvertCallback(lambda *_: model.num_timesteps != 52)
    model.learn(96, [*callbacks(name), stop])
    unbroken = make_model().learn(96, sb3_per.PrioritizedReplayCallback())
    saved = sb3_per.load_checkpoint(name, make_model().env, "cpu")
    return {name: snapshot_of_model(saved), f"{name}, at the end": numbers_of(unbroken)}


def exact_dqn():
    settings = SMALL | {"n_steps": 3, "train_freq": 4, "learning_rate": 1e-3, "policy_kwargs": NETWORK}
    return sb3_per.PrioritizedDQN("MlpPolicy", resumable(cart_pole), **settings)


def exact_sde():
    settings = SETTINGS | {"use_sde": True, "sde_sample_freq": 3, "train_freq": 4, "policy_kwargs": dict(NETWORK)}
    return SAC("MlpPolicy", resumable(short_pendulum), **settings)


def unfinished_run():
    """A stock algorithm, which the command gave one of our buffers. Ctrl-C comes after two evaluations."""
    on_step = SAC._on_step

    def interrupted(model):
        on_step(model)
        if model.num_timesteps == 70:
            signal.raise_signal(signal.SIGINT)

    settings = ["learning_starts:20", "train_freq:4", "batch_size:8", "buffer_size:200", "n_steps:3", "gamma:0.9"]
    settings += ["normalize:True", "policy_kwargs:dict(net_arch=[4])"]
    flags = ["train", "--algo", "sac", "--env", "Pendulum-v1", "--env-kwargs", "max_episode_steps:15"]
    flags += ["--run-dir", "run", "--exact", "-n", "120", "--seed", "0", "--device", "cpu", "--save-freq", "999"]
    flags += ["--eval-freq", "30", "--eval-episodes", "2"]
    sys.argv = sys.orig_argv = ["sb3-per", *flags, "--hyperparams", *settings]  # the Zoo writes these down
    SAC._on_step = interrupted
    assert main(sys.argv[1:]) == 130
    SAC._on_step = on_step
    return sb3_per.load_checkpoint("run/checkpoints", make_vec_env(short_pendulum, wrapper_class=sb3_per.Resumable))


def whole_model():
    """Its env, its masks and its branches are pickled with it."""
    env = sb3_per.Resumable(two_decisions())
    model = sb3_per.PrioritizedDQN("MlpPolicy", env, action_masking=True, policy_kwargs=NETWORK, **SMALL).learn(40)
    model._logger = None
    th.save(model, "whole-model-with-masks.pt", pickle_module=cloudpickle)
    return model


def write():
    expected = {f"stock {name}": stock_outcome(name, sb3_per.PrioritizedReplayCallback) for name in STOCK_RUNS}
    buffer = footage()
    buffer.save("footage.sb3per")
    expected["footage"] = snapshot_of_buffer(buffer)

    lstm = {"policy_kwargs": NETWORK | {"lstm_hidden_size": 4}, "sequence_length": 3, "burn_in": 2}
    models = {
        "lstm": sb3_per.PrioritizedDQN("MlpLstmPolicy", cart_pole(), **lstm, **SMALL),
        "branches": sb3_per.PrioritizedDQN("MlpPolicy", two_decisions(), policy_kwargs=NETWORK, **SMALL),
        "conservative": sb3_per.PrioritizedDQN(
            "MlpPolicy", taxi(), action_masking=True, conservative_weight=0.5, policy_kwargs={"net_arch": [1]}, **SMALL
        ),
    }
    for distribution in ("quantile", "implicit"):
        models[distribution] = sb3_per.Rainbow(
            "MlpPolicy", cart_pole(), distribution=distribution, n_atoms=5, policy_kwargs=NETWORK, **SMALL
        )
    for name, model in models.items():
        model.learn(40).save(name)
        model.save_replay_buffer(f"{name}-buffer")
        expected[name] = snapshot_of_model(model)

    expected |= stopped_in_mid_rollout("exact-dqn", exact_dqn)
    expected |= stopped_in_mid_rollout("exact-sde", exact_sde)
    expected["run"] = snapshot_of_model(unfinished_run())
    expected["whole"] = snapshot_of_model(whole_model())

    arrays = {f"{name}/{key}": array for name, snapshot in expected.items() for key, array in snapshot.items()}
    np.savez_compressed("expected.npz", **arrays)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "`n_steps=3` is ignored")
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])  # so that the files name no folder
    write()
