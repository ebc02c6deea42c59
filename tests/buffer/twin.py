"""A replay buffer made of lists: slow, and short enough to be obviously right."""

import copy
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(eq=False)
class Step:
    index: int
    stream: str
    obs: dict
    next_obs: dict
    action: np.ndarray
    reward: float
    terminated: bool
    extras: dict
    priority: float
    info: dict = field(default_factory=dict)
    before: "Step | None" = None
    after: "Step | None" = None


def same_bytes(first, second):
    return all(first[key].tobytes() == second[key].tobytes() for key in first)


class Twin:
    def __init__(self, capacities, shares, prioritization, epsilon, rewarded_share, cap):
        self.capacities, self.shares = capacities, shares
        self.prioritization, self.epsilon, self.rewarded_share = prioritization, epsilon, rewarded_share
        self.cap = np.inf if cap is None else cap
        self.streams = {name: [] for name in capacities}
        self.issued = dict.fromkeys(capacities, 0)
        self.open = {}

    @property
    def steps(self):
        return [step for steps in self.streams.values() for step in steps]

    def priority_of(self, error):
        priority = max(abs(error), self.epsilon) if self.prioritization == "lap" else abs(error) + self.epsilon
        return min(priority, self.cap)

    def add(self, rows):
        """One call's steps, each a dict with its stream, actor, fields, `ended` and `error`."""
        largest = {}
        for name, steps in self.streams.items():
            room = max(self.capacities[name] - sum(row["stream"] == name for row in rows), 0)
            del steps[: max(len(steps) - room, 0)]
            largest[name] = max((step.priority for step in steps), default=min(1.0, self.cap))
        for row in copy.deepcopy(rows):
            name, actor, ended, error = row["stream"], row.pop("actor"), row.pop("ended"), row.pop("error")
            index = list(self.streams).index(name) << 48 | self.issued[name]
            step = Step(index=index, priority=largest[name] if error is None else self.priority_of(error), **row)
            self.issued[name] += 1
            previous = self.open.pop((name, actor), None)
            if previous is not None and same_bytes(previous.next_obs, step.obs):
                previous.after, step.before = step, previous
            if not ended:
                self.open[name, actor] = step
            elif isinstance(actor, int):  # an env
                self.open = {key: one for key, one in self.open.items() if key[1] != actor}
            self.streams[name].append(step)
            del self.streams[name][: -self.capacities[name]]

    def update(self, indices, errors):
        by_index = {step.index: step for step in self.steps}
        for index, error in zip(indices, errors, strict=True):
            if index in by_index:
                by_index[index].priority = self.priority_of(error)

    def truncate(self, step):
        if step.after is not None:
            step.after.before = step.after = None
        self.open = {key: one for key, one in self.open.items() if one is not step}

    def window(self, step, n_steps):
        steps = [step]
        while len(steps) < n_steps and steps[-1].after is not None:
            steps.append(steps[-1].after)
        return steps

    def history(self, step, length):
        steps = [step]
        while len(steps) < length and steps[0].before in self.streams[step.stream]:
            steps.insert(0, steps[0].before)
        return steps

    def episodes(self):
        """Each with whether it is still open."""
        firsts = [step for step in self.steps if len(self.history(step, 2)) == 1]
        return [(steps, steps[-1] in self.open.values()) for steps in (self.window(first, 10**9) for first in firsts)]

    def goal_steps(self, step, strategy):
        """The steps whose achieved goal may become this one's."""
        later = self.window(step, 10**9)
        return {"future": later, "final": later[-1:], "episode": self.history(step, 10**9)[:-1] + later}[strategy]

    def relabelled(self, step, goal, n_steps, reward_for, is_reached):
        """The step's window, as if this had been its goal. Without `is_reached`, its ends stay."""
        window = []
        for one in self.window(step, n_steps):
            achieved, terminated = one.next_obs["achieved_goal"], one.terminated
            if is_reached is not None:
                terminated = is_reached(achieved, goal) or (
                    terminated and not is_reached(achieved, one.obs["desired_goal"])
                )
            obs, next_obs = ({**part, "desired_goal": goal} for part in (one.obs, one.next_obs))
            reward = reward_for(achieved, goal, one.info)
            window.append(replace(one, obs=obs, next_obs=next_obs, reward=reward, terminated=terminated))
            if terminated:
                break
        return window

    def groups(self, name):
        """A stream's non-empty groups, each with its share."""
        steps = self.streams[name]
        rewarded = [step for step in steps if abs(step.reward) > np.float32(0.1)]
        if self.rewarded_share is None or len(rewarded) in (0, len(steps)):
            return [(steps, 1.0)] if steps else []
        return [(rewarded, self.rewarded_share), ([s for s in steps if s not in rewarded], 1 - self.rewarded_share)]

    def chances(self, name, alpha):
        """P(i) within the stream, by index."""
        chances = {}
        for steps, share in self.groups(name):
            p = np.array([step.priority for step in steps])
            if self.prioritization == "rank":
                p = 1 / np.array([(p > one).sum() + ((p == one).sum() + 1) / 2 for one in p])
            masses = np.ones(len(p)) if self.prioritization == "uniform" else p**alpha
            masses = masses if masses.any() else np.ones(len(p))
            chances |= {step.index: share * mass / masses.sum() for step, mass in zip(steps, masses, strict=True)}
        return chances

    def stream_shares(self):
        shares = {name: share for name, share in self.shares.items() if self.streams[name]}
        return {name: share / sum(shares.values()) for name, share in shares.items()}
