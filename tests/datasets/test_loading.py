"""Logs as users have them: mappings of arrays, and observations as the bare env gives them."""

import contextlib
import copy
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import LINE, Noise, assert_same, everything, flat, make, play, rollout
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_per import DQfD, FlattenNesting, HindsightReplayBuffer, PrioritizedDQN, SumTreeReplayBuffer

NAMES = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
VECTOR = spaces.Box(-1, 1, (3,))
COLOUR, GREY = spaces.Box(0, 255, (14, 13, 3), np.uint8), spaces.Box(0, 255, (6, 5, 1), np.uint8)
BOTH = spaces.Dict(camera=COLOUR, joints=VECTOR)
WRAPPED = {
    "dict": (spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), None, False),
    "image": (COLOUR, None, True),
    "dict with image": (BOTH, None, True),
    "stacked vector": (VECTOR, VecFrameStack, False),
    "stacked matrix": (spaces.Box(-1, 1, (2, 4)), VecFrameStack, False),
    "stacked grey": (GREY, VecFrameStack, True),
    "stacked colour": (COLOUR, VecFrameStack, True),
    "stacked channel-last": (COLOUR, VecFrameStack, False),
    "stacked channel-first": (spaces.Box(0, 255, (3, 6, 5), np.uint8), VecFrameStack, False),
    "stacked dict": (BOTH, VecFrameStack, True),
    "Gymnasium's vector": (VECTOR, FrameStackObservation, False),
    "Gymnasium's colour": (COLOUR, FrameStackObservation, False),
    "Gymnasium's dict": (spaces.Dict(a=LINE, b=spaces.Discrete(3, start=1)), FrameStackObservation, False),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that episodes and stacks span several blocks."""
    monkeypatch.setattr("sb3_per._datasets.logs.steps_per_block", lambda layout: 7)


def bare_steps(space, count=40):
    env, rng, steps = Noise(copy.deepcopy(space)), np.random.default_rng(0), []
    obs = env.reset(seed=0)[0]
    for _ in range(count):
        next_obs, *outcome, _ = env.step(action := rng.integers(3, size=1)[0])
        steps.append((obs, next_obs, action, *outcome))
        obs = env.reset()[0] if any(outcome[1:]) else next_obs
    return steps


def played(kind, count=40, **options):
    """The bare env's steps, a buffer that got them through the real wrappers, and an empty one like it."""
    space, stacker, transposes = WRAPPED[kind]
    env = Noise(copy.deepcopy(space))
    venv = DummyVecEnv([lambda: FrameStackObservation(env, 4) if stacker is FrameStackObservation else env])
    venv = VecFrameStack(venv, 4) if stacker is VecFrameStack else venv
    venv = VecTransposeImage(venv) if transposes else venv
    venv.seed(0)
    options = {"n_steps": 3, "gamma": 0.5, "frame_stack": 4 if stacker else 1, "actions": env.action_space, **options}
    direct, empty = (make(space=venv.observation_space, **options) for _ in range(2))
    play(venv, [direct], count)
    return bare_steps(space, count), direct, empty


def assert_holds_the_same(buffer, other):
    assert_same(everything(buffer)[:6], everything(other)[:6])


def log_of(count=10, **changes):
    return {**dict(zip(NAMES, map(np.array, rollout(count, rewards=1.0)), strict=True)), **changes}


def without(log, *names):
    return {name: array for name, array in log.items() if name not in names}


def load(buffer, log, way):
    if way == "add_from":
        buffer.add_from(log)
    else:
        buffer.add_rollout(*map(log.get, NAMES), scale_actions=True)


def spoiled(name, value, count=20, row=17):
    log = log_of(count)
    log[name] = log[name].astype(float)
    log[name][row] = value
    return log


both_ways = pytest.mark.parametrize("way", ["add_from", "add_rollout"])


@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("piece", ["mapping", 1, 3, 40])
def test_a_bare_envs_steps_arrive_as_through_the_wrappers(kind, piece):
    steps, direct, buffer = played(kind)
    if piece == "mapping":
        buffer.add_from(dict(zip(NAMES, zip(*steps, strict=True), strict=True)))
    for start in range(0, 40, piece) if piece != "mapping" else ():
        buffer.add_rollout(*zip(*steps[start : start + piece], strict=True))
    assert_holds_the_same(buffer, direct)


def add_frames(buffer, start, stop, **options):
    buffer.add_rollout(*rollout(stop - start, start), **options)
    return everything(buffer).observations[start - stop :].tolist() if stop > start else []


def stacker(size=100, **options):
    return make(size, space=spaces.Box(0, 999, (3,)), frame_stack=3, **options)


@pytest.mark.parametrize("between", ["another actor", "eviction", "saving", "a bad piece", "an empty piece"])
def test_a_stack_goes_on_in_the_next_piece(between, tmp_path):
    buffer = stacker(5, compress=True)
    add_frames(buffer, 1, 4)
    if between in ("another actor", "eviction"):
        add_frames(buffer, 50, 55 if between == "eviction" else 51, actor=1)
    elif between == "saving":
        buffer.save(tmp_path / "buffer")
        buffer = SumTreeReplayBuffer.load(tmp_path / "buffer")
    elif between == "a bad piece":
        with pytest.raises(ValueError, match="finite"):
            add_frames(buffer, 4, 6, errors=[1, np.nan])
    else:
        buffer.add_rollout(*[[]] * 6)
        add_frames(buffer, 4, 4)
    assert add_frames(buffer, 4, 6) == [[2, 3, 4], [3, 4, 5]]


@pytest.mark.parametrize("between", ["end_episodes", "reset", "a gap"])
def test_a_stack_starts_anew_with_an_episode(between):
    buffer = stacker()
    add_frames(buffer, 1, 3 if between == "a gap" else 4)
    if between != "a gap":
        getattr(buffer, between)()
    assert add_frames(buffer, 4, 6) == [[0, 0, 4], [0, 4, 5]]


def test_single_frames_continue_a_piece_that_came_stacked():
    buffer = stacker()
    buffer.add_rollout([[1, 2, 3]], [[2, 3, 4]], [0], [0], [False], [False])
    assert add_frames(buffer, 4, 5) == [[2, 3, 4]]
    with pytest.raises(ValueError, match="both be stacks"):
        buffer.add_rollout([[5]], [[4, 5, 6]], [0], [0], [False], [False])
    with pytest.raises(ValueError, match="give the buffer the env's frame_stack"):
        add_frames(make(space=VECTOR), 0, 2)


def test_unstacked_demonstrations_enter_a_model_that_stacks_frames():
    steps, direct, _ = played("stacked vector")
    model = DQfD("MlpPolicy", VecFrameStack(DummyVecEnv([lambda: Noise(VECTOR)]), 4), device="cpu")
    model.replay_buffer.add_from(dict(zip(NAMES, zip(*steps, strict=True), strict=True)), stream="demonstrations")
    assert_same(everything(model.replay_buffer, "demonstrations").observations, everything(direct).observations)


@pytest.mark.parametrize("keeps_timeouts", [True, False])
def test_without_next_observations_truncated_episodes_end_a_step_early(keeps_timeouts):
    log = without(log_of(12), "next_observations")
    log["terminals"][[2, 3, 8]] = log["timeouts"][[6, 7, 8]] = True
    log["rewards"][[6, 11]] = np.nan  # these rows only give an observation
    buffer = make(handle_timeout_termination=keeps_timeouts)
    buffer.add_from(log)
    assert [flat(episode.observations) for episode in buffer.episodes()] == [
        [0, 1, 2, 2],
        [3, 3],
        [4, 5, 6],
        [8, 8],
        [9, 10, 11],
    ]
    assert flat(everything(buffer).dones) == [0, 0, 1, 1, 0, not keeps_timeouts, 1, 0, 0]
    log["actions"][9] = 4
    with pytest.raises(ValueError, match="row 9,"):
        buffer.add_from(log)


def test_frames_are_stacked_without_next_observations():
    log, buffer = without(log_of(10), "next_observations", "timeouts"), stacker()
    log["terminals"][1] = True
    buffer.add_from(log)
    assert everything(buffer).next_observations.tolist() == [
        [0, 0, 1],
        [0, 1, 1],
        [0, 2, 3],
        *([t, t + 1, t + 2] for t in range(2, 8)),
    ]


@pytest.mark.parametrize("left_out", [(), ("next_observations",)])
def test_an_empty_log_loads_nothing(left_out):
    buffer = make(space=BOTH)
    buffer.add_from(without({name: [] for name in NAMES}, *left_out))
    assert buffer.n_transitions == 0


@both_ways
@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.tolist(),
        lambda array: array.astype(np.float64).reshape(len(array), -1),
        lambda array: array.astype(object),
        lambda array: pd.Series(list(array), index=range(99, 59, -1)),
        lambda array: pd.DataFrame(array),
        lambda array: pd.DataFrame(array).convert_dtypes(),
        np.asfortranarray,
    ],
    ids=["lists", "float64", "objects", "Series", "DataFrame", "nullable", "by column"],
)
def test_columns_of_any_type_give_the_same(way, convert):
    steps, direct, buffer = played("stacked vector")
    columns = (convert(np.array(column)) for column in zip(*steps, strict=True))
    load(buffer, dict(zip(NAMES, columns, strict=True)), way)
    assert_holds_the_same(buffer, direct)


@pytest.mark.parametrize("kind", ["npz", "hdf5"])
def test_files_with_dict_observations_and_unrelated_keys(kind, tmp_path):
    steps, direct, buffer = played("stacked dict")
    arrays = dict(zip(NAMES, zip(*steps, strict=True), strict=True))
    for name in NAMES[:2]:
        rows = arrays.pop(name)
        arrays |= {f"{name}/{key}": [row[key] for row in rows] for key in BOTH}
    arrays |= {"infos/qpos": np.zeros(3), "timestamps": np.arange(40)}
    if kind == "npz":
        np.savez(tmp_path / "log.npz", **arrays, metadata={"needs": "pickle"})
    else:
        with h5py.File(tmp_path / "log.hdf5", "w") as file:
            file.update(arrays)
    with (np.load if kind == "npz" else h5py.File)(tmp_path / f"log.{kind}") as file:
        buffer.add_from(file)
    assert_holds_the_same(buffer, direct)


def test_a_dataframe_serves_as_dict_observations():
    table = pd.DataFrame({"price": [1.5, 2.5, 3.5], "stock": [2, 1, 0]})
    buffer = make(space=spaces.Dict(price=LINE, stock=spaces.Discrete(3)))
    buffer.add_from(without(log_of(3, observations=table), "next_observations"))
    following = everything(buffer).next_observations
    assert (flat(following["price"]), flat(following["stock"])) == ([2.5, 3.5], [1, 0])
    with pytest.raises(ValueError, match=r"observations\[1\] must have the keys"):
        buffer.add_from(log_of(2, observations=[{"price": 1, "stock": 1}, {"price": 1}]))


def test_a_large_log_of_images_is_never_copied_whole():
    frames = np.zeros((500, 32, 32, 3), np.uint8)
    buffer = make(500, space=spaces.Box(0, 255, (12, 32, 32), np.uint8), frame_stack=4, compress=True)
    log = without(log_of(500, observations=frames), "next_observations")
    tracemalloc.start()
    buffer.add_from(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (buffer.n_transitions, peak < frames.nbytes / 2) == (499, True)


@pytest.mark.parametrize("name", NAMES)
def test_a_short_or_missing_column_is_named(name):
    with pytest.raises(ValueError, match="terminals" if name == "rewards" else name):
        make().add_from(log_of(**{name: log_of(9)[name]}))
    if name not in ("timeouts", "next_observations"):
        with pytest.raises(ValueError, match=f"needs the key '{name}'"):
            make().add_from(without(log_of(), name))


def test_extras_come_by_name_or_from_their_default():
    buffer = make(extras={"cost": LINE})
    with pytest.raises(ValueError, match="needs the key 'cost'"):
        buffer.add_from(log_of())
    buffer.add_from(without(log_of(cost=range(10)), "next_observations"))
    assert flat(everything(buffer).extras["cost"]) == list(range(9))

    space = spaces.Dict(action_mask=spaces.Box(0, 1, (3,), np.int8))
    env = VecFrameStack(DummyVecEnv([lambda: Noise(space)]), 2)
    buffer = PrioritizedDQN("MultiInputPolicy", env, action_masking=True, n_steps=1, device="cpu").replay_buffer
    masks = np.eye(3)[np.arange(10) % 3]
    buffer.add_from(without(log_of(observations={"action_mask": masks}), "next_observations"))
    assert everything(buffer).extras["next_action_mask"].tolist() == masks[1:].tolist()


def test_a_hindsight_buffer_relabels_within_the_logs_episodes():
    space = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
    settings = {"n_sampled_goal": np.inf, "goal_selection_strategy": "final", "copy_info_dict": True, "seed": 0}
    buffer = HindsightReplayBuffer(
        99, space, spaces.Discrete(2), device="cpu", compute_reward=lambda a, b, _: (b - a)[:, 0], **settings
    )
    log = log_of(20, observations=[{"achieved_goal": [t], "desired_goal": [-1]} for t in range(20)])
    log["timeouts"][9] = True
    buffer.add_from(without(log, "next_observations"))
    obs = buffer.sample(50).observations
    assert flat(obs["desired_goal"]) == flat(obs["achieved_goal"] // 10 * 10 + 9)


@both_ways
@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("actions", np.nan, {}),
        ("actions", 4, {}),
        ("actions", 0.5, {}),
        ("actions", -2, {"actions": spaces.Discrete(3, start=-1)}),
        ("actions", 1, {"actions": spaces.MultiDiscrete([2], start=[-1])}),
        ("actions", np.nan, {"actions": spaces.Box(-2, 2, (1,))}),
        ("rewards", np.nan, {}),
        ("rewards", 1e300, {}),
        ("terminals", np.nan, {}),
        ("observations", np.nan, {"space": spaces.Discrete(30)}),
        ("observations", 30, {"space": spaces.Discrete(30)}),
        ("observations", 0.5, {"space": spaces.Box(0, 255, (1,), np.uint8)}),
        ("next_observations", 300, {"space": spaces.Box(0, 255, (1,), np.uint8)}),
    ],
)
def test_a_bad_value_is_refused_by_its_row(way, name, value, options):
    buffer = make(**options)
    with pytest.raises(ValueError, match=f"in row 17, {name[:3]}"):
        load(buffer, spoiled(name, value), way)
    assert buffer.n_transitions == 0


@both_ways
@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("observations", np.nan, {}, "row 17, obs.* has a NaN"),
        ("observations", -np.inf, {}, "row 17, obs.* an infinity"),
        ("next_observations", np.nan, {}, "row 17, next_obs.* has a NaN"),
        ("actions", 3, {"actions": spaces.Box(-2, 2, (1,))}, "row 17 is outside Box"),
        ("actions", 2.001, {"actions": spaces.Box(-2, 2, (1,))}, None),
    ],
)
def test_a_doubtful_value_is_stored_with_a_warning(way, name, value, options, message):
    buffer = make(**options)
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        load(buffer, spoiled(name, value), way)
    assert buffer.n_transitions == 20
    if name == "actions":
        assert flat(everything(buffer).actions)[17] == pytest.approx(value / 2)


def test_a_nan_does_not_break_a_stack():
    log, buffer = spoiled("observations", np.nan), stacker()
    with pytest.warns(UserWarning, match="row 17"):
        buffer.add_from(without(log, "next_observations"))
    np.testing.assert_array_equal(everything(buffer).observations[18], [16, np.nan, 18])


@both_ways
def test_a_log_sorted_by_time_gets_a_warning_whose_remedies_work(way):
    log = log_of(600)
    log["terminals"][4::5] = True
    by_time = {name: array[np.arange(600).reshape(120, 5).T.ravel()] for name, array in log.items()}
    with pytest.warns(UserWarning, match="480 rows that follow no episode's end, 480 do not .* first row 1:"):
        load(make(600), by_time, way)
    load(make(600), by_time | {"timeouts": np.ones(600)}, way)
    load(buffer := make(600), log, way)
    assert [len(episode.rewards) for episode in buffer.episodes()] == [5] * 120


SIX = {"observations": np.ones((6, 1)), "actions": [0] * 6, "rewards": [1] * 6, "terminals": [0] * 6}


@pytest.mark.parametrize("form", ["rows", "mapping", "paths"])
def test_nested_observations_get_the_names_that_flatten_nesting_gives(form):
    nested = spaces.Dict(arm=spaces.Tuple([LINE, spaces.Discrete(9)]), goal=LINE)
    buffer = make(space=FlattenNesting(Noise(nested)).observation_space)
    t = np.arange(4)
    obs = {
        "rows": {"observations": [{"arm": (-one, one), "goal": 0} for one in t]},
        "mapping": {"observations": {"arm": (-t, t), "goal": 0 * t}},
        "paths": {"observations/arm/0": -t, "observations/arm/1": t, "observations/goal": 0 * t},
    }[form]
    buffer.add_from(without(log_of(4), "observations", "next_observations") | obs)
    following = everything(buffer).next_observations
    assert (flat(following["arm__0"]), flat(following["arm__1"])) == ([-1, -2, -3], [1, 2, 3])


def test_a_missing_value_of_pandas_is_found():
    with pytest.raises(TypeError, match="<NA> in row 5"):
        make().add_from(SIX | {"timeouts": pd.Series([False] * 5 + [None], dtype="boolean")})
