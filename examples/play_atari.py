"""Let a model from train_atari.py play whole games: print the scores, and record part of the first as a GIF."""

import argparse
import sys
from pathlib import Path

from PIL import Image
from train_atari import make_env

from sb3_per import PrioritizedDQN

STEPS_PER_SECOND = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).expanduser(), help="a model.zip")
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--games", type=int, default=3)
    parser.add_argument("--gif", type=lambda path: Path(path).expanduser(), help="default: play.gif beside the model")
    parser.add_argument("--gif-seconds", type=float, default=30)
    parser.add_argument("--gif-of", choices=("start", "end"), default="start", help="which part of the game")
    parser.add_argument("--exploration-rate", type=float, default=0.01, help="keeps the agent from getting stuck")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.model.is_file() or args.games < 1:
        parser.error(f"{args.model} must be a saved model, and --games at least 1")

    env = make_env(args.game, seed=args.seed, whole_games=True)
    try:
        model = PrioritizedDQN.load(args.model, env, buffer_size=1, seed=args.seed)
    except ValueError as error:
        sys.exit(f"error: {args.model} cannot play {args.game}: {error}")
    model.exploration_rate = args.exploration_rate
    obs, scores, pictures = env.reset(), [], []
    while len(scores) < args.games:
        if not scores:
            pictures.append(Image.fromarray(env.render("rgb_array")))
            if len(pictures) > max(args.gif_seconds * STEPS_PER_SECOND, 1):
                pictures.pop(0 if args.gif_of == "end" else -1)
        obs, _, _, (info,) = env.step(model.predict(obs)[0])
        if "episode" in info:
            scores.append(info["episode"]["r"])
            print(f"Game {len(scores)}: score {scores[-1]:g}")
    print(f"Mean score: {sum(scores) / len(scores):.1f}")

    path = args.gif or args.model.with_name("play.gif")
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures[0].save(path, "GIF", save_all=True, append_images=pictures[1:], duration=1000 / STEPS_PER_SECOND, loop=0)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
