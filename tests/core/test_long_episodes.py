"""What the core does differently for long episodes gives the same results. benchmarks/scaling.py has the times."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from helpers import add, assert_same, everything, make, rollout

from sb3_per import HindsightReplayBuffer, SumTreeReplayBuffer

IMAGES = spaces.Box(0, 255, (2, 24, 24), np.uint8)
LONG = 91  # steps, of a keeping stream's 100


def reloaded(buffer, **options):
    file = io.BytesIO()
    buffer.save(file)
    file.seek(0)
    return SumTreeReplayBuffer.load(file, "cpu", **options)


def assert_neighbours_follow_the_episodes(buffer):
    episodes = [episode.indices.tolist() for episode in buffer.episodes()]
    for offset in (64, 65, 150, 2**62, -64, -65, -150, -(2**62)):
        expected = []
        for indices in episodes:
            places = range(offset, offset + len(indices))
            expected += [indices[place] if 0 <= place < len(indices) else -1 for place in places]
        assert buffer.neighbours(np.concatenate(episodes), offset).tolist() == expected


def test_far_neighbours_follow_evictions_and_cuts():
    buffer = make(600, n_envs=2)
    for t in range(900):
        add(buffer, t, done=t in (200, 270))
        if t % 110 == 109:
            assert_neighbours_follow_the_episodes(buffer)
    buffer.dones[200, 1] = True
    assert len(list(buffer.episodes())) == 3
    assert_neighbours_follow_the_episodes(buffer)


def stacks(seed, length):
    """The observations of an episode, as stacks of two frames that compress well."""
    frames = np.zeros((length + 2, 24, 24), np.uint8)
    frames[:, 0] = np.random.default_rng(seed).integers(256, size=(length + 2, 24))
    return np.stack([frames[:-1], frames[1:]], axis=1)


def play(buffer, seed, length, score):
    obs = stacks(seed, length)
    is_last = np.arange(length) == length - 1
    buffer.add_rollout(obs[:-1], obs[1:], np.zeros(length, int), is_last * score, is_last, np.zeros(length, bool))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("prioritization", ["proportional", "rank"])
def test_short_episodes_come_and_go_beside_a_long_one(prioritization, compress, on_disk, tmp_path):
    buffer = make(
        space=IMAGES,
        frame_stack=2,
        streams={"recent": {}, "kept": {"size": 100, "keep": "best"}},
        prioritization=prioritization,
        rewarded_share=0.5,
        compress=compress,
        directory=tmp_path if on_disk else None,
    )
    play(buffer, 0, LONG, score=9)
    priorities = np.arange(1, LONG + 1)
    buffer.update_priorities(buffer.stored_indices("kept"), priorities)
    seeds = [0]
    sizes = []
    for seed in range(1, 61):
        before = buffer.stored_indices("kept")
        twin = reloaded(buffer)
        for one in (buffer, twin):
            play(one, seed, 3, score=1)
        after = buffer.stored_indices("kept")
        if seed % 4:
            seeds.append(seed)
            assert after[0] == before[0]
        else:
            seeds = [0]
            assert after.tolist() == list(range(before[-1] + 1, before[-1] + 1 + LONG))
        for held_seed, episode in zip(seeds, buffer.episodes("kept"), strict=True):
            np.testing.assert_array_equal(episode.observations, stacks(held_seed, 3 if held_seed else LONG))
        np.testing.assert_allclose(buffer.get_priorities(after[:LONG]), priorities, atol=1e-5)
        assert_same(buffer.sample(16), twin.sample(16))
        sizes.append(buffer._store._core.streams[1].writer(-2).logs[0].n_blocks)
    assert sizes[-4:] == sizes[4:8]


def test_infos_and_goals_stay_with_a_long_episode():
    point = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def compute_reward(achieved, desired, infos):
        assert [info["reached"] for info in infos] == achieved[:, 0].tolist()
        return desired[:, 0] - achieved[:, 0]

    buffer = HindsightReplayBuffer(
        100,
        spaces.Dict(observation=point, achieved_goal=point, desired_goal=point),
        spaces.Discrete(2),
        device="cpu",
        seed=0,
        compute_reward=compute_reward,
        copy_info_dict=True,
        goal_selection_strategy="final",
        n_sampled_goal=np.inf,
        streams={"recent": {}, "kept": {"size": 100, "keep": "best"}},
    )
    t = 0
    for length in [LONG] + [3] * 9:
        for step in range(length):
            obs, next_obs = (dict.fromkeys(buffer.observation_space, np.float32([[u]])) for u in (t, t + 1))
            info = {"reached": t + 1, "TimeLimit.truncated": step == length - 1}
            buffer.add(obs, next_obs, [0], [1.0], [step == length - 1], [info])
            t += 1
        batch = buffer.sample(200, stream="kept")
        starts = batch.observations["observation"].numpy()[:, 0]
        ends = np.where(starts < LONG, LONG, LONG + (starts - LONG) // 3 * 3 + 3)
        assert batch.observations["desired_goal"].flatten().tolist() == ends.tolist()
    assert len(buffer.stored_indices("kept")) == LONG + 3


def test_an_episode_in_many_pieces_is_offered_with_all_that_was_held_of_it():
    buffer = make(30, streams={"recent": {}, "kept": {"size": 40, "keep": "best"}})
    for start in range(0, 90, 3):
        buffer.add_rollout(*rollout(3, start), actor=1)
        buffer.add_rollout(*rollout(2, 1000 + start), actor=2)
    held = next(episode for episode in buffer.episodes("recent") if episode.observations[0] < 1000)
    last_piece = rollout(20, start=90, rewards=1.0)
    last_piece[4][0] = True  # the rest of this piece evicts most of the episode that its first step ends
    buffer.add_rollout(*last_piece, actor=1)
    kept = list(buffer.episodes("kept"))[-1]
    assert kept.observations[:, 0].tolist() == [*held.observations[1:, 0].tolist(), 91]
    assert len(everything(buffer, "recent").rewards) == 30
