import copy

import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, add, assert_same, everything, make

from sb3_per import HindsightReplayBuffer
from sb3_per._util.memory import room_in_cgroups

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 3}, "Did you mean 'n_steps'"),
        ({"size": 0}, "buffer_size"),
        ({"size": 2**31}, "buffer_size"),
        ({"n_envs": 0}, "n_envs"),
        ({"prioritization": "ranked"}, "Did you mean 'rank'"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": "0.6"}, "alpha"),
        ({"beta": (0.4, 2)}, "beta"),
        ({"beta": (0.4,)}, "beta"),
        ({"beta": (0.4, 1, 0)}, "beta"),
        ({"epsilon": np.nan}, "epsilon"),
        ({"epsilon": 0, "prioritization": "lap"}, "positive"),
        ({"priority_cap": 0}, "positive"),
        ({"priority_cap": np.inf}, "priority_cap"),
        ({"normalize_weights": True}, "normalize_weights"),
        ({"n_steps": 10_001}, "n_steps"),
        ({"n_steps": 2.5}, "n_steps"),
        ({"gamma": 1.1}, "gamma"),
        ({"compress": "no"}, "compress"),
        ({"directory": 3}, "directory"),
        ({"frame_stack": 2_000}, "frame_stack"),
        ({"frame_stack": 4}, "VecFrameStack"),
        ({"frame_stack": 4, "space": spaces.Box(0, 255, (1, 84, 84), np.uint8)}, "VecFrameStack"),
        ({"frame_stack": {"b": 2}, "space": spaces.Dict(a=LINE)}, "no observation key"),
        ({"frame_stack": {"a": 2}, "space": spaces.Dict(a=LINE)}, "VecFrameStack"),
        ({"rewarded_share": 1.5}, "rewarded_share"),
        ({"streams": "ab"}, "streams"),
        ({"streams": []}, "streams"),
        ({"streams": ["a", "a"]}, "differ"),
        ({"streams": list(map(str, range(5_000)))}, "number of streams"),
        ({"streams": {"a": {"shar": 1}}}, "Did you mean 'share'"),
        ({"streams": {"a": {"share": 0.7}, "b": {"share": 0.7}}}, "add up"),
        ({"streams": {"a": {"envs": [1]}}}, "n_envs=1"),
        ({"streams": {"a": {"envs": [0]}, "b": {"envs": [0]}}}, "more than once"),
        ({"extras": {"x": (3,)}}, "extras"),
        ({"space": spaces.Tuple([LINE])}, "observation_space"),
        ({"space": spaces.Dict(a=spaces.Dict(b=LINE))}, "observation_space"),
        ({"seed": -1}, "seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**options)


@pytest.mark.parametrize("nest", [lambda part: spaces.Dict(a=part), lambda part: spaces.Tuple([part])])
def test_a_space_nested_thousands_deep_is_refused_with_the_limit(nest):
    space = LINE
    for _ in range(5_000):
        space = nest(space)
    with pytest.raises(TypeError, match=r"nested only as one Dict.*FlattenNesting"):
        make(space=space)
    for options in ({"actions": space}, {"extras": {"x": space}}):
        with pytest.raises(TypeError, match="must be a Box"):
            make(**options)
    with pytest.raises(ValueError, match="needs a Dict"):
        HindsightReplayBuffer(9, space, LINE)


@pytest.mark.parametrize(
    ("space", "values"),
    [(spaces.Discrete(4, start=2), [[5], [2]]), (spaces.MultiDiscrete([10**10, 2]), [[10**10 - 1, 1], [7, 0]])],
)
def test_whole_numbers_are_stored_as_they_are(space, values):
    buffer = make(space=space, actions=space)
    buffer.add_rollout(values, values[::-1], values, [0, 0], [True, True], [False, False])
    batch = everything(copy.deepcopy(buffer))
    assert [array.tolist() for array in batch[:3]] == [values, values, values[::-1]]


JUNK = [None, "x", -1, 2**70, np.nan, [], [[1], [2, 3]], {}, object(), np.zeros((3, 5)), np.array([1j, 1j])]
STEP = {
    **{"obs": np.zeros((2, 1)), "next_obs": np.ones((2, 1)), "action": [0, 1], "reward": [0, 1], "done": [0, 0]},
    **{"infos": [{}, {}], "truncated": [0, 0], "mask": [1, 1], "errors": [1, 1], "stream": "default"},
    "extras": {"x": [[1], [2]]},
}
CALLS = {
    "add": STEP,
    "sample": {"batch_size": 2, "env": None, "stream": None, "uniform": False},
    "sample_sequences": {"batch_size": 2, "length": 2, "exact": False, "env": None, "stream": None, "uniform": False},
    "get": {"indices": [0], "env": None},
    "update_priorities": {"indices": [0, 1], "errors": [1, 1]},
    "get_priorities": {"indices": [0]},
    "stored_indices": {"stream": None},
}


@pytest.mark.parametrize(("method", "argument"), [(method, name) for method in CALLS for name in CALLS[method]])
def test_junk_is_refused_by_name_and_changes_nothing(method, argument):
    buffer, untouched = (make(4, 2, prioritization="rank", extras={"x": LINE}) for _ in range(2))
    for one in (buffer, untouched):
        one.add(**STEP)
    for junk in JUNK:
        is_optional = (
            argument in ("infos", "truncated", "mask", "errors", "stream", "env") and method != "update_priorities"
        )
        is_empty = isinstance(junk, (list, dict)) and not junk
        if (junk is None and is_optional) or (
            is_empty and (argument, type(junk)) in (("indices", list), ("infos", dict))
        ):
            continue
        if argument == "reward" and junk is JUNK[2]:  # one number serves all envs
            continue
        with pytest.raises((ValueError, TypeError), match=argument):
            getattr(buffer, method)(**{**CALLS[method], argument: junk})
    assert_same((everything(buffer), buffer.sample(6)), (everything(untouched), untouched.sample(6)))


def test_a_missing_extra_or_key():
    with pytest.raises(ValueError, match=r"infos\[0\]\['next_x'\] or infos\[0\]\['x'\]"):
        add(make(extras={"next_x": LINE}), 0)
    with pytest.raises(ValueError, match=r"next_obs must have the keys \['a'\]"):
        make(space=spaces.Dict(a=LINE)).add({"a": [0]}, {"b": [0]}, 0, 0, False)


def test_an_empty_buffer_cannot_be_sampled():
    with pytest.raises(ValueError, match="no transitions"):
        make().sample(1)


def test_a_batch_too_large_for_memory_is_refused():
    buffer = make(space=ATARI)
    buffer.add(*np.zeros((2, 1, 4, 84, 84)), 0, 0, False)
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample_sequences(2**24, 100_000)


def test_a_buffer_that_cannot_fit_warns_at_the_start(tmp_path):
    with pytest.warns(UserWarning, match=r"need about 56\.\d TB of memory.*frame_stack.*compress.*directory"):
        make(2 * 10**9, space=ATARI)
    with pytest.warns(UserWarning, match="TB of space"):
        make(10**6, space=spaces.Box(0, 255, (10**8,), np.uint8), directory=tmp_path)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit_is_read(tmp_path, line, folder, files):
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "step").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{line}\n")
    (group / "step" / files[0]).write_text("max\n")
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 600\n{files[2]} 100\n")
    assert list(room_in_cgroups(tmp_path)) == [400]
