"""Each chunk takes the packing that suits it, and gives back the very same frames."""

import io
import struct

import lz4.block
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, everything, make

from sb3_per._buffers.buffer import store_of

UNPACKED, AS_PATCHES, ONE_BY_ONE = range(3)
SIZE = 4_096


def scene(kind, count, seed=0):
    rng, frames = np.random.default_rng(seed), np.full((count, SIZE), 9, np.uint8)
    noisy = {"still": 4, "camera": 2 * SIZE // 3, "noise": SIZE}[kind]
    frames[:, :noisy] = rng.integers(256, size=(count, noisy))
    return frames


def holding(frames, depth=1, capacity=None, **options):
    stacks = np.stack([frames[start : len(frames) - depth + 1 + start] for start in range(depth)], axis=1)
    space, count = spaces.Box(0, 255, stacks.shape[1:], np.uint8), len(stacks) - 1
    buffer = make(capacity or count, space=space, frame_stack=depth, compress=True, **options)
    for step in range(count):
        buffer.add(stacks[step], stacks[step + 1], 0, 0, step == count - 1)
    return buffer, stacks[-buffer.n_transitions - 1 :]


def log_of(buffer):
    return store_of(buffer)._core.streams[0].writer(0).logs[0]


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("on_disk", [False, True])
def test_packings_follow_the_scene_and_lose_nothing(depth, on_disk, tmp_path):
    frames = np.concatenate([scene(kind, 32) for kind in ("noise", "still", "camera", "noise", "camera")])[:-5]
    buffer, stacks = holding(frames, depth, 120, directory=tmp_path if on_disk else None)
    buffer.save(file := io.BytesIO())
    for one in (buffer, buffer.load(io.BytesIO(file.getvalue()))):
        log = log_of(one)
        packings = [log.block(number)[1] for number in range(log.n_blocks)]
        assert packings[-8:] == [AS_PATCHES] * 2 + [ONE_BY_ONE] * 2 + [UNPACKED] * 2 + [ONE_BY_ONE] * 2
        order = np.random.default_rng(0).permutation(120)
        batch = one.get(one.stored_indices()[order])
        assert_same((batch.observations, batch.next_observations), (stacks[:-1][order], stacks[1:][order]))
    one.add(stacks[0], stacks[1], 0, 0, False)  # reopens the last chunk
    assert_same(everything(one).observations, np.concatenate([stacks[1:-1], stacks[:1]]))


def repetitive(rng):
    """Literals and matches of every length and distance that LZ4 writes differently."""
    data = bytearray(rng.bytes(1))
    while len(data) < SIZE:
        data += rng.bytes(rng.choice([0, 1, 14, 15, 16, 17, 270, 271]))
        distance = min(rng.choice([1, 2, 3, 15, 16, 17, 31, 33, 300]), len(data))
        for _ in range(rng.choice([4, 18, 19, 20, 32, 33, 274, 600])):
            data.append(data[-distance])
    return np.frombuffer(data[:SIZE], np.uint8)


def test_whatever_lz4_writes_is_read():
    rng = np.random.default_rng(0)
    buffer, stacks = holding(np.array([repetitive(rng) for _ in range(320)]))
    assert {log_of(buffer).block(number)[1] for number in range(20)} == {ONE_BY_ONE}
    assert_same(everything(buffer).observations, stacks[:-1])


def test_a_damaged_block_is_refused_where_lz4_refuses_it():
    rng, refused = np.random.default_rng(0), 0
    log = log_of(holding(scene("still", 2))[0])
    for _ in range(40):
        intact = lz4.block.compress(repetitive(rng), store_size=False)
        for _ in range(50):
            block = bytearray(intact)
            block[rng.integers(len(block))] = rng.choice([0, 15, 240, 255])
            block = bytes(block[: None if rng.random() < 0.8 else rng.integers(len(block))])
            try:
                log.restore_block(1, ONE_BY_ONE, struct.pack("<II", 8, 8 + len(block)) + block)
            except ValueError:
                refused += 1
            else:
                assert len(lz4.block.decompress(block, SIZE)) == SIZE
    assert 400 < refused < 1_600


@pytest.mark.parametrize(("packing", "table"), [(3, (8, 10)), (2, (4, 10)), (2, (8, 7)), (2, (8, 2**32 - 1)), (2, ())])
def test_a_damaged_table_is_refused(packing, table):
    log = log_of(holding(scene("still", 2))[0])
    with pytest.raises(ValueError, match="damaged"):
        log.restore_block(1, packing, struct.pack(f"<{len(table)}I", *table) + b"\x10\x00")
