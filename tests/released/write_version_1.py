"""Wrote tests/data/version-1/ with the code of 55ce51c, on the oldest SB3, Gymnasium and NumPy that it declares.

Those files are never written again. A later format gets a folder of its own: pass it as the argument.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from snapshots import cart_pole, pendulums, snapshot_of_buffer, snapshot_of_model, snapshot_of_policy, stacked_step
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

import sb3_per

SMALL = {"buffer_size": 200, "learning_starts": 20, "batch_size": 8, "seed": 0, "device": "cpu"}


def stacks():
    space = spaces.Box(0, 255, (4, 12, 12), np.uint8)
    options = {"compress": True, "prioritization": "proportional", "n_steps": 3, "gamma": 0.9, "seed": 1}
    buffer = sb3_per.FrameStackReplayBuffer(300, space, spaces.Discrete(3), "cpu", 3, **options)
    for t in range(130):
        buffer.add(*stacked_step(t), errors=[t % 7, 1, t / 9])
    return buffer


def ranks():
    streams = {"agent": {}, "demonstrations": {"size": 50, "share": 0.25}}
    options = {"prioritization": "rank", "streams": streams, "one_step": True, "beta": (0.5, 1, 9), "seed": 2}
    buffer = sb3_per.RewardBalancedReplayBuffer(400, spaces.Box(-9, 9, (2,)), spaces.Discrete(3), "cpu", **options)
    rng = np.random.default_rng(0)
    for stream, count in (("demonstrations", 40), ("agent", 350), ("agent", 200)):
        obs, (terminated, truncated, rewarded) = rng.normal(size=(count + 1, 2)), rng.random((3, count)) < 0.1
        steps = obs[:-1], obs[1:], rng.integers(3, size=count), rewarded * 2.0, terminated, truncated
        buffer.add_rollout(*steps, errors=rng.random(count), stream=stream)
    buffer.update_priorities(buffer.sample(30).indices, rng.random(30))  # the ranks now lag
    return buffer


def extras():
    space = spaces.Dict(position=spaces.Box(-99, 99, (2,), np.float64), phase=spaces.Discrete(5))
    declared = {"cost": spaces.Box(0, 99, ()), "next_mask": spaces.MultiBinary(3)}
    options = {"gamma": 0.5, "prioritization": "lap", "extras": declared, "seed": 3}
    buffer = sb3_per.MultiStepReplayBuffer(40, space, spaces.Box(-1, 1, (2,)), "cpu", 2, **options)
    for t in range(27):
        obs, next_obs = ({"position": [[u, 0], [u, 1]], "phase": [u % 5] * 2} for u in (t, t + 1))
        infos = [{"cost": t + env, "mask": [1, t % 2, env], "TimeLimit.truncated": env == 1} for env in range(2)]
        buffer.add(obs, next_obs, np.full((2, 2), t / 32), [t, -t], [t == 15, t == 19], infos, errors=[t, 3])
    return buffer


def write(folder):
    folder.mkdir()
    expected = {}
    for build in (stacks, ranks, extras):
        buffer, name = build(), build.__name__
        buffer.save(folder / f"{name}.sb3per")
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(buffer))
        expected[name] = snapshot_of_buffer(buffer)
    (folder / "batch.pkl").write_bytes(pickle.dumps(ranks().sample(4)))

    network = {"net_arch": [8], "dueling": True}
    dqn = sb3_per.PrioritizedDQN("MlpPolicy", cart_pole(), n_steps=3, policy_kwargs=network, **SMALL)
    dqn.learn(80, sb3_per.AtomicCheckpointCallback(48, folder / "dqn-checkpoints"))
    dqfd = sb3_per.DQfD(DQNPolicy, cart_pole(), demo_size=100, policy_kwargs={"net_arch": [8]}, **SMALL)
    dqfd.replay_buffer.add_from(dqn.replay_buffer, stream="demonstrations")
    dqfd.pretrain(5).learn(40)
    for name, model in (("dqn", dqn), ("dqfd", dqfd)):
        model.save(folder / name)
        model.save_replay_buffer(folder / f"{name}-buffer")
        expected[name] = snapshot_of_model(model)
    dqn.policy.save(folder / "dueling-by-policy-save.pt")
    th.save(dqn.policy, folder / "dueling-by-torch-save.pt")
    expected["dueling"] = snapshot_of_policy(dqn.policy)

    replay = {"replay_buffer_class": sb3_per.PrioritizedReplayBuffer, "policy_kwargs": {"net_arch": [8]}}
    sac = SAC("MlpPolicy", VecNormalize(pendulums()), **replay, **SMALL)
    saving = sb3_per.AtomicCheckpointCallback(999, folder / "sac-checkpoints")
    expected["sac"] = snapshot_of_model(sac.learn(60, [sb3_per.PrioritizedReplayCallback(), saving]))

    arrays = {f"{name}/{key}": array for name, snapshot in expected.items() for key, array in snapshot.items()}
    np.savez_compressed(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
