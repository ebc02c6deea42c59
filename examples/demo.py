"""Learn Kung-Fu Master from pixels in a few minutes on one core, then compare the agent with players that cannot see.

The game and the settings were chosen to be quick. For published ones, see train_atari.py.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import ale_py
import numpy as np
import torch as th
from play_atari import play, write_gif
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from tqdm import tqdm
from train_atari import Progress, describe_memory

from sb3_per import DataEfficientCNN, PrioritizedDQN

GAME = "ALE/KungFuMaster-v5"  # Its actions stick at random, so the games that an agent plays differ.
FRAME_SKIP = 8  # This is twice the usual, which halves the steps between a choice and its reward.

Player = Callable[[np.ndarray], np.ndarray]


def make_env(n_envs: int, seed: int) -> VecEnv:
    """Make envs that show the last two frames, whole but small and grey."""
    wrapping = {"frame_skip": 1, "noop_max": 0, "screen_size": 75}  # The emulator skips frames faster than a wrapper.
    env = make_atari_env(GAME, n_envs, seed, env_kwargs={"frameskip": FRAME_SKIP}, wrapper_kwargs=wrapping)
    return VecFrameStack(env, 2)


def train(steps: int, seed: int) -> PrioritizedDQN:
    """Train a new agent, with a progress bar that shows its score."""
    model = PrioritizedDQN(
        "CnnPolicy",
        make_env(n_envs=4, seed=seed),
        buffer_size=100_000,
        learning_starts=1_000,
        learning_rate=LinearSchedule(1e-3, 1e-4, end_fraction=1),
        train_freq=1,
        n_steps=5,
        gamma=0.95,
        target_update_interval=400,
        exploration_fraction=0.2,
        exploration_final_eps=0.02,
        replay_buffer_kwargs={"compress": True},
        policy_kwargs={"features_extractor_class": DataEfficientCNN, "net_arch": [128], "dueling": True},
        seed=seed,
        device="cpu",
    )
    interval = 0.2 if sys.stderr.isatty() else 30
    with tqdm(desc="Learning", total=steps, unit=" steps", mininterval=interval, maxinterval=interval) as bar:
        return model.learn(steps, Progress(bar, minutes=None, goal=None))


def drawing_from(actions: list[int], seed: int) -> Player:
    """Make a player that ignores the screen, and draws each action from the list."""
    generator = np.random.default_rng(seed)
    choices = np.array(actions)
    return lambda _: generator.choice(choices, size=1)


def scores_of(player: Player, games: int, seed: int) -> list[float]:
    """Play whole games, with all their lives, and return the scores that the game itself shows."""
    return [score for score, _ in play(make_env(n_envs=1, seed=seed), player, games)]


def report(name: str, scores: list[float]) -> None:
    print(f"  {name:<32}{np.mean(scores):8,.0f}{min(scores):8,.0f}{max(scores):8,.0f}", flush=True)


def compare(model: PrioritizedDQN, games: int, seed: int, gif: Path) -> None:
    """Print the scores of the agent and of three blind players, and record the start of the agent's first game."""
    agents_actions = []

    def agent(obs: np.ndarray) -> np.ndarray:
        actions, _ = model.predict(obs, deterministic=True)
        agents_actions.append(actions[0])
        return actions

    print(f"{f'Score in {games} whole games':<34}{'mean':>8}{'worst':>8}{'best':>8}")
    report("the agent", scores_of(agent, games, seed))
    # If the agent had only found good keys to hammer, this player would do as well.
    report("its actions in random order", scores_of(drawing_from(agents_actions, seed), games, seed))
    all_actions = list(range(model.action_space.n))
    report("random play", scores_of(drawing_from(all_actions, seed), games, seed))
    constant_scores = [scores_of(drawing_from([action], seed), games, seed) for action in all_actions]
    report(f"the best of {len(all_actions)} constant actions", max(constant_scores, key=np.mean))

    _, pictures = next(play(make_env(n_envs=1, seed=seed), agent, games=1))
    write_gif(pictures, gif)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="env steps to train for (default: %(default)s)")
    parser.add_argument("--games", type=int, default=10, help="games for each player at the end (default: %(default)s)")
    parser.add_argument(
        "--gif",
        type=lambda path: Path(path).expanduser(),
        default="runs/demo.gif",
        help="the GIF to write (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.games) < 1 or args.seed < 0:
        parser.error("--steps and --games must be at least 1, and --seed at least 0")

    th.set_num_threads(1)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    print(f"Learning {GAME} from pixels, with settings chosen to take a few minutes on one core.", flush=True)
    model = train(args.steps, args.seed)
    print(describe_memory(model))
    compare(model, games=args.games, seed=args.seed + 1_000, gif=args.gif)


if __name__ == "__main__":
    main()
