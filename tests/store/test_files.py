import copy
import errno
import io
import json
import os
import pickle
import shutil
import struct
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    LINE,
    PROCESSES,
    WINDOWS,
    add,
    assert_same,
    everything,
    flat,
    make,
    rollout,
    set_home,
    with_priorities,
)

from sb3_per import MultiStreamReplayBuffer, PrioritizedReplayBuffer, SumTreeReplayBuffer

DATA = Path(__file__).parents[1] / "data"
RICH_SPACE = spaces.Dict(image=spaces.Box(0, 255, (2, 24, 24), np.uint8), t=spaces.Discrete(99))
load = SumTreeReplayBuffer.load


def frame_stack(t, env):
    stack = np.zeros((2, 24, 24), np.uint8)
    for place in range(2):
        stack[place, (t + place) % 24, env] = 200
    return stack


def add_rich_step(buffer, t):
    obs, next_obs = ({"image": [frame_stack(u, 0), frame_stack(u, 1)], "t": [u, u]} for u in (t, t + 1))
    infos = [{"next_goal": [t, env], "TimeLimit.truncated": env == 1 and t == 31} for env in range(2)]
    buffer.add(obs, next_obs, [[t / 64], [0]], [t % 5 == 0, -t], [t == 20, t == 31], infos, errors=[t, t % 3])


def rich_buffer():
    """Uses every part of the format. tests/data holds what the first release saved of it."""
    buffer = PrioritizedReplayBuffer(
        30,
        RICH_SPACE,
        spaces.Box(-1, 1, (1,)),
        "cpu",
        2,
        prioritization="rank",
        alpha=(0.7, 0.2),
        beta=(0.5, 1, 10),
        n_steps=3,
        gamma=0.9,
        frame_stack={"image": 2},
        compress=True,
        rewarded_share=0.4,
        streams={"a": {"envs": [0]}, "b": {"envs": [1], "size": 25, "share": 0.3}, "empty": {"size": 5}},
        extras={"next_goal": spaces.MultiDiscrete([99, 2])},
        seed=7,
    )
    for t in range(40):
        add_rich_step(buffer, t)
    buffer.set_progress(0.5)
    buffer.sample(4)
    return buffer


def saved(buffer):
    file = io.BytesIO()
    buffer.save(file)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["sb3per", "pkl"])
def test_files_of_version_1_open_whole(kind):
    path = DATA / f"version-1.{kind}"
    loaded = load(path) if kind == "sb3per" else pickle.loads(path.read_bytes())
    original = rich_buffer()
    assert type(loaded) is PrioritizedReplayBuffer
    assert (loaded.alpha, loaded.beta) == pytest.approx((0.45, 0.55))
    assert everything(loaded, "a").observations["t"].flatten().tolist() == list(range(10, 40))
    for buffer in (loaded, original):
        add_rich_step(buffer, 40)  # goes on with the open episodes
    indices = original.stored_indices()
    assert_same(loaded.get_priorities(indices), original.get_priorities(indices))
    assert_same((everything(loaded), loaded.sample(16)), (everything(original), original.sample(16)))


def test_the_next_batches_are_the_originals_while_ranks_lag():
    rng = np.random.default_rng(0)
    original = with_priorities(rng.random(20_000), prioritization="rank")
    original.update_priorities(original.sample(900).indices, rng.random(900))
    loaded = load(io.BytesIO(saved(original)), "cpu")
    for errors in rng.random((9, 900)):
        batches = original.sample(900), loaded.sample(900)
        assert_same(*batches)
        for buffer in (original, loaded):
            buffer.update_priorities(batches[0].indices, errors)


def test_load_replaces_device_and_options(tmp_path):
    original = make(7, beta=(0, 1), n_steps=2, gamma=1)
    for t in range(9):
        add(original, t, 1)
    original.set_progress(0.25)
    original.save(tmp_path / "new folder" / "name")
    assert os.listdir(tmp_path / "new folder") == ["name"]
    loaded = load(tmp_path / "new folder" / "name", "meta", n_envs=3, alpha=lambda left: left, directory=tmp_path)
    assert (loaded.device.type, loaded.alpha, loaded.beta) == ("meta", 0.25, 0.75)
    loaded.device = original.device
    add(loaded, 9, 1)
    assert loaded.stored_indices().tolist() == list(range(5, 12))
    assert flat(everything(loaded).rewards) == [2, 2, 2, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="device"):
        load(io.BytesIO(saved(original)), "gpu")
    with pytest.raises(TypeError, match="cannot replace 'compress'"):
        load(io.BytesIO(saved(original)), compress=True)


def test_streams_by_env_cannot_change_n_envs():
    with pytest.raises(ValueError, match="add_from"):
        load(io.BytesIO(saved(make(n_envs=2, cls=MultiStreamReplayBuffer))), n_envs=3)


@pytest.mark.parametrize("how", ["file", "pickle"])
def test_a_saved_directory_is_used_only_if_it_exists(tmp_path, how):
    buffer = make(5000, directory=tmp_path / "scratch" / "work")
    buffer.add_rollout(*rollout(5000))
    expected = everything(buffer)
    data = saved(buffer) if how == "file" else pickle.dumps(buffer)

    def opened():
        return load(io.BytesIO(data), "cpu") if how == "file" else pickle.loads(data)

    assert "disk_bytes" in opened().stats()
    del buffer
    shutil.rmtree(tmp_path / "scratch")
    with pytest.warns(UserWarning, match="does not exist here.*into memory"):
        loaded = opened()
    assert os.listdir(tmp_path) == []
    assert_same(everything(loaded), expected)
    assert "disk_bytes" in load(io.BytesIO(saved(loaded)), directory=tmp_path / "chosen").stats()


def test_a_function_that_is_given_back_goes_on_where_it_was():
    buffer = with_priorities(np.arange(300), prioritization="rank", alpha=lambda left: left)
    buffer.sample(1)
    buffer.update_priorities([0, 1], [999, 998])
    buffer.set_progress(0.995)  # too small a move to be made
    with pytest.warns(UserWarning, match="alpha is a function"):
        loaded = load(io.BytesIO(saved(buffer)), "cpu", **buffer._store.functions())
    assert_same(loaded.sample(99), buffer.sample(99))
    loaded.set_progress(0.5)
    assert loaded.alpha == 0.5


def test_a_function_is_saved_as_its_value_but_copied_as_it_is():
    buffer = make(beta=lambda left: 1 - left)
    buffer.set_progress(0.75)
    with pytest.warns(UserWarning, match="beta is a function"):
        loaded = load(io.BytesIO(saved(buffer)))
    copied = copy.deepcopy(buffer)
    for one in (loaded, copied):
        one.set_progress(0)
    assert (buffer.beta, loaded.beta, copied.beta) == (0.25, 0.25, 1)


class Counting(PrioritizedReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.count = 0


def test_subclasses():
    buffer = make(cls=Counting)
    buffer.count = 5
    add(buffer, 0)
    pickled = pickle.loads(pickle.dumps(buffer))
    loaded = load(io.BytesIO(saved(buffer)))
    assert (type(pickled), pickled.count, type(loaded), loaded.count, loaded.buffer_size) == (
        Counting,
        5,
        Counting,
        0,
        100,
    )
    header, *rest = blocks_of(saved(buffer))
    assert (
        type(load(assemble([header.replace(b"test_files.Counting", b"os.system"), *rest]))) is PrioritizedReplayBuffer
    )


class WithBonus(PrioritizedReplayBuffer):
    def __init__(self, buffer_size, *args, bonus, **kwargs):
        super().__init__(buffer_size, *args, **kwargs)
        self.bonuses = np.full(buffer_size, bonus)


def test_load_hands_unknown_options_to_the_constructor():
    data = saved(make(cls=WithBonus, bonus=5.0))
    loaded = load(io.BytesIO(data), bonus=7.0, beta=0.25)
    assert (loaded.bonuses.tolist(), loaded.beta) == ([7.0] * 100, 0.25)
    with pytest.raises(TypeError, match=r"WithBonus, whose constructor could not run.*bonus.*load\(\)"):
        load(io.BytesIO(data))
    with pytest.raises(TypeError, match="cannot replace 'bonus'"):
        load(io.BytesIO(saved(make())), bonus=1)


class Fixed(PrioritizedReplayBuffer):
    def __init__(self):
        super().__init__(9, LINE, spaces.Discrete(4))


def test_a_class_whose_constructor_no_argument_could_satisfy_still_opens():
    buffer = Fixed()
    add(buffer, 0)
    with pytest.warns(UserWarning, match="Fixed does not take SB3's arguments"):
        loaded = load(io.BytesIO(saved(buffer)))
    assert (type(loaded), loaded.n_transitions) == (Fixed, 1)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_home(monkeypatch, tmp_path / "home")
    make(directory="~/work").save("~/b")
    assert (os.listdir(tmp_path), load("~/b").n_transitions) == (["home"], 0)


def test_a_rename_that_a_scanner_blocks_is_tried_again(tmp_path, monkeypatch):
    failures = [PermissionError()] * 2
    replace = os.replace

    def blocked(*paths):
        if failures:
            raise failures.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", blocked)
    make().save(tmp_path / "b")
    assert (failures, os.listdir(tmp_path)) == ([], ["b"])


def test_a_pickle_holds_the_file_format():
    data = pickle.dumps(rich_buffer())
    assert saved(rich_buffer()) in data


def blocks_of(data):
    blocks = []
    at = 12
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        blocks.append(data[at + 8 : at + 8 + length])
        at += 8 + length + 4
    return blocks


def assemble(blocks):
    """A file with valid checksums, written from docs/file-format.md."""
    data = b"\x89SB3PER\n" + struct.pack("<I", 1)
    checksum = zlib.crc32(data)
    for block in blocks:
        framed = struct.pack("<Q", len(block)) + block
        checksum = zlib.crc32(framed, checksum)
        data += framed + struct.pack("<I", checksum)
    return io.BytesIO(data)


def test_foreign_newer_cut_and_altered_files():
    data = saved(rich_buffer())
    rng = np.random.default_rng(0)
    cases = [(b"PK\x03\x04" * 9, "not a replay buffer"), (pickle.dumps(LINE), "load_replay_buffer")]
    cases += [(data[:8] + b"\x02" + data[9:], "upgrade"), (data + b"\0", "after its end")]
    cases += [(data[:at], "cut short") for at in (0, 5, 12, len(data) - 1, *rng.integers(len(data), size=50))]
    cases += [
        (data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :], "damaged") for at in rng.integers(12, len(data), 200)
    ]
    for bad, message in cases:
        with pytest.raises(ValueError, match=message):
            load(io.BytesIO(bad))


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_with_valid_checksums_are_refused_or_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a fuzzed option may name a directory
    original = blocks_of(saved(rich_buffer()))
    rng = np.random.default_rng(0)
    refused = 0
    junk = [-1, 0, 1, 3, 2**31 - 1, 2**46, 2**47, 2**63, 1e308, float("nan"), "x", None, [], {}, True]
    rounds = int(os.environ.get("SB3_PER_EXAMPLES", "150")) * 10
    for _ in range(rounds):
        blocks = list(original)
        which = rng.integers(len(original)) * (rng.random() < 0.6)
        if which == 0:
            header = json.loads(blocks[0])
            found = list(places(header))
            tree, key = found[rng.integers(len(found))]
            tree[key] = junk[rng.integers(len(junk))]
            blocks[0] = json.dumps(header).encode()
        else:
            block = bytearray(blocks[which])
            for at in rng.integers(len(block), size=rng.integers(1, 4)):
                block[at] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)])
            blocks[which] = bytes(block)[: None if rng.random() < 0.9 else rng.integers(len(block))]
        try:
            buffer = load(assemble(blocks), "cpu")
        except ValueError as error:
            refused += "damaged" in str(error)
            continue
        everything(buffer)
        buffer.sample(8)
        buffer.sample_sequences(4, 5)
        buffer.stats()
        if buffer.observation_space == RICH_SPACE and buffer.n_envs == 2 and "next_goal" in everything(buffer).extras:
            try:
                for t in range(40, 75):
                    add_rich_step(buffer, t)
            except ValueError:  # the fuzzing changed routes or shapes
                continue
            assert_same(everything(load(io.BytesIO(saved(buffer)), "cpu")), everything(buffer))
    assert rounds / 3 < refused < rounds


def test_a_failed_save_keeps_the_previous_file(tmp_path, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    buffer = make(5000, directory=work)
    buffer.add_rollout(*rollout(5000))
    buffer.save(tmp_path / "saved")
    for path in work.glob("*/*.frames"):
        path.unlink()
    with pytest.raises(FileNotFoundError):
        buffer.save(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"]
    assert load(tmp_path / "saved", directory=None).n_transitions == 5000


def save_again_and_again(buffer, path, has_begun):
    has_begun.release()
    for _ in range(10_000):
        buffer.save(path)


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_file(tmp_path):
    buffer = make(50_000)
    path = tmp_path / "saved"
    interrupted = 0
    buffer.add_rollout(*rollout(50_000))
    start = time.perf_counter()
    buffer.save(path)
    for delay in np.linspace(0, 2 * (time.perf_counter() - start), 5 if WINDOWS else 20):  # spawning is slow
        has_begun = PROCESSES.Semaphore(0)
        child = PROCESSES.Process(target=save_again_and_again, args=(buffer, path, has_begun))
        child.start()
        has_begun.acquire()
        time.sleep(0.01 + delay)
        child.kill()
        child.join()
        interrupted += len(os.listdir(tmp_path)) > 1
        assert_same(everything(load(path, "cpu")), everything(buffer))
    buffer.save(path)
    assert interrupted
    assert os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_in_a_terminal_only(is_terminal, monkeypatch):
    buffer = make()
    screen = io.StringIO()
    add(buffer, 0)
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("sb3_per._util.progress._DELAY_SECONDS", 0)
    make().add_from(load(io.BytesIO(saved(buffer))))
    assert [verb in screen.getvalue() for verb in ("Saving", "Loading", "Adding")] == [is_terminal] * 3


@pytest.mark.skipif(WINDOWS, reason="imitates macOS with fcntl, which Windows lacks")
def test_on_macos_a_save_also_empties_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    failure = None
    path = tmp_path / "saved"

    def fcntl(descriptor, command):
        calls.append((command, os.path.isdir(descriptor), path.exists()))
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr("sb3_per._util.atomic.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", fcntl)
    make().save(path)
    assert calls == [(51, False, False), (51, True, True)]  # the file before it gets its name, then the folder
    failure = errno.ENOTSUP
    with_priorities([1]).save(path)
    failure = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        make().save(path)
    assert load(path).n_transitions == 1
