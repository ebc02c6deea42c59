"""From a CSV file to a trained agent, and on to an ONNX file that takes raw observations. No simulator is used.

The log is a battery's: each hour it could sell, wait or buy at that hour's price. Without a file, one is made up first.
Needs: pip install ".[onnx]" "torch>=2.7"
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import PlaceholderEnv, PrioritizedDQN, learn_offline

OBSERVED, ACTIONS = ["hour", "price", "charge"], ["sell", "wait", "buy"]


def make_up_a_log(path: Path, days: int = 400) -> None:
    """An operator who trades at random. The reward is the change in money and in stored energy at the mean price."""
    rng, rows = np.random.default_rng(0), []
    for day in range(days):
        charge = 2
        for hour in range(24):
            price, action = round(1_000 + 50 * np.sin(hour * np.pi / 12) + rng.normal(0, 10), 2), rng.integers(3)
            bought = np.clip(charge + action - 1, 0, 4) - charge
            rows.append((day, hour, price, charge, ACTIONS[action], round(bought * (1_000 - price), 2)))
            charge += bought
    pd.DataFrame(rows, columns=["day", *OBSERVED, "action", "reward"]).to_csv(path, index=False)


def read_log(path: Path) -> dict[str, np.ndarray]:
    table = pd.read_csv(path, usecols=["day", *OBSERVED, "action", "reward"]).sort_values(["day", "hour"])
    return {
        "observations": table[OBSERVED].to_numpy(np.float32),
        "actions": table["action"].map({name: number for number, name in enumerate(ACTIONS)}).to_numpy(),
        "rewards": table["reward"].to_numpy(),
        "terminals": (table["day"] != table["day"].shift(-1)).to_numpy(),
    }


class Deployed(th.nn.Module):
    """The normalisation and the greedy choice of one decision. docs/heads.md has the choice of several, with masks."""

    def __init__(self, model: PrioritizedDQN, normalizer: VecNormalize) -> None:
        super().__init__()
        self.q_net, self.limit = model.q_net, normalizer.clip_obs
        self.mean = th.nn.Parameter(th.tensor(normalizer.obs_rms.mean))
        self.std = th.nn.Parameter(th.tensor(normalizer.obs_rms.var + normalizer.epsilon).sqrt())

    def forward(self, obs: th.Tensor) -> th.Tensor:
        return self.q_net(((obs - self.mean) / self.std).float().clamp(-self.limit, self.limit)).argmax(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "log", nargs="?", type=Path, help="with the columns day, hour, price, charge, action and reward"
    )
    parser.add_argument("--steps", type=int, default=10_000, help="gradient steps")
    parser.add_argument("--output", type=Path, default=Path("runs/battery"))
    arguments = parser.parse_args()
    if th.__version__ < "2.7":
        parser.error('the export needs a newer torch: pip install "torch>=2.7"')
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.log is None:
        make_up_a_log(arguments.output / "log.csv")
    log = read_log(arguments.log or arguments.output / "log.csv")

    spaces = gym.spaces.Box(-np.inf, np.inf, (len(OBSERVED),)), gym.spaces.Discrete(len(ACTIONS))
    env = VecNormalize(make_vec_env(lambda: PlaceholderEnv(*spaces)))
    settings = {"learning_rate": 1e-3, "target_update_interval": 200, "buffer_size": len(log["rewards"])}
    model = PrioritizedDQN("MlpPolicy", env, conservative_weight=0.1, seed=0, device="cpu", **settings)
    model.replay_buffer.add_from(log)
    learn_offline(model, arguments.steps)

    obs, path = log["observations"], arguments.output / "agent.onnx"
    options = {"input_names": ["obs"], "dynamic_shapes": [{0: "rows"}], "external_data": False, "verbose": False}
    th.onnx.export(Deployed(model, env).eval(), (th.tensor(obs[:2]),), path, dynamo=True, **options)
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"obs": obs})
    actions, _ = model.predict(env.normalize_obs(obs), deterministic=True)
    agreeing = "all" if (exported == actions).all() else f"only {(exported == actions).sum():,} of"
    print(f"{path} gives the model's action for {agreeing} {len(obs):,} rows of the log.")
    for number in np.unique(actions):
        print(f"It chooses to {ACTIONS[number]} at a mean price of {obs[actions == number, 1].mean():,.0f}.")


if __name__ == "__main__":
    main()
