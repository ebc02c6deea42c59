"""`random_shift`, against padding and cropping."""

import copy
import io
import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, everything, make
from scipy.stats import chisquare

from sb3_per import HindsightReplayBuffer, SumTreeReplayBuffer

MOST = 2
MOVES = list(itertools.product(range(-MOST, MOST + 1), repeat=2))


def image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def moved(image, move, sides):
    for axis, distance in zip(sides, move, strict=True):
        image = image.take(np.arange(image.shape[axis]) - distance, axis, mode="clip")
    return image


def moves_of(shifted, originals, sides=(-2, -1)):
    """For each row, the move that gives it from its original. There must be one."""
    return [
        next(move for move in MOVES if np.array_equal(image, moved(original, move, sides)))
        for image, original in zip(shifted.numpy(), originals.numpy(), strict=True)
    ]


def filled(frame=(3, 7, 9), axis=0, depth=1, keys=(), **options):
    rng = np.random.default_rng(0)
    frames = list(rng.integers(256, size=(40 + depth, *frame), dtype=np.uint8))
    obs = np.array([np.concatenate(frames[t : t + depth], axis) for t in range(41)])
    space = image_space(*obs.shape[1:])
    before = obs[:-1]
    after = obs[1:]
    if keys:
        space = spaces.Dict({**dict.fromkeys(keys, space), "board": spaces.Box(0, 254, obs.shape[1:], np.uint8)})
        before, after = ({**dict.fromkeys(keys, part), "board": part // 2} for part in (before, after))
    cls = options.pop("cls", SumTreeReplayBuffer)
    options = {"random_shift": MOST, "seed": 0, **options}
    buffer = cls(40, space, spaces.Discrete(2), device="cpu", frame_stack=depth, gamma=0.5, **options)
    buffer.add_rollout(before, after, np.zeros(40, int), np.ones(40), np.arange(40) % 9 == 8, np.zeros(40, bool))
    return buffer


@pytest.mark.parametrize(
    ("frame", "axis", "depth", "sides"),
    [
        ((3, 7, 9), 0, 1, (1, 2)),
        ((7, 9, 3), 0, 1, (0, 1)),
        ((1, 7, 9), 0, 4, (1, 2)),
        ((7, 9, 1), 2, 4, (0, 1)),
        ((11, 10, 3), 2, 3, (0, 1)),
        ((1, 7, 9, 3), 0, 2, (1, 2)),
        ((1, 4, 9), 1, 2, (1, 2)),
        ((1, 2, 1), 0, 1, (1, 2)),
        ((20, 10, 12), 0, 1, (0, 1)),
    ],
)
def test_each_image_is_a_crop_of_its_padded_self_however_it_is_stored(frame, axis, depth, sides, tmp_path):
    build = lambda **options: filled(frame, axis, depth, n_steps=3, one_step=True, **options)  # noqa: E731
    buffer = build()
    batch = buffer.sample(20)
    plain = buffer.get(batch.indices)
    assert_same(plain, build(random_shift=0).sample(20))
    for part in (lambda one: one.observations, lambda one: one.next_observations, lambda one: one.one_step[1]):
        assert len(set(moves_of(part(batch), part(plain), sides))) > 1
    for storage in ({"compress": True}, {"directory": tmp_path}):
        assert_same(build(**storage).sample(20), batch)


def test_an_image_that_sb3_has_transposed_moves_along_its_sides():
    buffer = filled((12, 20, 10))
    buffer._store.shifts.note_transposed([None])
    batch = buffer.sample(20)
    assert len(set(moves_of(batch.observations, buffer.get(batch.indices).observations))) > 1


def test_moves_are_uniform_and_independent():
    buffer = filled((1, 5, 5), keys=("left", "right"))
    batch = buffer.sample(300)
    plain = buffer.get(batch.indices)
    assert_same(batch.observations["board"], plain.observations["board"])
    moves = [
        [MOVES.index(move) for move in moves_of(batch[field][key], plain[field][key])]
        for field, key in [(0, "left"), (2, "left"), (0, "right")]
    ]
    assert chisquare(np.bincount(np.ravel(moves), minlength=len(MOVES))).pvalue > 0.001
    assert all(np.equal(moves[0], others).mean() < 0.1 for others in moves[1:])


@pytest.mark.parametrize("compress", [False, True])
def test_a_sequence_moves_as_a_whole(compress):
    batch = filled((1, 7, 9), depth=2, compress=compress).sample_sequences(20, 4)
    plain = filled((1, 7, 9), depth=2, random_shift=0).sample_sequences(20, 4)
    moves = moves_of(batch.observations, plain.observations)
    assert moves == moves_of(batch.next_observations, plain.next_observations)
    assert len(set(moves)) > 5
    assert not batch.mask.all()


def test_rows_that_were_read_move_by_group():
    buffer = filled()
    groups = np.arange(40) // 5
    obs = everything(buffer).observations
    shifted = obs.clone()
    buffer._store.shifts.apply(shifted.numpy(), groups)
    moves = moves_of(shifted, obs)
    assert len(set(zip(groups, moves, strict=True))) == 8
    assert len(set(moves)) > 3


class Doubling(SumTreeReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        batch = super()._get_samples(batch_inds, env)
        return batch._replace(rewards=2 * batch.rewards)


def test_an_override_gets_shifted_images():
    assert_same(filled(cls=Doubling).sample(9).observations, filled().sample(9).observations)


def test_new_goals_are_shifted_and_rewards_see_the_originals():
    options = {
        "keys": ("observation", "achieved_goal", "desired_goal"),
        "cls": HindsightReplayBuffer,
        "compute_reward": lambda achieved, desired, _: (achieved == desired).all(axis=(1, 2, 3)),
    }
    batch = filled(**options).sample(30)
    plain = filled(**options, random_shift=0).sample(30)
    assert_same(batch.rewards, plain.rewards)
    for field, key in itertools.product((0, 2), options["keys"]):
        assert len(set(moves_of(batch[field][key], plain[field][key]))) > 9


def test_copies_go_on_with_the_same_shifts():
    buffer = filled(seed=None)
    buffer.sample(3)
    file = io.BytesIO()
    buffer.save(file)
    loaded = SumTreeReplayBuffer.load(io.BytesIO(file.getvalue()), "cpu")
    copies = [loaded, pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)]
    expected = buffer.sample(9)
    for one in copies:
        assert_same(one.sample(9), expected)


@pytest.mark.parametrize("space", [spaces.Box(0, 255, (3, 8, 8)), image_space(128), spaces.Discrete(3)])
def test_it_needs_an_image(space):
    with pytest.raises(ValueError, match="random_shift=4 needs images"):
        make(space=space, random_shift=4)
