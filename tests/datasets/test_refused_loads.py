"""What loading refuses, that each refusal stores nothing, and that its remedy works."""

import errno
import io
import os
import re

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import LINE, add, everything, flat, make, rollout
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per import DQfD, PlaceholderEnv, PrioritizedDQN, SumTreeReplayBuffer
from sb3_per._store.disk import StreamFiles

NAMES = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
IMAGE = spaces.Box(0, 255, (3, 6, 5), np.uint8)
TORQUE = spaces.Box(-2, 2, (1,))


def log_of(count=24, start=0, leaving_out=(), **changes):
    log = dict(zip(NAMES, map(np.array, rollout(count, start, rewards=1.0)), strict=True)) | changes
    return {name: array for name, array in log.items() if name not in leaving_out}


def source_of(kind, log, actions=None):
    """The log as a source of this kind. A buffer stores the actions as they are."""
    if kind == "mapping":
        return log
    count = len(log["rewards"])
    cls = ReplayBuffer if kind == "stock" else SumTreeReplayBuffer
    source = cls(count, LINE, actions or spaces.Discrete(4), "cpu")
    for row in range(count):
        source.add(*(np.array(log[name][row : row + 1]) for name in NAMES[:5]), [{}])
    return source


def refusal(buffer, source, message, **options):
    before = buffer.stored_indices().tolist()
    with pytest.raises(ValueError, match=message) as caught:
        buffer.add_from(source, **options)
    assert buffer.stored_indices().tolist() == before
    return str(caught.value)


every_kind = pytest.mark.parametrize("kind", ["mapping", "stock", "ours"])


# Room


@every_kind
@pytest.mark.parametrize("options", [{}, {"n_envs": 4}, {"streams": ["log", "other"]}])
def test_a_load_that_does_not_fit_names_a_size_that_does(kind, options):
    source = source_of(kind, log_of(41))
    stream = "log" if "streams" in options else None
    message = refusal(make(40, **options), source, "buffer_size of at least", stream=stream)
    buffer = make(int(re.search(r"at least (\d+)", message)[1]), **options)
    buffer.add_from(source, stream=stream)
    assert buffer.n_transitions == 41


@every_kind
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_piece_never_evicts_an_earlier_one(kind, is_reloaded):
    buffer = make(30)
    for start in (0, 10, 20):
        buffer.add_from(source_of(kind, log_of(10, start)))
    if is_reloaded:
        buffer.save(file := io.BytesIO())
        buffer = SumTreeReplayBuffer.load(io.BytesIO(file.getvalue()), "cpu")
    refusal(buffer, source_of(kind, log_of(10, 30)), "loaded earlier.*at least 40")
    add(buffer, 99)
    buffer.add_rollout(*rollout(1, 77))
    assert flat(everything(buffer).observations) == [*range(2, 30), 99, 77]


def test_a_load_takes_the_place_of_played_steps_until_it_meets_a_loaded_one():
    buffer = make(10)
    for t in range(7):
        add(buffer, t)
    buffer.add_rollout(*rollout(3, 7))
    buffer.add_from(log_of(4, 10))
    add(buffer, 14)
    refusal(buffer, log_of(6, 15), "at least 11")
    buffer.add_from(log_of(5, 15))
    assert flat(everything(buffer).observations) == list(range(10, 20))


@pytest.mark.parametrize("n_earlier", [0, 80])
def test_demonstrations_must_fit_their_stream(n_earlier):
    env = PlaceholderEnv(LINE, spaces.Discrete(4))
    buffer = DQfD("MlpPolicy", env, demo_size=100, device="cpu").replay_buffer
    buffer.add_rollout(*rollout(n_earlier), stream="demonstrations")
    refusal(buffer, log_of(150 - n_earlier), "at least 150.*demo_size", stream="demonstrations")


def test_no_stream_is_loaded_if_one_does_not_fit():
    source = make(streams=["a", "b"])
    source.add_from(log_of(3), stream="a")
    source.add_from(log_of(9), stream="b")
    refusal(make(streams={"a": {}, "b": {"size": 8}}), source, "stream 'b'.*at least 9")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), MemoryError()])
def test_a_load_that_fails_says_how_many_steps_it_stored(tmp_path, monkeypatch, failure):
    monkeypatch.setattr("sb3_per._datasets.logs.steps_per_block", lambda layout: 20)
    space = spaces.Box(0, 255, (20_000,), np.uint8)
    frames = np.random.default_rng(0).integers(256, size=(301, 20_000), dtype=np.uint8)
    log = log_of(300, observations=frames[:-1], next_observations=frames[1:], rewards=np.arange(300))
    buffer = make(300, space=space, directory=tmp_path)
    write = StreamFiles.write

    def write_until_full(files, *arguments):
        if files.nbytes > 2_000_000:
            raise failure
        return write(files, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(StreamFiles, "write", write_until_full)
        with pytest.raises(type(failure)) as caught:
            buffer.add_from(log)
    stored = buffer.n_transitions
    assert 0 < stored < 300
    assert f"stored the first {stored} of 300 steps" in str(caught.value)
    buffer.add_from({name: array[stored:] for name, array in log.items()})
    assert flat(everything(buffer).rewards) == list(range(300))


# Keys that are not read

EPISODES = np.repeat(range(5), [4, 6, 4, 6, 4])
IS_LAST = np.diff(EPISODES, append=5) > 0


@pytest.mark.parametrize(
    ("key", "column"),
    [
        ("episode_terminals", IS_LAST.astype(np.float32)),
        ("episode_id", EPISODES),
        ("TimeLimit.truncated", (IS_LAST & (EPISODES % 2 == 1))[:, None]),
        ("t", pd.Series(EPISODES, dtype="Int64")),
        ("shop", [f"shop {number}" for number in EPISODES]),
    ],
)
def test_a_column_that_could_mark_episodes_is_refused(key, column):
    log = log_of(leaving_out=["timeouts", "next_observations"], terminals=IS_LAST & (EPISODES % 2 == 0))
    buffer = make()
    refusal(buffer, log | {key: column}, f"'{key}' could mark.*read_log")
    buffer.add_from(log | {key: np.ravel(column), "timeouts": IS_LAST})
    assert [len(episode.rewards) for episode in buffer.episodes()] == [4, 5, 4, 5, 4]


@pytest.mark.parametrize("kind", ["dict", "npz", "hdf5"])
def test_an_array_like_the_observations_is_refused(kind, tmp_path):
    log = log_of(12)
    log["obs_next"] = log.pop("next_observations")
    np.savez(tmp_path / "log.npz", **log)
    with h5py.File(tmp_path / "log.hdf5", "w") as hdf5, np.load(tmp_path / "log.npz") as npz:
        hdf5.update(log)
        refusal(
            make(), {"dict": log, "npz": npz, "hdf5": hdf5}[kind], "'obs_next' has the observations' shape.*read_log"
        )


@pytest.mark.parametrize("form", ["mapping", "paths", "rows", "table"])
def test_arrays_like_dict_observations_are_refused(form):
    obs = {"price": np.linspace(0, 1, 24), "stock": np.linspace(1, 2, 24)}
    following = {
        "mapping": {"after": obs},
        "paths": {f"after/{key}": obs[key] for key in obs},
        "rows": {"after": pd.DataFrame(obs).to_dict("records")},
        "table": {"after": pd.DataFrame(obs)},
    }[form]
    log = log_of(leaving_out=["next_observations"], observations=obs)
    buffer = make(space=spaces.Dict(price=LINE, stock=LINE))
    refusal(buffer, log | following, "'after/price', 'after/stock'")
    buffer.add_from(log | {"temperature": obs["price"]})


def test_keys_that_could_be_nothing_that_the_log_lacks_are_passed_over(tmp_path):
    others = {
        "doses": np.linspace(0, 1, 24),
        "version": np.ones(24, int),
        "seeds": np.arange(5),
        "date": [f"day {number}" for number in range(24)],
        "weather": ["sun", "rain"] * 12,
        "infos/qpos": np.zeros((24, 1)),
        "metadata/episode": EPISODES,
        "action_mask": np.ones((24, 1)),
        "settings": {"seed": 0},
    }
    log = log_of(leaving_out=["timeouts", "next_observations"], **others)
    np.savez(tmp_path / "log.npz", **log)
    buffer = make()
    buffer.add_from(log | {"ragged": [[0] * number for number in range(24)]})
    with np.load(tmp_path / "log.npz") as file:
        buffer.add_from(file)
    assert buffer.n_transitions == 2 * 23


# Rows that would be dropped


def with_last_rewards(usual, last):
    rewards = np.full(30, usual, float)
    rewards[9::10] = last
    return log_of(30, leaving_out=["next_observations"], rewards=rewards, timeouts=np.arange(30) % 10 == 9)


@pytest.mark.parametrize(("usual", "last"), [(-0.1, 100), (0, [0, 1, 0]), (1, [-5, -5, 1])])
def test_rewards_that_only_dropped_rows_have_are_refused(usual, last):
    log = with_last_rewards(usual, last)
    buffer = make()
    refusal(buffer, log, "would drop rewards such as")
    buffer.add_from(log | {"terminals": log["timeouts"]})
    assert sum(flat(everything(buffer).rewards)) == pytest.approx(log["rewards"].sum())


@pytest.mark.parametrize("last", [-0.1, 0, np.nan, [-0.1, -0.1, 100]])
def test_ordinary_rewards_and_padding_may_be_dropped(last):
    buffer = make()
    buffer.add_from(with_last_rewards(-0.1, last))
    assert buffer.n_transitions == 27


def test_most_of_a_log_is_not_dropped():
    refusal(make(), log_of(6, leaving_out=["next_observations"], timeouts=[1] * 6), "leave 0 of 6 rows")


# Units


@pytest.mark.parametrize("rounded", [False, True])
def test_images_from_0_to_1_are_refused_for_bytes(rounded):
    images = np.random.default_rng(0).random((5, *IMAGE.shape))
    images = images.round() if rounded else images
    buffer = make(space=IMAGE)
    refusal(buffer, log_of(4, observations=images[:-1], next_observations=images[1:]), "row 0, .* by 255")
    with pytest.raises(ValueError, match="by 255"):
        buffer.add_rollout(images[:-1], images[1:], *rollout(4)[2:])
    images = (images * 255).round()
    buffer.add_from(log_of(4, observations=images[:-1], next_observations=images[1:]))
    assert everything(buffer).observations.tolist() == images[:-1].tolist()


def test_images_of_bytes_are_refused_for_floats_up_to_1():
    images = np.full((4, *IMAGE.shape), 200, np.uint8)
    buffer = make(space=spaces.Box(0, 1, IMAGE.shape))
    refusal(buffer, log_of(4, observations=images, next_observations=images), "images of bytes")


@pytest.mark.parametrize("kind", ["mapping", "stock"])
@pytest.mark.parametrize(
    ("actions", "message"), [([0] * 23 + [90], "row 23, the action is far outside"), ([2.5] * 24, "24 of 24 rows")]
)
def test_actions_in_other_units_are_refused(kind, actions, message):
    refusal(make(actions=TORQUE), source_of(kind, log_of(actions=np.array(actions)), TORQUE), message)


@pytest.mark.parametrize("scale_actions", [True, False])
def test_a_rollouts_actions_in_other_units_are_refused(scale_actions):
    with pytest.raises(ValueError, match="far outside"):
        make(actions=TORQUE).add_rollout(*log_of(actions=[90] * 24).values(), scale_actions=scale_actions)


@pytest.mark.parametrize("kind", ["stock", "ours"])
@pytest.mark.parametrize(
    ("offered", "needed", "expected"),
    [
        (spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,)), -0.9),
        (spaces.Box(0, 4, (1,)), spaces.Box(-6, 6, (1,)), 0.5),
        (spaces.Box(0, 4, (1,)), LINE, 3),
        (LINE, TORQUE, 0.25),
        (TORQUE, TORQUE, 0.5),
    ],
    ids=str,
)
def test_a_buffers_actions_keep_their_meaning_within_other_bounds(kind, offered, needed, expected):
    buffer = make(actions=needed)
    buffer.add_from(source_of(kind, log_of(3, actions=np.full(3, 0.5)), offered))
    assert flat(everything(buffer).actions) == pytest.approx([expected] * 3)


@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_a_buffers_actions_far_outside_the_new_bounds_are_refused(kind):
    source = source_of(kind, log_of(3, actions=np.ones(3)), spaces.Box(-90, 90, (1,)))
    refusal(make(actions=TORQUE), source, "far outside")


def test_unsorted_frames_are_not_stacked():
    log = {name: array[::-1] for name, array in log_of().items()}
    refusal(make(space=spaces.Box(0, 99, (3,)), frame_stack=3), log, "cannot be stacked")


# Masks

ACTIONS = np.arange(24) % 3
MASKS = np.eye(3, dtype=bool)[ACTIONS]
ENDED = np.arange(24) == 23


def masked(space=LINE, actions=None):
    env = PlaceholderEnv(space, actions or spaces.Discrete(3))
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    return PrioritizedDQN(policy, env, action_masking=True, n_steps=1, buffer_size=99, device="cpu").replay_buffer


def next_masks(buffer):
    return everything(buffer).extras["next_action_mask"].tolist()


def test_masks_that_forbid_most_actions_are_refused():
    log = log_of(actions=ACTIONS, terminals=ENDED)
    refusal(masked(), log | {"action_mask": ~MASKS}, "forbidden.* 24 of 24 rows")
    with pytest.raises(ValueError, match="forbidden"):
        masked().add_rollout(*log.values(), extras={"action_mask": ~MASKS})


def test_masks_under_another_key_are_refused():
    log = log_of(actions=ACTIONS, terminals=ENDED, allowed=MASKS)
    refusal(masked(), log, "'allowed' has the shape of masks")
    make().add_from(log)


@pytest.mark.parametrize("piece", [1, 5])
def test_the_next_piece_brings_the_last_steps_next_mask(piece):
    buffer = masked()
    log = log_of(actions=ACTIONS, terminals=ENDED)
    for start in range(0, 24, piece):
        rows = slice(start, start + piece)
        buffer.add_rollout(*(array[rows] for array in log.values()), extras={"action_mask": MASKS[rows]})
        buffer.save(file := io.BytesIO())
    assert next_masks(buffer) == [*MASKS[1:].tolist(), [1, 1, 1]]
    assert next_masks(SumTreeReplayBuffer.load(io.BytesIO(file.getvalue()), "cpu")) == next_masks(buffer)


def test_a_piece_that_leaves_the_last_one_without_its_next_mask_is_refused():
    buffer = masked()
    buffer.add_rollout(*rollout(1), extras={"action_mask": MASKS[:1]})
    with pytest.raises(ValueError, match=r"does not go on.*actor="):
        buffer.add_rollout(*rollout(1, 50), extras={"action_mask": MASKS[:1]})
    buffer.add_rollout(*rollout(1, 50), extras={"action_mask": MASKS[:1]}, actor=1)
    assert buffer.n_transitions == 2


@pytest.mark.parametrize("timeouts", [np.ones(24), np.arange(24) == 9], ids=["independent rows", "one timeout"])
def test_a_step_whose_next_mask_is_unknown_is_refused(timeouts):
    buffer = masked()
    log = log_of(actions=ACTIONS, terminals=ENDED, timeouts=timeouts)
    refusal(buffer, log | {"action_mask": MASKS}, "Give 'next_action_mask'")
    with pytest.raises(ValueError, match="Give 'next_action_mask'"):
        buffer.add_rollout(*log.values(), extras={"action_mask": MASKS})
    buffer.add_from(log | {"action_mask": MASKS, "next_action_mask": ~MASKS})
    assert next_masks(buffer) == (~MASKS).tolist()
    masked().add_from(log | {"action_mask": np.ones((24, 3))})


def test_without_next_observations_a_timeouts_row_gives_the_next_mask():
    buffer = masked()
    buffer.add_from(log_of(leaving_out=["next_observations"], actions=ACTIONS, action_mask=MASKS))
    assert next_masks(buffer) == MASKS[1:].tolist()


def test_a_timeouts_next_mask_comes_from_its_next_observation():
    buffer = masked(spaces.Dict(action_mask=spaces.MultiBinary(3)))
    obs = {"action_mask": MASKS}
    following = {"action_mask": np.tile([0, 1, 1], (24, 1))}
    changes = {"observations": obs, "next_observations": following, "actions": ACTIONS, "timeouts": np.ones(24)}
    buffer.add_from(log_of(**changes, action_mask=MASKS))
    assert next_masks(buffer) == [[0, 1, 1]] * 24


@pytest.mark.parametrize("way", ["add_from", "add_rollout"])
@pytest.mark.parametrize(
    ("sizes", "mask", "expected"),
    [
        ([3, 3], np.array([[1, 0, 1], [1, 1, 0]]), [1, 0, 1, 1, 1, 0]),
        ([3, 2], np.array([[1, 0, 1], [1, 0, 0]]), [1, 0, 1, 1, 0]),
        ([3, 2], ([1, 0, 1], [1, 0]), [1, 0, 1, 1, 0]),
    ],
)
def test_each_decision_may_have_its_own_mask(way, sizes, mask, expected):
    buffer = masked(actions=spaces.MultiDiscrete(sizes))
    log = log_of(4, actions=np.zeros((4, 2), int))
    masks = {"action_mask": [mask] * 4, "next_action_mask": [mask] * 4}
    if way == "add_from":
        buffer.add_from(log | masks)
    else:
        buffer.add_rollout(*log.values(), extras=masks)
    assert next_masks(buffer) == [expected] * 4


def test_a_buffers_masks_are_copied_whatever_their_dtype_or_else_refused():
    def source_with(mask):
        source = make(actions=spaces.Discrete(3), extras={"next_action_mask": spaces.Box(0, 1, (len(mask),))})
        add(source, 0, extras={"next_action_mask": [mask]})
        return source

    buffer = masked()
    refusal(buffer, source_with([1, 0]), "no extra 'next_action_mask' that fits")
    buffer.add_from(source_with([0, 1, 1]))
    assert next_masks(buffer) == [[0, 1, 1]]
