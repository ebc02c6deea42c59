"""Relabelling (Andrychowicz et al. 2017): the step between drawing a batch and reading it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_per._core import Ending, Strategy, Transitions
from sb3_per._store import reading
from sb3_per._store.goals import ACHIEVED, DESIRED, RELABELLED, GoalFunction, Goals
from sb3_per._store.reading import Arrays, Normalize
from sb3_per._store.store import Store
from sb3_per._util import checks

_LARGEST_FLOAT32 = np.finfo(np.float32).max
_EXAMINED_BYTES = 2**22  # of goals, in one call of compute_reward
_EXAMINED_STEPS = 2**14


class _Question(NamedTuple):
    """Steps, and the goals that they are judged by."""

    steps: Transitions
    achieved: np.ndarray
    desired: np.ndarray


def read_relabelled(store: Store, drawn: Transitions, compute_reward: GoalFunction, normalize: Normalize) -> Arrays:
    """Call with the lock held."""
    options, goals, keys = store.options, store.blueprint.goals, store.layout.keys
    assert goals is not None
    assert keys is not None
    strategy = Strategy[goals.goal_selection_strategy.upper()]
    is_relabelled, goal_steps = store.choose_goals(drawn, strategy, goals.her_ratio)
    new_goals, rows = goal_steps.observation(keys.index(ACHIEVED), True), is_relabelled.nonzero()[0]

    steps, windows = drawn.unfold(options.n_steps)
    rewards, dones = steps.rewards(), steps.dones()
    if len(rows):
        keeps_dones = goals.compute_terminated is None and not _ends_at_goal(store, compute_reward)
        changed = is_relabelled[windows].nonzero()[0]
        judged = steps.take(changed)
        # A copy either way, which the user's function may change.
        desired = new_goals.copy() if len(changed) == len(rows) else new_goals[rows.searchsorted(windows[changed])]
        question = _Question(judged, judged.observation(keys.index(ACHIEVED), True), desired)
        if keeps_dones:
            rewards[changed, 0] = _ask(store, "compute_reward", compute_reward, [question])[0]
        else:
            rewards[changed, 0], dones[changed, 0] = _rewards_and_dones(store, goals, compute_reward, question)
    if normalize is not None:
        rewards = normalize(rewards).astype(np.float32)

    first_step = None
    if options.one_step:
        firsts = windows.searchsorted(np.arange(len(drawn)))
        first_step = rewards[firsts], dones[firsts]
    ends, returns, last_dones, discounts = steps.fold(windows, rewards, dones, store.gamma())
    batch_discounts = None if options.n_steps == 1 else discounts
    batch = reading.read_windows(drawn, ends, returns, last_dones, batch_discounts, first_step, options.extras)
    obs, _, next_obs, *_, extras, one_step = batch
    obs[DESIRED][rows] = new_goals
    store.shifts.apply(obs)  # only now, since a goal may be an image
    for following, marks in [(next_obs, extras), *([] if one_step is None else [one_step[1::2]])]:
        following[DESIRED][rows] = new_goals
        store.shifts.apply(following)
        marks[RELABELLED] = is_relabelled.copy()
    return batch


def _ends_at_goal(store: Store, compute_reward: GoalFunction) -> bool:
    """Whether the env has terminated at its goal, and has never gone on from there."""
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
    keys = store.layout.keys
    assert keys is not None
    goal_bytes = store.layout.observations[keys.index(DESIRED)].nbytes
    size = min(_EXAMINED_BYTES // max(goal_bytes, 1) + 1, _EXAMINED_STEPS)
    for start in range(indices.start, indices.stop, size):
        with store.locating(np.arange(start, min(start + size, indices.stop), dtype=np.int64)) as steps:
            achieved = steps.observation(keys.index(ACHIEVED), True)
            desired = steps.observation(keys.index(DESIRED), False)
            questions = [_Question(steps, achieved, desired), _Question(steps, desired, desired)]
            rewards, best = _ask(store, "compute_reward", compute_reward, questions)
            endings = steps.episodes()[2][rewards == best].tolist()
        evidence.has_ended_there |= Ending.TERMINATED in endings
        evidence.has_gone_on_there |= Ending.GOES_ON in endings
        if evidence.has_gone_on_there:
            return


def _rewards_and_dones(store: Store, goals: Goals, compute_reward: GoalFunction, new: _Question) -> tuple[Any, Any]:
    """A step is terminal if it reaches its new goal, or if it was terminal without reaching its old one."""
    assert store.layout.keys is not None
    terminal = new.steps.dones()[:, 0].nonzero()[0]
    ended = new.steps.take(terminal)
    old = _Question(ended, new.achieved[terminal], ended.observation(store.layout.keys.index(DESIRED), False))
    if callable(goals.compute_terminated):
        reached, had_reached = _ask(store, "compute_terminated", goals.compute_terminated, [new, old])
        (rewards,) = _ask(store, "compute_reward", compute_reward, [new])
    else:
        at_goal = [question._replace(achieved=question.desired) for question in (new, old)]
        rewards, old_rewards, best, old_best = _ask(store, "compute_reward", compute_reward, [new, old, *at_goal])
        reached, had_reached = rewards == best, old_rewards == old_best
    dones = reached != 0
    dones[terminal] |= had_reached == 0
    return rewards, dones


def _ask(store: Store, name: str, function: Callable[..., Any], questions: list[_Question]) -> list[np.ndarray]:
    """All in one call, since the env may live in another process."""
    if len(questions) == 1:
        _, achieved, desired = questions[0]
    else:
        achieved, desired = (np.concatenate(arrays) for arrays in list(zip(*questions, strict=True))[1:])
    count, infos = len(achieved), store.infos
    if infos is None:
        given: Any = [{} for _ in range(count)]
    else:
        given = np.concatenate([infos.copies(*question.steps.identities()[1:]) for question in questions])
    answers = checks.numeric_array(f"the result of {name}", function(achieved, desired, given))
    if answers.shape not in ((count,), (count, 1)) and not (count == 1 and answers.ndim == 0):
        raise ValueError(
            f"{name} must return one value for each of the {count} rows that it is given, got shape {answers.shape}: "
            "it must work on batches, as np.linalg.norm(achieved - desired, axis=-1) does"
        )
    answers = answers.reshape(count)
    if not np.abs(answers).max() <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must return finite values, got {answers[~(np.abs(answers) <= _LARGEST_FLOAT32)][0]}")
    if len(questions) == 1:
        return [answers]
    return np.split(answers, np.cumsum([len(question.steps) for question in questions[:-1]]))
