"""Whether a run that is stopped ends with the bits of one that is not: in families of envs, and on Pong. Linux only."""

import argparse
import contextlib
import functools
import hashlib
import importlib
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_per
from benchmarks.report import table

STEPS, STOPS = 2_400, (701, 1_502, 2_303)
PONG_STEPS, N_KILLS = 12_000, 20
COMMAND = [sys.executable, "-c", "import sys; from sb3_per._cli.main import main; sys.exit(main())", "train", "--exact"]
COMMAND += [
    "--env",
    "PongNoFrameskip-v4",
    "-n",
    str(PONG_STEPS),
    "--seed",
    "0",
    "--num-threads",
    "1",
    "--device",
    "cpu",
]
COMMAND += ["--eval-freq", "3000", "--eval-episodes", "1", "--save-freq", "300", "--verbose", "0", "--hyperparams"]
COMMAND += ["learning_starts:1000", "batch_size:8", "target_update_interval:1000", "exploration_fraction:0.5"]


def make(module: str, name: str, *wrappers: Callable[[gym.Env], gym.Env], **options: Any) -> Callable[[], gym.Env]:
    def make_env() -> gym.Env:
        importlib.import_module(module)
        return functools.reduce(lambda env, wrap: wrap(env), wrappers, gym.make(name, **options))

    return make_env


def minigrid_view(env: gym.Env) -> gym.Env:
    return gym.wrappers.FlattenObservation(importlib.import_module("minigrid.wrappers").ImgObsWrapper(env))


TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
FAMILIES = {
    "classic control": {name: make("gymnasium", name) for name in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")},
    "toy text": {name: make("gymnasium", name) for name in (TAXI, "FrozenLake-v1")},
    "Box2D": {name: make("gymnasium", name) for name in ("LunarLander-v3", "BipedalWalker-v3")},
    "MuJoCo": {name: make("gymnasium", name) for name in ("HalfCheetah-v5", "Hopper-v5", "Ant-v5")},
    "Gymnasium-Robotics": {name: make("gymnasium_robotics", name) for name in ("FetchReach-v4", "FetchPush-v4")},
    "MiniGrid": {"MiniGrid-DoorKey-5x5-v0": make("minigrid", "MiniGrid-DoorKey-5x5-v0", minigrid_view)},
    "Atari, under `AtariWrapper`": {
        "BreakoutNoFrameskip-v4": make("ale_py", "BreakoutNoFrameskip-v4", AtariWrapper),
        "ALE/Qbert-v5, with sticky actions": make("ale_py", "ALE/Qbert-v5", AtariWrapper, frameskip=1),
    },
}


def digest(thing: Any) -> str:
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, (list, tuple)):
        return hashlib.sha256("".join(map(digest, thing)).encode()).hexdigest()
    return "" if thing is None else hashlib.sha256(np.asarray(thing).tobytes()).hexdigest()


def digest_of_buffer(buffer: sb3_per.SumTreeReplayBuffer) -> str:
    blocks = np.array_split(buffer.stored_indices(), 50)
    return digest([digest((buffer.get(block), buffer.get_priorities(block))) for block in blocks])


def trained(make_env: Callable[[], gym.Env], folder: Path, stop: int | None) -> str:
    env = make_vec_env(make_env, seed=0, wrapper_class=sb3_per.Resumable)
    try:
        model = sb3_per.load_checkpoint(folder, env, "cpu")
    except FileNotFoundError:
        cls = sb3_per.PrioritizedDQN if isinstance(env.action_space, gym.spaces.Discrete) else SAC
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
        settings = {"replay_buffer_class": sb3_per.PrioritizedReplayBuffer, "policy_kwargs": {"net_arch": [16]}}
        model = cls(policy, env, buffer_size=STEPS, batch_size=8, train_freq=16, seed=0, device="cpu", **settings)
    stopping = model._init_callback(lambda *_: model.num_timesteps != stop)
    callbacks = [sb3_per.AtomicCheckpointCallback(STEPS, folder), stopping]
    model.learn(STEPS - model.num_timesteps, callbacks, reset_num_timesteps=False)
    return digest(model.policy.parameters_to_vector()) + digest_of_buffer(model.replay_buffer)


def verdict(make_env: Callable[[], gym.Env]) -> str:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken = trained(make_env, Path(folder, "unbroken"), None)
        resumed = [trained(make_env, Path(folder, "resumed"), stop) for stop in (*STOPS, None)][-1]
    has_warned = any("cannot go on exactly" in str(one.message) for one in caught)
    return "exact" if resumed == unbroken else "not exact, with a warning" if has_warned else "**not exact, silently**"


def outcome(folder: Path) -> dict[str, str]:
    checkpoint = max(folder.glob("checkpoints/checkpoint-*"))
    parameters = load_from_zip_file(checkpoint / "model.zip", load_data=False, device="cpu")[1]
    episodes = [line.split(",")[:2] for line in (folder / "0.monitor.csv").read_text().splitlines()[2:]]
    return {
        "weights": digest(parameters["policy"]),
        "optimiser": digest(parameters["policy.optimizer"]["state"]),
        "buffer and priorities": digest_of_buffer(
            sb3_per.SumTreeReplayBuffer.load(checkpoint / "replay_buffer.sb3per")
        ),
        "evaluations": digest(dict(np.load(folder / "evaluations.npz"))),
        "episodes": digest(episodes),
    }


def step_of(folder: Path) -> int:
    return max((int(path.name.split("-")[2]) for path in folder.glob("checkpoints/checkpoint-*")), default=0)


def killed_pong() -> str:
    """Each kill comes a random time after the run has saved a step that was drawn for it."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as parent:
        folder, unbroken = Path(parent, "killed"), Path(parent, "unbroken")
        for turn, step in enumerate(np.sort(rng.integers(PONG_STEPS - 2_000, size=N_KILLS))):
            number = (signal.SIGKILL, signal.SIGTERM)[turn % 2]
            with subprocess.Popen([*COMMAND, "--run-dir", folder], stdout=subprocess.PIPE, text=True) as process:
                next(line for line in process.stdout if line.startswith(("Resuming", "Log path")))
                while step_of(folder) < step and process.poll() is None:
                    time.sleep(0.05)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(rng.uniform(0, 3))
                process.send_signal(number)
                process.communicate()
            if process.returncode != -number:
                raise RuntimeError(f"kill {turn} found the run over, with the status {process.returncode}")
            print(number.name, "left a checkpoint at step", step_of(folder), flush=True)
        for one in (folder, unbroken):
            subprocess.run([*COMMAND, "--run-dir", one], stdout=subprocess.DEVNULL, check=True)
        found, expected = outcome(folder), outcome(unbroken)
    same = [name for name in found if found[name] == expected[name]]
    different = f" **These differed: {', '.join(found.keys() - same)}.**" if len(same) < len(found) else ""
    return (
        f"Pong ran for {PONG_STEPS:,} steps with batches of 8, and was killed {N_KILLS} times, by SIGKILL and SIGTERM "
        f"in turn. These were the same as in an unbroken run, bit for bit: {'; '.join(same)}.{different}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("families", "pong"))
    only = parser.parse_args().only
    th.set_num_threads(1)
    if only != "pong":
        rows = []
        for family, envs in FAMILIES.items():
            verdicts = {name: verdict(make_env) for name, make_env in envs.items()}
            for found in dict.fromkeys(verdicts.values()):
                rows.append((family, ", ".join(name for name in envs if verdicts[name] == found), found))
        print(table(("family", "envs", "result"), rows), flush=True)
    if only != "families":
        print(killed_pong())


if __name__ == "__main__":
    main()
