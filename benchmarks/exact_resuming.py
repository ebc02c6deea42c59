"""Whether a run that is stopped ends with the bits of one that is not: in families of envs, and on Pong. Linux only."""

import argparse
import contextlib
import hashlib
import importlib
import shlex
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
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv

import sb3_per
from benchmarks.report import table

MakeEnv = Callable[[], gym.Env]

STEPS = 2_400
STOPS = (701, 1_502, 2_303)
PONG_STEPS = 12_000
N_KILLS = 20
PONG_FLAGS = f"""
    --exact --env PongNoFrameskip-v4 -n {PONG_STEPS} --seed 0 --num-threads 1 --device cpu --verbose 0
    --eval-freq 3000 --eval-episodes 1 --save-freq 300
    --hyperparams learning_starts:1000 batch_size:8 target_update_interval:1000 exploration_fraction:0.5
"""
COMMAND = [Path(sys.executable).with_name("sb3-per"), "train", *shlex.split(PONG_FLAGS)]


def make(module: str, name: str, *wrappers: Callable[[gym.Env], gym.Env], **options: Any) -> MakeEnv:
    def make_env() -> gym.Env:
        importlib.import_module(module)
        env = gym.make(name, **options)
        for wrap in wrappers:
            env = wrap(env)
        return env

    return make_env


def minigrid_view(env: gym.Env) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return gym.wrappers.FlattenObservation(ImgObsWrapper(env))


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


def digest(thing: object) -> str:
    if thing is None:
        return ""
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, (list, tuple)):
        return hashlib.sha256("".join(map(digest, thing)).encode()).hexdigest()
    return hashlib.sha256(np.asarray(thing).tobytes()).hexdigest()


def digest_of_buffer(buffer: sb3_per.SumTreeReplayBuffer) -> str:
    blocks = np.array_split(buffer.stored_indices(), 50)
    return digest([digest((buffer.get(block), buffer.get_priorities(block))) for block in blocks])


def new_model(env: VecEnv) -> OffPolicyAlgorithm:
    algorithm = sb3_per.PrioritizedDQN if isinstance(env.action_space, gym.spaces.Discrete) else SAC
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return algorithm(
        policy,
        env,
        buffer_size=STEPS,
        batch_size=8,
        train_freq=16,
        replay_buffer_class=sb3_per.PrioritizedReplayBuffer,
        policy_kwargs={"net_arch": [16]},
        seed=0,
        device="cpu",
    )


def train(make_env: MakeEnv, folder: Path, stop: int | None = None) -> str:
    """Start or resume a run, train until the step `stop` or the end, and return a digest of the model."""
    env = make_vec_env(make_env, seed=0, wrapper_class=sb3_per.Resumable)
    try:
        model = sb3_per.load_checkpoint(folder, env, "cpu")
    except FileNotFoundError:
        model = new_model(env)
    stopping = model._init_callback(lambda *_: model.num_timesteps != stop)
    callbacks = [sb3_per.AtomicCheckpointCallback(STEPS, folder), stopping]
    model.learn(STEPS - model.num_timesteps, callbacks, reset_num_timesteps=False)
    return digest(model.policy.parameters_to_vector()) + digest_of_buffer(model.replay_buffer)


def verdict(make_env: MakeEnv) -> str:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken = train(make_env, Path(folder, "unbroken"))
        for stop in STOPS:
            train(make_env, Path(folder, "resumed"), stop)
        resumed = train(make_env, Path(folder, "resumed"))
    if resumed == unbroken:
        return "exact"
    if any("cannot go on exactly" in str(warning.message) for warning in caught):
        return "not exact, with a warning"
    return "**not exact, silently**"


def outcome(folder: Path) -> dict[str, str]:
    checkpoint = max(folder.glob("checkpoints/checkpoint-*"))
    _, parameters, _ = load_from_zip_file(checkpoint / "model.zip", load_data=False, device="cpu")
    buffer = sb3_per.SumTreeReplayBuffer.load(checkpoint / "replay_buffer.sb3per")
    returns_and_lengths = [line.split(",")[:2] for line in (folder / "0.monitor.csv").read_text().splitlines()[2:]]
    return {
        "weights": digest(parameters["policy"]),
        "optimiser": digest(parameters["policy.optimizer"]["state"]),
        "buffer and priorities": digest_of_buffer(buffer),
        "evaluations": digest(dict(np.load(folder / "evaluations.npz"))),
        "episodes": digest(returns_and_lengths),
    }


def step_of(folder: Path) -> int:
    return max((int(path.name.split("-")[2]) for path in folder.glob("checkpoints/checkpoint-*")), default=0)


def run_and_kill(folder: Path, step: int, delay: float, number: signal.Signals) -> None:
    """Start the command, and send it a signal `delay` seconds after it has saved `step`."""
    with subprocess.Popen([*COMMAND, "--run-dir", folder], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith(("Resuming", "Log path")))
        while step_of(folder) < step and process.poll() is None:
            time.sleep(0.05)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(delay)
        process.send_signal(number)
        process.communicate()
    if process.returncode != -number:
        raise RuntimeError(f"{number.name} found the run over, with the status {process.returncode}")
    print(number.name, "left a checkpoint at step", step_of(folder), flush=True)


def report_killed_pong() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as parent:
        killed = Path(parent, "killed")
        unbroken = Path(parent, "unbroken")
        for turn, step in enumerate(np.sort(rng.integers(PONG_STEPS - 2_000, size=N_KILLS))):
            number = signal.SIGTERM if turn % 2 else signal.SIGKILL
            run_and_kill(killed, step, rng.uniform(0, 3), number)
        for folder in (killed, unbroken):
            subprocess.run([*COMMAND, "--run-dir", folder], stdout=subprocess.DEVNULL, check=True)
        found = outcome(killed)
        expected = outcome(unbroken)
    rows = [(name, "yes" if found[name] == expected[name] else "**no**") for name in found]
    print(table((f"Pong, killed {N_KILLS} times", "the same bits as an unbroken run"), rows))


def report_families() -> None:
    rows = [(family, name, verdict(make_env)) for family, envs in FAMILIES.items() for name, make_env in envs.items()]
    print(table(("family", "env", "result"), rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("families", "pong"), help="run one of the two parts")
    only = parser.parse_args().only
    th.set_num_threads(1)
    if only != "pong":
        report_families()
    if only != "families":
        report_killed_pong()


if __name__ == "__main__":
    main()
