import contextlib
import copy
import json
import os
import sys
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec
from helpers import LINE, START_METHOD, Noise, add, assert_same, everything, flat, make, rollout
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_per import FlattenNesting, HindsightReplayBuffer, PrioritizedDQN, PrioritizedReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::UserWarning:gymnasium")
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
ACTIONS = spaces.Box(np.float32([0, -3]), np.float32([10, 1]))
MINARI = tuple(map(int, minari.__version__.split(".")[:3]))
ONLY_JPEG = MINARI == (0, 5, 3)


def shows_pictures(space):
    return space is PICTURE or isinstance(space, spaces.Dict)


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(space, wrapper=lambda env: env, jpeg=False):
        if ONLY_JPEG and not jpeg and shows_pictures(space):
            pytest.skip("this Minari records images only as JPEG")
        encoding = {"jpeg_encoding": jpeg} if MINARI >= (0, 5, 4) else {}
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


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), PICTURE, spaces.Discrete(3)], ids=str)
@pytest.mark.parametrize("stacker", [VecFrameStack, wrappers.FrameStackObservation])
def test_single_frames_are_stacked_as_the_wrapper_would(record, space, stacker):
    if stacker is VecFrameStack:
        if not isinstance(space, spaces.Box):
            pytest.skip("VecFrameStack takes only Boxes")
        env = VecFrameStack(make_vec_env(lambda: Noise(space)), 3)
        env = VecTransposeImage(env) if space is PICTURE else env
    else:
        env = make_vec_env(lambda: stacker(Noise(space), 3))
    buffer = make(999, space=env.observation_space, actions=ACTIONS, frame_stack=3)
    buffer.add_from(dataset := record(space))
    assert buffer.n_transitions == dataset.total_steps
    for seed, episode in enumerate(buffer.episodes()):
        env.seed(seed)
        expected = [env.reset()[0].copy()]
        for _ in episode.rewards:
            obs, _, _, infos = env.step([0])
            expected.append(infos[0].get("terminal_observation", obs[0]).copy())
        assert_same(episode.observations, np.array(expected))


@pytest.mark.filterwarnings("ignore:Observation is not in")
def test_a_nan_gets_one_warning_that_names_its_first_episode(record):
    def spoil(env):
        return wrappers.TransformObservation(env, lambda obs: obs * np.nan if env.np_random_seed > 1 else obs, LINE)

    dataset = record(LINE, spoil)
    with pytest.warns(UserWarning, match="Episode 2: In row 0, obs has a NaN") as caught:
        make(actions=ACTIONS).add_from(dataset)
    assert len(caught) == 1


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


@pytest.mark.parametrize(
    ("space", "key", "path"),
    [
        (spaces.Tuple([spaces.Discrete(9), LINE]), "1", [1]),
        (spaces.Dict(arm=spaces.Dict(joints=spaces.Tuple([LINE])), goal=LINE), "arm__joints__0", ["arm", "joints", 0]),
        (spaces.Dict(position=LINE, mission=spaces.Text(5)), "position", ["position"]),
    ],
    ids=["tuple", "nested", "text"],
)
@pytest.mark.usefixtures("record")
def test_nested_observations_and_text_that_the_model_lacks(space, key, path):
    collector = minari.DataCollector(Noise(space))
    collector.reset(seed=0)
    while not any(collector.step(0)[2:4]):
        pass
    dataset = collector.create_dataset("nested-v0")
    env = wrappers.FilterObservation(Noise(space), [key]) if key == "position" else FlattenNesting(Noise(space))
    buffer = PrioritizedDQN("MultiInputPolicy", env, buffer_size=99, device="cpu").replay_buffer
    buffer.add_from(dataset)
    expected = dataset[0].observations
    for step in path:
        expected = expected[step]
    assert_same(next(buffer.episodes()).observations[key], expected)


def dataset_of(actions, action_space, infos=None, name="theirs-v0"):
    """An episode of one step for each action."""
    step = {"observations": np.zeros((2, 1)), "rewards": [0.0], "terminations": [True], "truncations": [False]}
    episodes = [EpisodeBuffer(actions=np.array([action]), infos=infos or {}, **step) for action in actions]
    return minari.create_dataset_from_buffers(name, episodes, observation_space=LINE, action_space=action_space)


@pytest.mark.usefixtures("record")
def test_actions_keep_their_meaning_within_other_bounds_and_must_fit():
    dataset = dataset_of([[0.5]] * 6, spaces.Box(-1, 1, (1,)))
    buffer = make(11, actions=spaces.Box(0, 10, (1,)))
    buffer.add_from(dataset)
    assert flat(everything(buffer).actions) == pytest.approx([-0.9] * 6)
    with pytest.raises(ValueError, match="at least 12"):
        buffer.add_from(dataset)
    with pytest.raises(ValueError, match=r"Episode 0: .* row 0 is outside .* 6 of 6 rows"):
        make(actions=spaces.Box(0, 0.4, (1,))).add_from(dataset)


@pytest.mark.usefixtures("record")
def test_recorded_masks_must_allow_most_actions():
    space = spaces.MultiDiscrete([2, 2])
    infos = {"action_mask": np.int8([[[1, 0], [1, 0]], [[0, 1], [1, 1]]])}
    buffer = PrioritizedDQN("MlpPolicy", Noise(LINE, space), action_masking=True, conservative_weight=1).replay_buffer
    with pytest.raises(ValueError, match=r"Episode 1: .* row 0 is forbidden .* 2 of 3 rows"):
        buffer.add_from(dataset_of([[0, 0], [0, 1], [1, 0]], space, infos, "wrong-v0"))
    buffer.add_from(dataset_of([[0, 0]], space, infos))
    extras = everything(buffer).extras
    assert (flat(extras["current_action_mask"]), flat(extras["next_action_mask"])) == ([1, 0, 1, 0], [0, 1, 1, 1])


def test_jpeg_images_get_a_warning(record):
    dataset = record(PICTURE, jpeg=True)
    with pytest.warns(UserWarning, match="jpeg_encoding=False") if MINARI >= (0, 5, 3) else contextlib.nullcontext():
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
        with pytest.raises(ValueError, match=r"minari!=0\.5\.3"):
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
        ({"dataset_id": "new"}, "must end in a version"),
        ({"dataset_id": "new-v"}, "must end in a version"),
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


def one_step(space=LINE, actions=None, action=0, **options):
    buffer = make(space=space, actions=actions, **options)
    space.seed(0)
    extras = {name: [[3]] for name in options.get("extras", ())}
    buffer.add(space.sample(), space.sample(), action, 0, True, extras=extras)
    return buffer


def exported_and_loaded(buffer):
    dataset, loaded = buffer.to_minari("mine-v0"), copy.deepcopy(buffer)
    loaded.reset()
    loaded.add_from(dataset)
    return dataset, loaded


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize(
    ("space", "stored", "exported"),
    [
        (spaces.Box(0, 10, (2,), np.int64), [7, 0], [7, 0]),
        pytest.param(
            spaces.Box(0, 255, (1, 2), np.uint8),
            [200, 1],
            [[200, 1]],
            marks=pytest.mark.skipif(ONLY_JPEG, reason="this Minari is refused for bytes"),
        ),
        (spaces.Box(0, 1, (2,), bool), [1, 0], [True, False]),
        (spaces.Box(-np.inf, np.inf, (2,)), [7, -0.5], [7, -0.5]),
        (spaces.Box(np.float32([0, 0]), np.float32([4, np.inf])), [3, 9], [3, 9]),
        (spaces.Box(np.float32([0, 2]), np.float32([4, 2])), [0.5, -1], [3, 2]),
        (spaces.Box(0, 4, (), np.float64), 0.5, 3),
        (spaces.Discrete(3, start=-1), -1, -1),
        (spaces.MultiDiscrete([3, 4], start=[1, -2]), [3, -2], [3, -2]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
    ],
    ids=str,
)
def test_actions_of_any_space_come_back(space, stored, exported):
    dataset, loaded = exported_and_loaded(buffer := one_step(space, space, stored))
    assert dataset[0].actions.tolist() == [exported]
    assert_same(everything(loaded)[:5], everything(buffer)[:5])


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize("shape", [(5,), (1, 2), (4, 4, 3)])
@pytest.mark.parametrize("where", ["observations", "actions", "infos/ram"])
def test_bytes_that_are_no_image_are_exact_or_refused(tmp_path, where, shape):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    buffer = make(
        space=space if where == "observations" else LINE,
        actions=space if where == "actions" else None,
        extras={"ram": space} if where == "infos/ram" else None,
    )
    obs, extras = buffer.observation_space.sample(), {"ram": space.sample()[None]} if where == "infos/ram" else {}
    buffer.add(obs, obs, buffer.action_space.sample(), 0, True, extras=extras)
    if ONLY_JPEG:
        with pytest.raises(ValueError, match=f"bytes of '{where}'"):
            buffer.to_minari("mine-v0")
        assert not os.listdir(tmp_path)
    else:
        loaded, stored = everything(exported_and_loaded(buffer)[1]), everything(buffer)
        assert_same((*loaded[:5], loaded.extras), (*stored[:5], stored.extras))


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize("key", ["cam/left", "/cam", ".", "", 3])
def test_a_key_that_minari_cannot_read_back_is_refused(tmp_path, key):
    with pytest.raises(ValueError, match=f"the key {key!r}"):
        one_step(spaces.Dict({key: LINE})).to_minari("group/mine-v0")
    assert not os.listdir(tmp_path)


@pytest.mark.usefixtures("record")
def test_an_extra_may_have_a_slash_within_its_name():
    with pytest.raises(ValueError, match="the key '/x'"):
        one_step(extras={"/x": LINE}).to_minari("mine-v0")
    assert flat(everything(exported_and_loaded(one_step(extras={"cost/x": LINE}))[1]).extras["cost/x"]) == [3]


@pytest.mark.usefixtures("record")
def test_an_export_tells_later_versions_that_it_has_no_jpeg(tmp_path):
    one_step().to_minari("mine-v0")
    assert json.loads((tmp_path / "mine-v0/data/metadata.json").read_text())["jpeg_encoding"] is False


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize("space", [spaces.Discrete(9), spaces.Box(0, 9, ()), LINE], ids=str)
def test_an_export_in_arrow_can_be_read(space):
    pytest.importorskip("pyarrow")
    dataset = one_step(extras={"cost": space}).to_minari("mine-v0", data_format="arrow")
    loaded = make(extras={"cost": space})
    loaded.add_from(dataset)
    assert (dataset[0].infos["cost"].dtype, flat(everything(loaded).extras["cost"])) == (space.dtype, [3])


@pytest.mark.usefixtures("record")
def test_timeouts_that_were_stored_as_terminations_get_a_warning():
    add(buffer := make(handle_timeout_termination=False), 0, timeout=True)
    with pytest.warns(UserWarning, match="stored any timeout as a termination"):
        buffer.to_minari("mine-v0")


@pytest.mark.usefixtures("record")
def test_a_hindsight_buffers_infos_come_back():
    def compute_reward(achieved, desired, infos):
        return [info["t"] + info["arm"]["force"].sum() for info in infos]

    space = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
    settings = {"n_sampled_goal": np.inf, "copy_info_dict": True, "compute_reward": compute_reward, "seed": 0}
    buffer = HindsightReplayBuffer(9, space, spaces.Discrete(2), device="cpu", **settings)
    for t in range(5):
        info = {"t": t, "arm": {"force": np.full(2, t)}, "ragged": [0] * t, "other": None, f"only {t}": 1}
        buffer.add(dict.fromkeys(space, (t,)), dict.fromkeys(space, (t + 1,)), 0, 0, t == 2, [info])
    dataset, loaded = exported_and_loaded(buffer)
    batch = loaded.sample(50)
    assert flat(batch.rewards) == flat(3 * batch.observations["achieved_goal"])
    assert dataset[0].infos.keys() == {"t", "arm"}


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        ({"observations": np.zeros((3, 1))}, "need 4 observations, the last included, but it has 3"),
        ({"observations": np.zeros((4, 2))}, "obs must have shape"),
        ({"actions": np.zeros(2)}, "actions must have shape"),
        ({"actions": np.array([0, 4, 0])}, "got 4"),
        ({"terminations": np.zeros(2)}, "must have shape"),
    ],
)
def test_a_malformed_episode_is_named(spoiled, message):
    buffer, (_, _, *arrays) = make(), rollout(3)
    good = dict(zip(("actions", "rewards", "terminations", "truncations"), arrays, strict=True))
    episodes = [EpisodeBuffer(**{"observations": np.zeros((4, 1))} | good | changes) for changes in ({}, spoiled)]
    described = {"observation_space": LINE, "action_space": buffer.action_space}
    dataset = minari.create_dataset_from_buffers("theirs-v0", episodes, **described)
    with pytest.raises(ValueError, match=f"episode 1 .*{message}.*filter_episodes"):
        buffer.add_from(dataset)
    buffer.add_from(dataset.filter_episodes(lambda episode: episode.id != 1))
    assert buffer.n_transitions == 3


@pytest.mark.skipif(MINARI < (0, 6), reason="needs Minari 0.6")
@pytest.mark.parametrize("channels", [1, 4])
def test_images_that_jpeg_cannot_hold_are_exact_and_get_no_warning(record, channels):
    space = spaces.Box(0, 255, (36, 40, channels), np.uint8)
    dataset, buffer = record(space, jpeg=True), make(999, space=space, actions=ACTIONS)
    buffer.add_from(dataset)
    assert_same(everything(buffer).observations[0], Noise(space).reset(seed=0)[0])


def pendulum():
    return gym.make("Pendulum-v1", g=3.0, max_episode_steps=7)


def doubled():
    return wrappers.TransformReward(pendulum(), lambda reward: 2 * reward)


def exported_with(env):
    return one_step(env.observation_space, env.action_space).to_minari("mine-v0", env=env)


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize(
    ("make_env", "recorded", "missing"),
    [
        (lambda: SAC("MlpPolicy", pendulum(), buffer_size=1).env, [], None),
        (lambda: VecNormalize(make_vec_env(pendulum, 2)), [], None),
        (lambda: wrappers.ClipReward(Monitor(pendulum()), -1, 0), ["ClipReward"], None),
        (lambda: gym.make(EnvSpec("Mine-v0", PendulumEnv, max_episode_steps=7, kwargs={"g": 3.0})), [], None),
        (lambda: gym.Wrapper(wrappers.ClipReward(pendulum(), -1, 0)), ["ClipReward"], "Wrapper"),
        (lambda: wrappers.ReshapeObservation(pendulum(), (3, 1)), [], "ReshapeObservation"),  # JSON has no tuples
        (doubled, [], "TransformReward"),
        (lambda: VecFrameStack(make_vec_env(pendulum), 2), [], "its VecEnv wrappers"),
    ],
)
def test_the_env_can_be_recovered_and_a_warning_names_what_it_lacks(make_env, recorded, missing):
    with pytest.warns(UserWarning, match=f"without {missing},") if missing else contextlib.nullcontext():
        env = exported_with(make_env()).recover_environment()
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (3, 7)
    assert [wrapper.name for wrapper in env.spec.additional_wrappers] == recorded


@pytest.mark.usefixtures("record")
def test_an_env_whose_arguments_json_cannot_hold_is_exported_all_the_same():
    with pytest.warns(UserWarning, match="will fail.*not JSON serializable"):
        assert exported_with(gym.make("Pendulum-v1", g=np.float32(3))).total_steps == 1


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize("make_env", [pendulum, doubled])
def test_a_worker_is_asked_for_its_spec_only_if_it_survives_that(make_env):
    with contextlib.closing(SubprocVecEnv([make_env], START_METHOD)) as env:
        with pytest.warns(UserWarning, match="records no env") if make_env is doubled else contextlib.nullcontext():
            dataset = exported_with(env)
        assert env.reset().shape == (1, 3)
    assert make_env is doubled or dataset.recover_environment().unwrapped.g == 3
