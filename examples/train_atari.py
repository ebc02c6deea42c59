"""Train PrioritizedDQN on an Atari game, or with --stock SB3's own DQN with a prioritized buffer.

Ctrl-C or SIGTERM saves a checkpoint; the same command with --resume goes on from the newest one.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecTransposeImage
from tqdm import tqdm

from sb3_per import AtomicCheckpointCallback, PrioritizedDQN, PrioritizedReplayBuffer, load_checkpoint

# Rainbow's (Hessel et al. 2018), with epsilon-greedy exploration and Adam's default epsilon. A step is four frames.
PUBLISHED = {
    "steps": 10_000_000,
    "buffer_size": 1_000_000,
    "learning_starts": 20_000,
    "learning_rate": 6.25e-5,
    "batch_size": 32,
    "train_freq": 4,
    "target_update_interval": 8_000,
    "n_steps": 3,
    "alpha": 0.5,
    "beta": 0.4,
    "exploration_steps": 62_500,
    "exploration_final_eps": 0.01,
}
# Ours, for few steps on a CPU, with SmallCNN. They start from data-efficient Rainbow's (van Hasselt et al. 2019).
DATA_EFFICIENT = PUBLISHED | {
    "steps": 500_000,
    "learning_starts": 1_600,
    "learning_rate": 2.5e-4,
    "train_freq": 2,
    "target_update_interval": 2_000,
    "n_steps": 5,
    "exploration_steps": 20_000,
}
MEANINGS = {
    "steps": "env steps to train for",
    "buffer_size": "transitions to keep",
    "learning_starts": "steps of random play before training",
    "learning_rate": "Adam's step size",
    "batch_size": "transitions in a gradient step",
    "train_freq": "env steps between gradient steps",
    "target_update_interval": "env steps between updates of the target network",
    "n_steps": "steps that a return sums",
    "alpha": "the exponent on priorities",
    "beta": "the first exponent on importance weights, which rises to 1",
    "exploration_steps": "env steps over which the share of random actions falls",
    "exploration_final_eps": "the share of random actions after that",
}


class SmallCNN(BaseFeaturesExtractor):
    """Sees frames less the game's background, so that a ball of two pixels stands out from the first update."""

    def __init__(self, observation_space: gym.spaces.Box, background: np.ndarray) -> None:
        super().__init__(observation_space, features_dim=32 * 5 * 5)
        self.register_buffer("background", th.tensor(background, dtype=th.float32))
        first = th.nn.Conv2d(observation_space.shape[0], 16, 5, stride=5)
        second = th.nn.Conv2d(16, 32, 4, stride=3)
        self.layers = th.nn.Sequential(first, th.nn.ReLU(), second, th.nn.ReLU(), th.nn.Flatten())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        foreground = (observations - self.background).mul_(1 / 32)
        if th.is_grad_enabled():  # the layout in which the backward pass is fastest
            foreground = foreground.contiguous(memory_format=th.channels_last)
        return self.layers(foreground)


def find_background(game: str, seed: int) -> np.ndarray:
    """Each pixel's median over 1,000 steps of random play."""
    env = make_env(game, seed=seed)
    env.reset()
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=(1_000, 1))
    return np.median([env.step(action)[0][0, -1] for action in actions], axis=0)


def make_env(game: str, n_envs: int = 1, seed: int | None = None) -> VecEnv:
    """A lost life ends the episode and rewards are clipped, but `info["episode"]` has each whole game's true score.

    Evaluations use the same env: it presses FIRE after a lost life, so the agent never learns to serve.
    """
    gym.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    try:
        env_id = gym.spec(f"{game}NoFrameskip-v4").id
    except gym.error.Error as error:
        sys.exit(f"There is no Atari game {game!r}. {error}")
    return VecTransposeImage(VecFrameStack(make_atari_env(env_id, n_envs, seed), 4))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--game", default="Pong", help="such as Pong (the default), Breakout or MsPacman")
    add("--directory", type=Path, help="for checkpoints, logs and the model (default: runs/GAME)")
    add("--resume", action="store_true", help="go on from the newest checkpoint, with its settings, if there is one")
    add("--minutes", type=float, help="stop after this long")
    add("--stop-at-score", type=float, help="stop once the mean of the last ten games is above this")
    add("--data-efficient", action="store_true", help="settings and a small network for few steps on a CPU")
    add("--stock", action="store_true", help="SB3's own DQN, which has neither Double Q-learning nor dueling heads")
    for name, value in PUBLISHED.items():
        other = "" if DATA_EFFICIENT[name] == value else f"; data-efficient {DATA_EFFICIENT[name]:,}"
        add(
            f"--{name.replace('_', '-')}",
            type=type(value),
            metavar="X",
            help=f"{MEANINGS[name]} (default: {value:,}{other})",
        )
    add(
        "--prioritization",
        choices=("proportional", "rank", "lap", "uniform"),
        default="proportional",
        help="how transitions are drawn (default: %(default)s)",
    )
    add("--dueling", action=argparse.BooleanOptionalAction, help="on by default, except with --stock")
    add(
        "--compress",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compress the stored frames; on by default",
    )
    add("--buffer-directory", help="keep frames on disk there")
    add("--n-envs", type=int, default=1, help="games to play side by side (default: %(default)s)")
    add(
        "--checkpoint-every",
        type=int,
        default=250_000,
        metavar="STEPS",
        help="how often to save (default: %(default)s)",
    )
    add(
        "--evaluate-every",
        type=int,
        default=250_000,
        metavar="STEPS",
        help="how often to evaluate (default: %(default)s)",
    )
    add("--evaluation-games", type=int, default=5, help="games in each evaluation (default: %(default)s)")
    add("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    add("--device", default="auto", help="cpu, cuda or auto (default: %(default)s)")
    args = parser.parse_args()
    if args.stock and args.dueling:
        parser.error("SB3's own DQN has no dueling heads: leave out --dueling or --stock")
    for name, value in (DATA_EFFICIENT if args.data_efficient else PUBLISHED).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    args.directory = (args.directory or Path("runs", args.game)).expanduser()
    return args


def new_model(args: argparse.Namespace, env: VecEnv) -> DQN:
    replay = {"prioritization": args.prioritization, "alpha": args.alpha, "beta": (args.beta, 1.0)}
    if args.prioritization == "lap":
        replay |= {"beta": 0, "epsilon": 0.01}
    network: dict[str, Any] = {} if args.stock else {"dueling": args.dueling is not False}
    if args.data_efficient:
        network |= {"features_extractor_class": SmallCNN, "net_arch": [256], "normalize_images": False}
        network["features_extractor_kwargs"] = {"background": find_background(args.game, args.seed)}
    names = ("buffer_size", "learning_starts", "learning_rate", "batch_size", "train_freq", "target_update_interval")
    algorithm = DQN if args.stock else PrioritizedDQN
    return algorithm(
        "CnnPolicy",
        env,
        replay_buffer_class=PrioritizedReplayBuffer,
        **{name: getattr(args, name) for name in (*names, "n_steps", "exploration_final_eps", "seed", "device")},
        exploration_fraction=max(args.exploration_steps, 1) / args.steps,
        replay_buffer_kwargs={**replay, "compress": args.compress, "directory": args.buffer_directory},
        policy_kwargs=network,
    )


class Progress(BaseCallback):
    """Shows and logs the score, and stops at the time or score that was asked for."""

    def __init__(self, bar: tqdm, minutes: float | None, goal: float | None) -> None:
        super().__init__()
        self.bar, self.goal = bar, goal
        self.deadline = None if minutes is None else time.monotonic() + 60 * minutes

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.logger.record("rollout/game_score", info["episode"]["r"])
        scores = [game["r"] for game in self.model.ep_info_buffer or ()][-10:]
        if scores:
            self.bar.set_postfix_str(f"score {sum(scores) / len(scores):.1f}", refresh=False)
        self.bar.update(self.num_timesteps - self.bar.n)
        has_won = self.goal is not None and len(scores) == 10 and sum(scores) / 10 > self.goal
        return not has_won and (self.deadline is None or time.monotonic() < self.deadline)


def describe_memory(model: DQN) -> str:
    buffer = model.replay_buffer
    count = max(buffer.n_transitions, 1)
    stock = 2 * model.observation_space.sample().nbytes  # SB3 keeps obs and next_obs whole
    return (
        f"Replay memory for {buffer.n_transitions:,} transitions: {buffer.nbytes / 1e6:,.1f} MB "
        f"({buffer.nbytes / count:,.0f} B each). SB3's buffer would have used {count * stock / 1e6:,.1f} MB "
        f"({stock:,} B each)."
    )


def main() -> None:
    args = parse_arguments()
    checkpoints = args.directory / "checkpoints"
    has_checkpoint = any(checkpoints.glob("checkpoint-*"))
    if has_checkpoint and not args.resume:
        sys.exit(f"{args.directory} already holds a run: pass --resume to go on with it, or another --directory.")
    env = make_env(args.game, args.n_envs, args.seed)
    try:
        model = load_checkpoint(checkpoints, env, args.device) if has_checkpoint else new_model(args, env)
    except (ValueError, TypeError) as error:
        sys.exit(f"error: {error}")
    model.set_logger(configure(str(args.directory / f"log-from-step-{model.num_timesteps}"), ["csv"]))

    evaluation = EvalCallback(
        make_env(args.game, seed=args.seed + 1_000),
        n_eval_episodes=args.evaluation_games,
        eval_freq=max(args.evaluate_every // args.n_envs, 1),
        best_model_save_path=str(args.directory),
        deterministic=False,  # a greedy agent can get stuck until the game's time limit
    )
    saving = AtomicCheckpointCallback(max(args.checkpoint_every // args.n_envs, 1), checkpoints)
    saving.n_calls = evaluation.n_calls = model.num_timesteps // args.n_envs  # a resumed run keeps to their steps
    interval = 0.2 if sys.stderr.isatty() else 30
    try:
        with tqdm(
            desc=args.game,
            total=args.steps,
            initial=model.num_timesteps,
            unit=" steps",
            mininterval=interval,
            maxinterval=interval,
        ) as bar:
            callbacks = [saving, evaluation, Progress(bar, args.minutes, args.stop_at_score)]
            model.learn(args.steps - model.num_timesteps, callbacks, log_interval=1, reset_num_timesteps=False)
    except KeyboardInterrupt:
        print(f"Interrupted. Checkpoints are in {checkpoints}: pass --resume to go on.")
        sys.exit(130)
    model.save(args.directory / "model.zip")
    print(f"Watch it play: python examples/play_atari.py {args.directory / 'model.zip'} --game {args.game}")
    print(describe_memory(model))


if __name__ == "__main__":
    main()
