"""Keeping streams and assigned shares, in training: checkpoints, DQfD and actors."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import Every, assert_same, everything
from models import build, taught
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Resumable,
    learn_with_actors,
    load_checkpoint,
)

STREAMS = {
    "recent": {},
    "sample": {"size": 50, "keep": "reservoir"},
    "tilted": {"size": 50, "keep": lambda episode: episode.observations[-1, 2]},
}


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def envs():
    return make_vec_env(cart_pole, 2, seed=0, wrapper_class=Resumable)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_a_resumed_run_keeps_the_same_episodes_without_a_warning(cls, tmp_path):
    def learn(model, folder, stop=None):
        def each_step(step):
            model.replay_buffer.shares = {"recent": 1 - step / 400}
            if step == stop:
                raise KeyboardInterrupt

        callbacks = [Every(each_step), AtomicCheckpointCallback(20, tmp_path / folder)]
        return model.learn(300 - model.num_timesteps, callbacks, reset_num_timesteps=not model.num_timesteps)

    def start():
        return build(
            envs(), cls, buffer_size=40, replay_buffer_class=PrioritizedReplayBuffer, replay={"streams": STREAMS}
        )

    whole = learn(start(), "whole")
    with pytest.raises(KeyboardInterrupt):
        learn(start(), "stopped", 150)
    resumed = learn(load_checkpoint(tmp_path / "stopped", envs(), "cpu"), "stopped")
    assert_same(everything(resumed.replay_buffer), everything(whole.replay_buffer))
    assert_same(resumed.policy.parameters_to_vector(), whole.policy.parameters_to_vector())


def test_a_pickled_buffer_gets_its_function_from_the_model(tmp_path):
    build(envs(), replay={"streams": STREAMS}).save_replay_buffer(tmp_path / "buffer")
    model = build(cart_pole(), replay={"streams": STREAMS})
    model.load_replay_buffer(tmp_path / "buffer")
    assert len(model.learn(20).replay_buffer.stored_indices("tilted"))


def test_demo_share_follows_shares_both_ways(tmp_path):
    model = taught()
    model.replay_buffer.shares = {"agent": 0.5, "demonstrations": 0.5}
    model.save(tmp_path / "model")
    assert model.demo_share == DQfD.load(tmp_path / "model", gym.make("MountainCar-v0")).demo_share == 0.5
    model.demo_share = 0.125
    assert model.replay_buffer.shares == {"agent": 0.875, "demonstrations": 0.125}


def test_a_model_whose_declared_shares_were_replaced_still_resumes(tmp_path):
    model = taught(replay={"streams": {"agent": {"share": 0.75}}})
    model.replay_buffer.shares = {"agent": 0.5}
    model.learn(8, AtomicCheckpointCallback(99, tmp_path))
    assert load_checkpoint(tmp_path, gym.make("MountainCar-v0")).learn(4, reset_num_timesteps=False).demo_share == 0.5


@pytest.mark.usefixtures("quick_actors")
def test_the_episodes_of_actors_are_offered():
    model = build(cart_pole(), buffer_size=1_000, replay={"streams": {"all": {}, "tilted": STREAMS["tilted"]}})
    learn_with_actors(model, lambda _: gym.make("CartPole-v1", max_episode_steps=12), 300, n_actors=2, chunk_steps=5)
    ended = [one for one in model.replay_buffer.episodes("all") if one.terminations[-1] or one.truncations[-1]]
    kept = list(model.replay_buffer.episodes("tilted"))
    ended, kept = (sorted(episodes, key=STREAMS["tilted"]["keep"]) for episodes in (ended, kept))
    assert len(ended) > len(kept) > 2
    assert_same(*(np.concatenate([one.observations for one in episodes]) for episodes in (ended[-len(kept) :], kept)))
