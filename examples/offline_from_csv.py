"""From a CSV file to an agent that is trained, judged and exported, without a simulator. Needs the extra "onnx".

battery.csv is made up: each hour of 150 days, an operator sold, waited or bought at random. The reward is the change in
money and in stored energy, which is valued at the mean price of 1,000.
"""

import argparse
from pathlib import Path

import pandas as pd

from sb3_per import PlaceholderEnv, PrioritizedDQN, estimate_return, export_onnx, learn_offline, read_log

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log", nargs="?", default=Path(__file__).with_name("battery.csv"), help="with the same columns")
parser.add_argument("--steps", type=int, default=10_000, help="gradient steps")
parser.add_argument("--output", default="agent.onnx", help="the ONNX file to write")
arguments = parser.parse_args()

columns = {"observations": ["hour", "price", "charge"], "actions": "action", "rewards": "reward"}
log = read_log(pd.read_csv(arguments.log), **columns, episode="day", time="hour", terminated="is_last")
training, held_out = log.split(0.2, seed=0)

env = PlaceholderEnv(log.observation_space, log.action_space)
model = PrioritizedDQN("MlpPolicy", env, conservative_weight=0.1, seed=0)
model.replay_buffer.add_from(training)
learn_offline(model, arguments.steps)

print(estimate_return(model, held_out, seed=0))
export_onnx(model, arguments.output)
print(f"{arguments.output} takes rows of {columns['observations']}, and gives a position in {log.action_labels}.")
