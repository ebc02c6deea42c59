"""Let a model from train_atari.py play whole games: print the scores, and record part of the first as a GIF."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from stable_baselines3.common.vec_env import VecEnv
from train_atari import make_env

from sb3_per import PrioritizedDQN

STEPS_PER_SECOND = 15


def play(
    env: VecEnv, choose: Callable[[np.ndarray], np.ndarray], games: int, seconds: float = 30, of: str = "start"
) -> Iterator[tuple[float, list[Image.Image]]]:
    """Each game's score, and pictures of the first one's start or end."""
    obs, pictures = env.reset(), []
    for game in range(games):
        info = {}
        while "episode" not in info:
            if game == 0:
                pictures.append(Image.fromarray(env.render("rgb_array")))
                if len(pictures) > max(seconds * STEPS_PER_SECOND, 1):
                    pictures.pop(0 if of == "end" else -1)
            obs, _, _, (info,) = env.step(choose(obs))
        yield info["episode"]["r"], pictures


def write_gif(pictures: list[Image.Image], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures[0].save(path, "GIF", save_all=True, append_images=pictures[1:], duration=1000 / STEPS_PER_SECOND, loop=0)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).expanduser(), help="a model.zip")
    parser.add_argument("--game", default="Pong", help="the game that the model learned (default: %(default)s)")
    parser.add_argument("--games", type=int, default=3, help="how many games to play (default: %(default)s)")
    parser.add_argument("--gif", type=lambda path: Path(path).expanduser(), help="default: play.gif beside the model")
    parser.add_argument("--gif-seconds", type=float, default=30, help="the length of the GIF (default: %(default)s)")
    parser.add_argument(
        "--gif-of",
        choices=("start", "end"),
        default="start",
        help="which part of the game to record (default: %(default)s)",
    )
    parser.add_argument("--exploration-rate", type=float, default=0.01, help="keeps the agent from getting stuck")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()
    if not args.model.is_file() or args.games < 1:
        parser.error(f"{args.model} must be a saved model, and --games at least 1")

    env = make_env(args.game, seed=args.seed)
    try:
        model = PrioritizedDQN.load(args.model, env, buffer_size=1, seed=args.seed)
    except ValueError as error:
        sys.exit(f"error: {args.model} cannot play {args.game}: {error}")
    model.exploration_rate = args.exploration_rate
    played = []
    for game in play(env, lambda obs: model.predict(obs)[0], args.games, args.gif_seconds, args.gif_of):
        played.append(game)
        print(f"Game {len(played)}: score {game[0]:g}")
    scores, pictures = zip(*played, strict=True)
    print(f"Mean score: {np.mean(scores):.1f}")
    write_gif(pictures[0], args.gif or args.model.with_name("play.gif"))


if __name__ == "__main__":
    main()
