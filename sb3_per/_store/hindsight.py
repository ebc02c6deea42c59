"""Relabelling, the step between drawing a batch and reading it.

The paper is "Hindsight Experience Replay" (Andrychowicz et al. 2017).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_per._core import Ending, Strategy, Transitions
from sb3_per._store import reading
from sb3_per._store.goals import ACHIEVED, DESIRED, RELABELLED, GoalFunction, Goals
from sb3_per._store.reading import Arrays, Normalize
from sb3_per._store.store import Store
from sb3_per._util import checks

_LARGEST_FLOAT32 = np.finfo(np.float32).max
# The most that is examined in one call of compute_reward.
_EXAMINED_BYTES = 2**22
_EXAMINED_STEPS = 2**14


class _Question(NamedTuple):
    """Steps, and the goals that they are judged by."""

    steps: Transitions
    achieved: np.ndarray
    desired: np.ndarray

    def at_goal(self) -> _Question:
        """Ask about the same steps as if each had reached its goal, which gives the reward for success."""
        return _Question(self.steps, self.desired, self.desired)


def read_relabelled(store: Store, drawn: Transitions, compute_reward: GoalFunction, normalize: Normalize) -> Arrays:
    """Read a batch in the order of ``ReplaySamples``, with new goals in some of its rows. The caller holds the lock.

    Each row is a window of up to ``n_steps``. The windows are unfolded into single steps, the steps with a new goal
    are judged again, and their rewards are folded into returns.
    """
    options = store.options
    goals = store.blueprint.goals
    assert goals is not None
    achieved_key = _key_number(store, ACHIEVED)
    strategy = Strategy[goals.goal_selection_strategy.upper()]
    is_relabelled, goal_steps = store.choose_goals(drawn, strategy, goals.her_ratio)
    relabelled_rows = is_relabelled.nonzero()[0]
    new_goals = goal_steps.observation(achieved_key, True)  # one for each of those rows

    steps, row_of_step = drawn.unfold(options.n_steps)
    rewards = steps.rewards()
    dones = steps.dones()
    if len(relabelled_rows):
        keeps_dones = goals.compute_terminated is None and not _ends_at_goal(store, compute_reward)
        changed = is_relabelled[row_of_step].nonzero()[0]
        # Both branches copy the goals, since the user's function may change them.
        if len(changed) == len(relabelled_rows):
            desired = new_goals.copy()
        else:
            desired = new_goals[relabelled_rows.searchsorted(row_of_step[changed])]
        judged = steps.take(changed)
        question = _Question(judged, judged.observation(achieved_key, True), desired)
        if keeps_dones:
            rewards[changed, 0] = _ask(store, "compute_reward", compute_reward, [question])[0]
        else:
            rewards[changed, 0], dones[changed, 0] = _rewards_and_dones(store, goals, compute_reward, question)
    if normalize is not None:
        rewards = normalize(rewards).astype(np.float32)

    first_step = None
    if options.one_step:
        firsts = row_of_step.searchsorted(np.arange(len(drawn)))
        first_step = (rewards[firsts], dones[firsts])
    ends, returns, last_dones, discounts = steps.fold(row_of_step, rewards, dones, store.gamma())
    batch_discounts = None if options.n_steps == 1 else discounts
    batch = reading.read_windows(drawn, ends, returns, last_dones, batch_discounts, first_step, options.extras)

    obs, _, next_obs, *_, extras, one_step = batch
    observations = [obs, next_obs]
    extras[RELABELLED] = is_relabelled.copy()
    if one_step is not None:
        _, one_step_next_obs, _, one_step_extras = one_step
        observations.append(one_step_next_obs)
        one_step_extras[RELABELLED] = is_relabelled.copy()
    for observation in observations:
        observation[DESIRED][relabelled_rows] = new_goals
        store.shifts.apply(observation)  # only now, since a goal may be an image
    return batch


def _key_number(store: Store, key: str) -> int:
    assert store.layout.keys is not None
    return store.layout.keys.index(key)


def _ends_at_goal(store: Store, compute_reward: GoalFunction) -> bool:
    """Return whether the env has terminated at its goal, and has never gone on from there."""
    evidence = store.goal_evidence
    if evidence.has_gone_on_there:
        return False
    # Only a terminal step can show it, so an env that never terminates is never asked.
    for number, unexamined in store.unexamined_with_terminals():
        _examine(store, compute_reward, unexamined)
        evidence.examined[number] = unexamined.stop
    return evidence.ends_at_goal


def _examine(store: Store, compute_reward: GoalFunction, indices: range) -> None:
    """Note what the env did where these steps reached their own goal."""
    evidence = store.goal_evidence
    achieved_key = _key_number(store, ACHIEVED)
    desired_key = _key_number(store, DESIRED)
    goal_bytes = max(store.layout.observations[desired_key].nbytes, 1)
    block_size = min(_EXAMINED_BYTES // goal_bytes + 1, _EXAMINED_STEPS)
    for start in range(indices.start, indices.stop, block_size):
        stop = min(start + block_size, indices.stop)
        with store.locating(np.arange(start, stop, dtype=np.int64)) as steps:
            question = _Question(steps, steps.observation(achieved_key, True), steps.observation(desired_key, False))
            rewards, success_rewards = _ask(store, "compute_reward", compute_reward, [question, question.at_goal()])
            _, _, endings = steps.episodes()
        endings_at_goal = endings[rewards == success_rewards].tolist()
        evidence.has_ended_there |= Ending.TERMINATED in endings_at_goal
        evidence.has_gone_on_there |= Ending.GOES_ON in endings_at_goal
        if evidence.has_gone_on_there:
            return


def _rewards_and_dones(
    store: Store, goals: Goals, compute_reward: GoalFunction, new: _Question
) -> tuple[np.ndarray, np.ndarray]:
    """Judge steps by their new goals.

    A step is terminal if it reaches its new goal, or if it was terminal without reaching its old one.
    """
    terminal = new.steps.dones()[:, 0].nonzero()[0]
    terminal_steps = new.steps.take(terminal)
    old_goals = terminal_steps.observation(_key_number(store, DESIRED), False)
    old = _Question(terminal_steps, new.achieved[terminal], old_goals)
    if callable(goals.compute_terminated):
        reached_new, reached_old = _ask(store, "compute_terminated", goals.compute_terminated, [new, old])
        (rewards,) = _ask(store, "compute_reward", compute_reward, [new])
    else:
        answers = _ask(store, "compute_reward", compute_reward, [new, old, new.at_goal(), old.at_goal()])
        rewards, old_rewards, success_rewards, old_success_rewards = answers
        reached_new = rewards == success_rewards
        reached_old = old_rewards == old_success_rewards
    dones = reached_new != 0
    dones[terminal] |= reached_old == 0
    return rewards, dones


def _ask(store: Store, name: str, function: GoalFunction, questions: Sequence[_Question]) -> list[np.ndarray]:
    """Return the function's answers to each question. It is called once, since the env may live in another process."""
    if len(questions) == 1:
        _, achieved, desired = questions[0]
    else:
        achieved = np.concatenate([question.achieved for question in questions])
        desired = np.concatenate([question.desired for question in questions])
    count = len(achieved)
    if store.infos is None:
        returned = function(achieved, desired, [{} for _ in range(count)])
    else:
        infos = np.concatenate([store.infos.copies(question.steps) for question in questions])
        returned = function(achieved, desired, infos)

    answers = checks.numeric_array(f"the result of {name}", returned)
    if answers.shape not in ((count,), (count, 1)) and not (count == 1 and answers.ndim == 0):
        raise ValueError(
            f"{name} must return one value for each of the {count} rows that it is given, got shape {answers.shape}: "
            "it must work on batches, as np.linalg.norm(achieved - desired, axis=-1) does"
        )
    answers = answers.reshape(count)
    if not np.abs(answers).max() <= _LARGEST_FLOAT32:  # written so that NaN is refused too
        is_finite = np.abs(answers) <= _LARGEST_FLOAT32
        raise ValueError(f"{name} must return finite values, got {answers[~is_finite][0]}")
    if len(questions) == 1:
        return [answers]
    return np.split(answers, np.cumsum([len(question.steps) for question in questions[:-1]]))
