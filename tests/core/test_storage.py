import gc
import io
import itertools
import os

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import Noise, assert_same, atari, everything, make, play, python, rlimits_only, succeeds
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_per import FrameStackReplayBuffer, PrioritizedReplayBuffer


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def noise(space, padding=None):
    def build():
        return Noise(space) if padding is None else FrameStackObservation(Noise(space), 4, padding_type=padding)

    return make_vec_env(build, 2, seed=0)


def assert_holds_the_same(buffer, stock):
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        ours = getattr(buffer, name)
        theirs = getattr(stock, name)
        assert_same({key: view[:] for key, view in ours.items()} if isinstance(ours, dict) else ours[:], theirs)


def stock_for(env, size):
    cls = DictReplayBuffer if isinstance(env.observation_space, spaces.Dict) else ReplayBuffer
    return cls(size, env.observation_space, env.action_space, "cpu", env.num_envs)


STACKS = {
    "grey, channels last": lambda: VecFrameStack(noise(picture(32, 36, 1)), 4),
    "grey, then transposed": lambda: VecTransposeImage(VecFrameStack(noise(picture(32, 36, 1)), 4)),
    "transposed, then stacked": lambda: VecFrameStack(VecTransposeImage(noise(picture(32, 36, 1))), 4),
    "RGB, channels last": lambda: VecFrameStack(noise(picture(20, 24, 3)), 4),
    "RGB, then transposed": lambda: VecTransposeImage(VecFrameStack(noise(picture(20, 24, 3)), 4)),
    "stacked along the middle": lambda: VecTransposeImage(VecFrameStack(noise(picture(20, 24, 2)), 4, "first")),
    "small image": lambda: VecFrameStack(noise(picture(10, 10, 4)), 4),
    "float image": lambda: VecFrameStack(noise(spaces.Box(0, 1, (4, 8, 8))), 4),
    "2-D": lambda: VecFrameStack(noise(spaces.Box(0, 1, (8, 12), np.float64)), 4),
    "vector": lambda: VecFrameStack(noise(spaces.Box(0, 1, (201,))), 4),
    "dict": lambda: VecFrameStack(noise(spaces.Dict(a=picture(32, 32, 1), b=spaces.Box(0, 1, (3,)))), 4),
    "Gymnasium, first frame": lambda: noise(picture(32, 36), "reset"),
    "Gymnasium, zeros, RGB": lambda: noise(picture(16, 16, 3), "zero"),
    "Gymnasium, custom": lambda: noise(picture(32, 36), np.full((32, 36), 7, np.uint8)),
}


@pytest.mark.parametrize("name", STACKS)
def test_stacks_are_exact_and_shared(name):
    env = STACKS[name]()
    stock = stock_for(env, 200)
    plain = make(200, 2, env.observation_space)
    stacked, packed = (make(200, 2, env.observation_space, frame_stack=4, compress=on) for on in (False, True))
    play(env, [stock, plain, stacked, packed], 250)
    for buffer in (plain, stacked, packed):
        assert_holds_the_same(buffer, stock)
    assert stacked.nbytes < 0.5 * plain.nbytes  # a fifth of the steps start an episode, with a whole stack


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(9, start=-2),
        spaces.MultiDiscrete([3, 400]),
        spaces.MultiBinary(5),
        spaces.MultiBinary([2, 3]),
        spaces.Box(0, 1, (), np.float64),
        spaces.Dict(a=spaces.Box(0, 1, (0,)), b=spaces.Discrete(2)),
        spaces.Box(0, 1, (3, 3, 2), bool),
        spaces.Box(-1, 1, (3,), np.float16),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2), c=picture(4, 4, 3)),
    ],
    ids=str,
)
def test_every_space_of_sb3s(space, tmp_path):
    env = noise(space)
    stock = stock_for(env, 20)
    buffer = make(20, 2, space, compress=True)
    play(env, [stock, buffer], 33)
    buffer.save(tmp_path / "buffer")
    loaded = buffer.load(tmp_path / "buffer", "cpu")
    assert loaded.observation_space == space
    assert_holds_the_same(loaded, stock)


@pytest.mark.parametrize("lengths", [(1, 2), (100,), (3, 7)])
def test_short_episodes_and_wrapping_keep_the_oldest_stacks(lengths):
    buffer = make(8, space=spaces.Box(0, 999, (4,)), cls=FrameStackReplayBuffer)
    added = []
    frames = itertools.count(1)
    for length in lengths * 20:
        stack = [0, 0, 0, next(frames)]
        for step in range(length):
            next_stack = [*stack[1:], next(frames)]
            added.append((stack, next_stack))
            stack = next_stack
            buffer.add(*added[-1], 0, 0, step == length - 1, [{"TimeLimit.truncated": True}])
            batch = everything(buffer)
            assert list(zip(batch.observations.tolist(), batch.next_observations.tolist(), strict=True)) == added[-8:]


def test_data_that_does_not_overlap_is_exact_and_warns_once():
    env = noise(picture(4, 8, 8))
    stock = stock_for(env, 40)
    buffer = make(40, 2, env.observation_space, frame_stack=4)
    with pytest.warns(UserWarning, match="no memory is saved") as caught:
        play(env, [stock, buffer], 60)
    assert len(caught) == 1
    assert_holds_the_same(buffer, stock)


def test_the_caller_may_reuse_its_arrays():
    buffer = make(space=spaces.Dict(a=spaces.Box(0, 9, (2,))), n_steps=2, gamma=1)
    obs = {"a": np.ones((1, 2), "f")}
    for _ in range(2):
        buffer.add(obs, obs, 0, 1, False)
        obs["a"] += 1
    batch = everything(buffer)
    assert (batch.next_observations["a"].tolist(), batch.rewards.tolist()) == ([[1, 1], [2, 2]], [[1], [1]])


def test_nan_and_negative_zero_keep_their_bytes():
    buffer = make(space=spaces.Box(-1, 1, (2,)), n_steps=2, gamma=1)
    obs = np.float32([[np.nan, -0.0]])
    for _ in range(2):
        buffer.add(obs, obs, 0, 1, False)
    assert_same(buffer.get([0]).observations, obs)
    assert buffer.get([0]).rewards == 2


@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_storage_options_change_no_result_on_atari(game, tmp_path):
    env = atari(game, 2)
    assert not env.reset().flags.c_contiguous
    options = [{}, {"frame_stack": 4}, {"frame_stack": 4, "compress": True}, {"compress": True}]
    options += [{**one, "directory": tmp_path} for one in options[1:3]]
    shared = {"cls": PrioritizedReplayBuffer, "n_steps": 3, "gamma": 0.9, "one_step": True}
    stock = stock_for(env, 500)
    buffers = [make(500, 2, env.observation_space, **shared, **one) for one in options]
    play(env, [stock, *buffers], 400)
    assert_holds_the_same(buffers[0], stock)
    expected = everything(buffers[0]), buffers[0].sample(32), buffers[0].sample_sequences(4, 20)
    for buffer in buffers[1:]:
        assert_same((everything(buffer), buffer.sample(32), buffer.sample_sequences(4, 20)), expected)
    assert buffers[2].nbytes < buffers[1].nbytes / 5 < buffers[0].nbytes / 15


@pytest.mark.parametrize(("shape", "count"), [((84, 84), 3000), ((68,), 100_000), ((3,), 100_000)])
def test_noise_costs_no_more_compressed(shape, count):
    frames = np.random.default_rng(0).integers(256, size=(count + 1, *shape), dtype=np.uint8)
    raw, packed = (make(count, space=picture(*shape), compress=on) for on in (False, True))
    for buffer in (raw, packed):
        buffer.add_rollout(frames[:-1], frames[1:], *np.zeros((4, count)))
    assert packed.nbytes < 1.02 * raw.nbytes
    assert_same(everything(packed).next_observations, frames[1:])


def test_memory_is_taken_as_data_arrives():
    buffer = make(100_000, space=picture(4, 84, 84), cls=PrioritizedReplayBuffer, frame_stack=4)
    assert buffer.nbytes < 10_000
    buffer.add(*np.zeros((2, 1, 4, 84, 84), np.uint8), 0, 0, False)
    assert buffer.nbytes < 400_000


@pytest.mark.parametrize("storage", ["memory", "compressed", "disk"])
@pytest.mark.parametrize("pattern", ["long episodes", "one-step episodes", "an env stops"])
def test_memory_stays_flat(storage, pattern, tmp_path):
    options = {"compress": storage == "compressed", "directory": tmp_path if storage == "disk" else None}
    buffer = make(400, 2, picture(512), **options)
    rng = np.random.default_rng(0)
    sizes = []
    obs = np.zeros((2, 512), np.uint8)
    for t in range(8_000):
        next_obs = rng.integers(256, size=(2, 512), dtype=np.uint8)
        is_short = pattern == "one-step episodes"
        buffer.add(obs, next_obs, [0, 0], [0, 0], [is_short] * 2, mask=[True, pattern != "an env stops" or t < 100])
        obs = next_obs[::-1] if is_short else next_obs
        if t % 400 == 399:
            sizes.append(buffer.nbytes + sum(file.stat().st_size for file in tmp_path.glob("*/*")))
    assert max(sizes[2:]) < 1.15 * min(sizes[2:]) < 1.5 * 400 * (512 * (1 + is_short) + 50)


def fill(buffer, count, seed=0):
    frames = np.random.default_rng(seed).integers(256, size=(count + 1, 1000), dtype=np.uint8)
    for t in range(count):
        buffer.add(frames[t], frames[t + 1], 0, 0, False)
    return frames


def test_buffers_share_a_directory_and_clean_up(tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    first, second = (make(500, space=picture(1000), directory=tmp_path) for _ in range(2))
    frames = fill(first, 500, seed=1), fill(second, 500, seed=2)
    assert_same(everything(first).observations, frames[0][:-1])
    assert first.nbytes < 100_000 < 480_000 < first.stats()["disk_bytes"]
    first.reset()
    del first
    gc.collect()
    assert len(os.listdir(tmp_path)) == 2
    assert_same(everything(second).observations, frames[1][:-1])
    del second
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_a_damaged_working_file_is_an_error(tmp_path):
    buffer = make(500, space=picture(1000), directory=tmp_path)
    fill(buffer, 500)
    next(tmp_path.glob("*/*.frames")).write_bytes(b"")
    with pytest.raises(OSError, match="cut short"):
        everything(buffer)


@rlimits_only
def test_running_out_of_disk_or_memory_leaves_the_buffer_usable(tmp_path):
    program = """
        import io, resource, sys
        import numpy as np, psutil, pytest
        from gymnasium import spaces
        from helpers import assert_same, everything, make

        frames = np.random.default_rng(0).integers(256, size=(5_000, 30_000), dtype=np.uint8)
        space, unlimited = spaces.Box(0, 255, (30_000,), np.uint8), (resource.RLIM_INFINITY,) * 2

        def add_until_it_fails(buffer, limit, value, error, message):
            resource.setrlimit(limit, (value, resource.RLIM_INFINITY))
            with pytest.raises(error, match=message):
                for t in range(4_000):
                    buffer.add(frames[t], frames[t + 1], 0, 1, False)
            with pytest.raises(error):
                buffer.add_rollout(frames[:-1], frames[1:], *np.zeros((4, 4_999))) if error is MemoryError else (
                    buffer.add(frames[t], frames[t + 1], 0, 1, False))
            resource.setrlimit(limit, unlimited)
            assert buffer.n_transitions == t > 0
            buffer.add(frames[t], frames[t + 1], 0, 1, False)
            buffer.save(file := io.BytesIO())
            batch = everything(buffer.load(io.BytesIO(file.getvalue())))
            assert_same(batch.observations, frames[: t + 1])
            assert batch.rewards.flatten().tolist() == [2] * t + [1]

        buffer = make(5_000, space=space, n_steps=2, gamma=1)
        cap = psutil.Process().memory_info().vms + 20_000_000
        add_until_it_fails(buffer, resource.RLIMIT_AS, cap, MemoryError, None)
        buffer = make(5_000, space=space, n_steps=2, gamma=1, directory=sys.argv[1])
        add_until_it_fails(buffer, resource.RLIMIT_FSIZE, 1_000_000, OSError, "free some space")
    """
    succeeds(python(program, tmp_path))


@rlimits_only
def test_it_fills_the_memory_that_it_was_promised():
    """Growing by copying would need room for the rows twice over."""
    program = """
        import resource
        import numpy as np, psutil
        from gymnasium import spaces
        from helpers import make, rollout

        room, notes = 250_000_000, np.ones((500, 1024), np.float32)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))
        buffer = make(50_000, prioritization="proportional", extras={"note": spaces.Box(0, 1, (1024,))})
        for start in range(0, 51_000, 500):
            buffer.add_rollout(*rollout(500, start), extras={"note": notes})
        assert buffer.full and buffer.nbytes > 0.8 * room
    """
    succeeds(python(program))


@pytest.mark.parametrize("compress", [True, False])
def test_idle_writers_keep_no_open_chunks(compress):
    names = list(map(str, range(40)))
    rng = np.random.default_rng(0)
    buffer = make(100_000, 16, picture(4, 84, 84), frame_stack=4, compress=compress, streams=names)
    obs = np.zeros((16, 4, 84, 84), np.uint8)
    for t in range(200):
        if t % 2 == 0:
            streams = rng.choice(names, 16).tolist()
        buffer.add(obs, obs, [0] * 16, 0, t % 2, stream=streams)
    file = io.BytesIO()
    buffer.save(file)
    for one in (buffer, buffer.load(io.BytesIO(file.getvalue()))):
        assert one.nbytes < 16 * 200_000 + 3200 * (400 if compress else 3 * 7056)


@pytest.mark.parametrize(("episode", "options"), [(1, {}), (999, {"compress": True})])
def test_it_warns_as_soon_as_the_data_shows_that_it_will_not_fit(episode, options, monkeypatch):
    monkeypatch.setattr("sb3_per._store.footprint.available_memory", lambda: 10**9)
    buffer = make(40_000 if episode == 1 else 400_000, space=picture(4, 84, 84), frame_stack=4, **options)
    frames = np.random.default_rng(0).integers(256, size=(2_000, 84, 84), dtype=np.uint8)
    with pytest.warns(UserWarning, match=r"about [12]\.\d GB of memory more, judging") as caught:  # noqa: PT031
        for t in range(400):
            at = t * 5 if episode == 1 else t
            buffer.add(frames[at : at + 4], frames[at + 1 : at + 5], 0, 0, episode == 1)
    assert len(caught) == 1
