import copy
import inspect
import os
import sys
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Noise, assert_same, everything, flat, make
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_per import PrioritizedReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::UserWarning:gymnasium")
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
ACTIONS = spaces.Box(np.float32([0, -3]), np.float32([10, 1]))
ONLY_JPEG = "jpeg_encoding" not in inspect.signature(minari.DataCollector).parameters  # before Minari 0.5.4


def shows_pictures(space):
    return space is PICTURE or isinstance(space, spaces.Dict)


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(space, wrapper=lambda env: env, jpeg=False):
        if ONLY_JPEG and not jpeg and shows_pictures(space):
            pytest.skip("this Minari records images only as JPEG")
        encoding = {} if ONLY_JPEG else {"jpeg_encoding": jpeg}
        collector = minari.DataCollector(wrapper(Noise(space, ACTIONS)), record_infos=True, **encoding)
        collector.action_space.seed(0)
        for seed in range(4):
            collector.reset(seed=seed)
            while not any(collector.step(collector.action_space.sample())[2:4]):
                pass
        return collector.create_dataset("noise-v0")

    return record


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-1, 1, (3,)), PICTURE, spaces.Dict(a=PICTURE, b=spaces.Discrete(3))],
    ids=["vector", "image", "dict"],
)
def test_datasets_arrive_as_sb3_would_store_them(record, space):
    dataset, is_dict = record(space), isinstance(space, spaces.Dict)
    replay = {"n_steps": 99, "gamma": 1, "one_step": True, "extras": {"next_mask": spaces.MultiBinary(3)}}
    policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    buffer = SAC(
        policy,
        Noise(space, ACTIONS),
        buffer_size=999,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs=replay,
        device="cpu",
    ).replay_buffer
    buffer.add_from(dataset)
    batch, episodes = everything(buffer), list(dataset)

    def joined(get):
        return np.concatenate([get(episode) for episode in episodes])

    for ours, part in ((batch.observations, slice(-1)), (batch.one_step.next_observations, slice(1, None))):
        expected = joined(
            lambda episode, part=part: (episode.observations["a"] if is_dict else episode.observations)[part]
        )
        assert_same(ours["a"] if is_dict else ours, expected.transpose(0, 3, 1, 2) if expected.ndim == 4 else expected)
    np.testing.assert_allclose(batch.actions, (joined(lambda episode: episode.actions) - [5, -1]) / [5, 2], atol=1e-6)
    np.testing.assert_allclose(flat(batch.rewards), joined(lambda e: e.rewards[::-1].cumsum()[::-1]), atol=1e-5)
    assert flat(batch.one_step.dones) == joined(lambda episode: episode.terminations).tolist()
    assert_same(batch.one_step.extras["next_mask"], joined(lambda episode: episode.infos["mask"][1:]))


def test_a_bad_last_episode_or_wrong_space_changes_nothing(record):
    def spoil(env):
        return gym.wrappers.TransformReward(env, lambda reward: np.nan if env.np_random_seed == 3 else reward)

    space = spaces.Box(-1, 1, (3,))
    dataset, buffer = record(space, spoil), make(space=space, actions=ACTIONS)
    with pytest.raises(ValueError, match="episode 3"):
        buffer.add_from(dataset)
    assert buffer.n_transitions == 0
    with pytest.raises(ValueError, match="observation_space"):
        make(actions=ACTIONS).add_from(dataset)


def test_jpeg_images_get_a_warning(record):
    dataset = record(PICTURE, jpeg=True)
    with pytest.warns(UserWarning, match="jpeg_encoding=False"):
        make(space=PICTURE, actions=ACTIONS).add_from(dataset)


def played(space, actions=ACTIONS):
    env = make_vec_env(lambda: Noise(space, actions), 2, seed=0)
    policy, cls = (
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy",
        SAC if actions is ACTIONS else DQN,
    )
    replay = {"compress": True, "extras": {"next_mask": spaces.MultiBinary(3)}}
    settings = {"buffer_size": 40, "replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": replay}
    return env, cls(policy, env, device="cpu", seed=0, **settings).learn(56).replay_buffer


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Discrete(5), spaces.Discrete(2)),
        (PICTURE, ACTIONS),
        (spaces.Dict(a=PICTURE, b=spaces.MultiBinary(3)), ACTIONS),
    ],
    ids=["discrete", "image", "dict"],
)
@pytest.mark.parametrize("given", ["nothing", "env", "VecEnv"])
def test_loading_an_export_gives_the_same_episodes(space, actions, given):
    env, buffer = played(space, actions)
    if ONLY_JPEG and shows_pictures(space):
        with pytest.raises(ValueError, match=r"minari>=0\.5\.4"):
            buffer.to_minari("noise/mine-v0", env=env)
        return
    dataset = buffer.to_minari("noise/mine-v0", env={"env": env.envs[0], "VecEnv": env}.get(given), description="mine")
    assert (dataset.total_steps, dataset.storage.metadata["description"]) == (40, "mine")
    assert dataset.observation_space == (buffer.observation_space if given == "nothing" else space)
    assert all(action in actions for episode in dataset for action in episode.actions)
    loaded = copy.deepcopy(buffer)
    loaded.reset()
    loaded.add_from(dataset)
    buffer.end_episodes()
    for ours, theirs in zip(buffer.episodes(), loaded.episodes(), strict=True):
        names = ("observations", "rewards", "terminations", "truncations", "extras")
        assert_same(*(tuple(getattr(one, name) for name in names) for one in (ours, theirs)))
        np.testing.assert_allclose(ours.actions, theirs.actions, atol=1e-6)
    assert not dataset[0].infos["next_mask"][0].any()


@pytest.mark.usefixtures("record")
def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    buffer = played(PICTURE)[1]
    buffer.to_minari("taken-v0")
    for arguments, message in (
        ({"dataset_id": "taken-v0"}, "exists"),
        ({"dataset_id": "../outside-v0"}, "Malformed"),
        ({"env": "CartPole-v1"}, "do not match"),
        ({"colour": "red"}, "colour"),
        ({"data_format": "none"}, "No storage"),
        ({"stream": "other"}, "no stream"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.to_minari(**{"dataset_id": "new-v0"} | arguments)
    with pytest.raises(ValueError, match="no transitions"):
        make().to_minari("new-v0")
    rooms = iter([10**9, 10**9, 10**9, 0])
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=next(rooms)))
    with pytest.raises(OSError, match="free some space"):
        buffer.to_minari("new-v0")
    assert (os.listdir(tmp_path), minari.load_dataset("taken-v0").total_steps) == (["taken-v0"], 40)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r'pip install ".\[minari\]"'):
        buffer.to_minari("new-v0")
