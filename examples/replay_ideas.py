"""Four published replay ideas, each a short subclass. This trains CartPole with each, or plots runs of the command."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_per import PrioritizedDQN, PrioritizedReplayBuffer, ReplaySamples, SumTreeReplayBuffer


class CombinedReplay(SumTreeReplayBuffer):
    """Zhang and Sutton (2017): every batch holds the newest transition."""

    def sample(self, batch_size: int, env: Any = None, **choice: Any) -> ReplaySamples:
        indices = super().sample(batch_size, **choice).indices
        indices[0] = self.stored_indices(newest=1)[0]
        return self.get(indices, env)


class RecentExperience(SumTreeReplayBuffer):
    """Wang and Ross (2019): the later an update comes in its phase, the newer the transitions that it draws from."""

    updates_per_phase, update = 128, 0

    def sample(self, batch_size: int, env: Any = None, **choice: Any) -> ReplaySamples:
        self.update = self.update % self.updates_per_phase + 1
        newest = self.n_transitions * 0.996 ** (1000 * self.update / self.updates_per_phase)
        return super().sample(batch_size, env, newest=max(int(newest), 5000), **choice)


class SequencePriorities(PrioritizedReplayBuffer):
    """After Brittain et al. (2019): the i-th step before an updated one gets at least 0.4 ** i of its priority."""

    decays = 0.4 ** np.arange(1, 6)[:, None]

    def update_priorities(self, indices: Any, errors: Any) -> None:
        super().update_priorities(indices, errors)
        earlier = np.concatenate([self.neighbours(indices, -i) for i in range(1, len(self.decays) + 1)])
        floors = (self.decays * self.get_priorities(indices)).ravel()
        (rows,) = (earlier >= 0).nonzero()
        rows = rows[floors[rows] > self.get_priorities(earlier[rows])]
        rows = rows[floors[rows].argsort()]  # among duplicates the last wins, which is then the largest
        super().update_priorities(earlier[rows], floors[rows])


class LaBER(SumTreeReplayBuffer):
    """Lahire et al. (2022): draw four batches uniformly, and then one from those by the size of their gradients."""

    errors_of: Callable[[ReplaySamples], th.Tensor]

    def sample(self, batch_size: int, env: Any = None, **choice: Any) -> ReplaySamples:
        large = super().sample(4 * batch_size, env, **choice)
        errors = self.errors_of(large).numpy(force=True).ravel()
        slopes = np.minimum(np.abs(errors), 1) + 1e-6  # of Huber's loss: an error beyond 1 has no larger gradient
        totals = slopes.cumsum()
        rows = totals.searchsorted(np.random.random(batch_size) * totals[-1])
        weights = th.from_numpy(totals[-1] / len(slopes) / slopes[rows, None]).to(self.device)
        return self.get(large.indices[rows], env)._replace(weights=weights)


@th.no_grad()
def td_errors(model: PrioritizedDQN, batch: ReplaySamples) -> th.Tensor:
    return model.compute_target(batch) - model.q_net(batch.observations).gather(1, batch.actions)


def train(steps: int) -> None:
    for idea in (SumTreeReplayBuffer, CombinedReplay, RecentExperience, SequencePriorities, LaBER):
        model = PrioritizedDQN("MlpPolicy", "CartPole-v1", replay_buffer_class=idea, n_steps=3, seed=0)
        if idea is LaBER:
            model.replay_buffer.errors_of = functools.partial(td_errors, model)
        score, _ = evaluate_policy(model.learn(steps), make_vec_env("CartPole-v1", 10, seed=1))
        print(f"{idea.__name__}: {score:.0f} after {steps:,} steps")


def plot(logs: Path) -> None:
    """Each folder in `logs` is one idea, with a run's folder for each seed."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    ax = figure.subplots()
    names = []
    for idea in sorted(filter(Path.is_dir, logs.iterdir())):
        name = idea.name if idea.name.isprintable() else repr(idea.name)
        runs = [dict(np.load(path)) for path in sorted(idea.rglob("evaluations.npz"))]
        if not runs:
            print(f"{name}: no evaluations yet")
            continue
        steps = functools.reduce(np.intersect1d, [run["timesteps"] for run in runs])  # a seed may be unfinished
        if not len(steps):
            raise SystemExit(f"The runs in {idea} have no evaluation at the same step: give them one --eval-freq.")
        scores = np.array([run["results"][run["timesteps"].searchsorted(steps)].mean(axis=1) for run in runs])
        ax.plot(steps, scores.mean(axis=0))
        names.append(name)
        ax.fill_between(steps, scores.min(axis=0), scores.max(axis=0), alpha=0.15)
        print(f"{name}: {scores[:, -1].mean():.4g} at step {steps[-1]:,}, over {len(runs)} seeds")
    ax.set(xlabel="env steps", ylabel="return: mean and range of the seeds")
    legend = ax.legend(ax.lines, ["name"] * len(names))
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # as a label, "_a" would be hidden, and "$a$" read as a formula
    figure.savefig(logs / "comparison.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="env steps for each idea (default: %(default)s)")
    parser.add_argument("--plot", type=Path, metavar="LOGS", help="compare the runs in LOGS/IDEA/SEED")
    args = parser.parse_args()
    if args.plot:
        plot(args.plot)
    else:
        train(args.steps)
