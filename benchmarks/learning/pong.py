"""Pong through examples/train_atari.py, which stops every ten minutes and resumes from its checkpoint."""

import csv
import subprocess
import sys

from benchmarks.learning.runs import RESULTS, ROOT

DIRECTORY = ROOT / "runs" / "pong-study"
COMMAND = [sys.executable, ROOT / "examples" / "train_atari.py", "--directory", DIRECTORY, "--resume"]
COMMAND += ["--data-efficient", "--stop-at-score", "0", "--minutes", "10", "--device", "cpu"]
LAST_STEP = 500_000

Game = tuple[int, int]  # the step at which it ended, and its score


def recorded_games() -> list[Game]:
    path = RESULTS / "pong.csv"
    if not path.exists():
        return []
    with open(path, newline="") as file:
        return [(int(row["step"]), int(row["score"])) for row in csv.DictReader(file)]


def record(games: list[Game]) -> None:
    with open(RESULTS / "pong.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("step", "score"), *games])


def logged_games() -> list[Game]:
    games: list[Game] = []
    first_steps = sorted(int(path.name.rpartition("-")[2]) for path in DIRECTORY.glob("log-from-step-*"))
    for first_step in first_steps:
        games = [(step, score) for step, score in games if step <= first_step]  # a killed run loses its last games
        with open(DIRECTORY / f"log-from-step-{first_step}" / "progress.csv", newline="") as file:
            for row in csv.DictReader(file):
                if row.get("rollout/game_score"):
                    games.append((int(row["time/total_timesteps"]), round(float(row["rollout/game_score"]))))
    return games


def is_over(games: list[Game]) -> bool:
    if len(games) < 10:
        return False
    last_step, _ = games[-1]
    return last_step >= LAST_STEP or sum(score for _, score in games[-10:]) > 0


def main() -> None:
    while not is_over(recorded_games()):
        subprocess.run(COMMAND, check=True)
        record(logged_games())


if __name__ == "__main__":
    main()
