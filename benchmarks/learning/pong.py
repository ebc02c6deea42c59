"""Pong through examples/train_atari.py, which stops every few minutes and resumes from its checkpoint. Linux only."""

import csv
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.learning.runs import RESULTS, run_measured
from benchmarks.learning.summary import style_steps
from benchmarks.report import DOCS, publish, table

ROOT = Path(__file__).parents[2]
DIRECTORY = ROOT / "runs" / "pong-study"
COMMAND = [sys.executable, ROOT / "examples" / "train_atari.py", "--directory", DIRECTORY, "--resume"]
COMMAND += ["--data-efficient", "--stop-at-score", "0", "--minutes", "10", "--device", "cpu"]
LAST_STEP = 500_000

Rows = list[dict[str, float]]


def read_rows(name: str) -> Rows:
    if not (path := RESULTS / f"{name}.csv").exists():
        return []
    with open(path, newline="") as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def write_rows(name: str, rows: Rows) -> None:
    with open(RESULTS / f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{value:.0f}" for key, value in row.items()} for row in rows)


def train() -> dict[str, float]:
    """Run the script once, and return how far it got and the memory it took."""
    output, _, peak_bytes = run_measured(COMMAND)
    found = re.search(r"for ([\d.]+) transitions: ([\d.]+) MB", output.replace(",", ""))
    steps = max(int(path.name.split("-")[2]) for path in DIRECTORY.glob("checkpoints/checkpoint-*"))
    return {"step": steps, "buffer_bytes": float(found[2]) * 1e6, "peak_resident_bytes": peak_bytes}


def logged_games() -> Rows:
    games: Rows = []
    for first_step in sorted(int(path.name.rpartition("-")[2]) for path in DIRECTORY.glob("log-from-step-*")):
        games = [game for game in games if game["step"] <= first_step]  # a killed run loses its last games
        with open(DIRECTORY / f"log-from-step-{first_step}" / "progress.csv", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.get("rollout/game_score")]
        games += [{"step": int(row["time/total_timesteps"]), "score": float(row["rollout/game_score"])} for row in rows]
    return games


def has_won(games: Rows) -> bool:
    return len(games) >= 10 and sum(game["score"] for game in games[-10:]) > 0


def report(games: Rows, stops: Rows) -> None:
    steps, scores = np.array([(game["step"], game["score"]) for game in games]).T
    means = np.convolve(scores, np.full(10, 0.1), "valid")
    figure, ax = plt.subplots(figsize=(6, 4), layout="tight")
    ax.plot(steps, scores, ".", alpha=0.4, color="C0", label="a game")
    ax.plot(steps[9:], means, color="C0", label="mean of ten")
    ax.vlines([stop["step"] for stop in stops[:-1]], -21, 21, "grey", "dotted", label="stopped and resumed")
    ax.set(title="Pong", xlabel="env steps", ylabel="score in training")
    style_steps(ax)
    ax.legend(fontsize=9, loc="upper left")
    figure.savefig(DOCS / "images" / "pong.png", dpi=100)
    rows = [
        (
            f"{stop['step']:,.0f}",
            f"{means[steps[9:] <= stop['step']][-1]:.1f}",
            f"{stop['buffer_bytes'] / 1e6:,.1f} MB",
            f"{stop['peak_resident_bytes'] / 1e6:,.0f} MB",
        )
        for stop in stops
    ]
    header = ("stopped at step", "mean of the last ten games", "buffer", "peak resident memory of the process")
    publish("results.md", "pong", f"![Scores against steps](images/pong.png)\n\n{table(header, rows)}")


def main() -> None:
    games, stops = read_rows("pong"), read_rows("pong-stops")
    while not has_won(games) and not (stops and stops[-1]["step"] >= LAST_STEP):
        stop = train()
        games, stops = logged_games(), [*(earlier for earlier in stops if earlier["step"] < stop["step"]), stop]
        write_rows("pong", games)
        write_rows("pong-stops", stops)
    report(games, stops)


if __name__ == "__main__":
    main()
