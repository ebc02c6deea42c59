"""Ten-bit flipping with stock DQN: SB3's hindsight buffer beside ours."""

import itertools

import numpy as np
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks.report import hardware, publish, table
from sb3_per import HindsightReplayBuffer

N_BITS, STEPS, SEEDS, TRIALS = 10, (5_000, 15_000), range(8), 200
SETTINGS = {
    "learning_rate": 1e-3,
    "batch_size": 128,
    "gamma": 0.95,
    "target_update_interval": 500,
    "exploration_final_eps": 0.1,
    "device": "cpu",
}
ARMS = {
    "SB3's `HerReplayBuffer`": (HerReplayBuffer, {}),
    "ours": (HindsightReplayBuffer, {}),
    'ours, `compute_terminated="success"`': (HindsightReplayBuffer, {"compute_terminated": "success"}),
}


def success_rate(cls: type, keywords: dict[str, str], steps: int, seed: int) -> float:
    replay = {"replay_buffer_class": cls, "replay_buffer_kwargs": keywords, "buffer_size": steps}
    model = DQN("MultiInputPolicy", BitFlippingEnv(N_BITS), seed=seed, **replay, **SETTINGS).learn(steps)
    env = Monitor(BitFlippingEnv(N_BITS))
    env.reset(seed=1_000 + seed)
    returns, lengths = evaluate_policy(model, env, TRIALS, return_episode_rewards=True)
    return float(np.mean(np.add(returns, lengths)))  # every step but a successful one costs 1


def main() -> None:
    th.set_num_threads(1)
    rows = []
    for steps, (name, arm) in itertools.product(STEPS, ARMS.items()):
        rates = [success_rate(*arm, steps, seed) for seed in SEEDS]
        rows.append((f"{steps:,}", name, f"{np.mean(rates):.2f}", " ".join(f"{rate:.2f}" for rate in rates)))
    publish("hindsight.md", "bits", f"{table(('steps', 'buffer', 'mean success', 'by seed'), rows)}\n\n{hardware()}.")


if __name__ == "__main__":
    main()
