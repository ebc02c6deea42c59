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
    def __init__(self, capacities, shares, prioritization, epsilon, rewarded_share, cap, keep):
        self.capacities, self.shares = capacities, shares
        self.prioritization, self.epsilon, self.rewarded_share = prioritization, epsilon, rewarded_share
        self.cap = np.inf if cap is None else cap
        self.streams = {name: [] for name in capacities}
        self.issued = dict.fromkeys(capacities, 0)
        self.open, self.keep = {}, keep
        self.ended, self.offered = [], {name: [] for name in keep}
        self.kept = {name: [] for name in keep}

    @property
    def steps(self):
        return [step for steps in self.streams.values() for step in steps]

    def priority_of(self, error):
        priority = max(abs(error), self.epsilon) if self.prioritization == "lap" else abs(error) + self.epsilon
        return min(priority, self.cap)

    def add(self, rows):
        """One call's steps, each a dict with its stream, actor, fields, `ended` and `error`."""
        if self.keep and len(rows) > 1 and isinstance(rows[0]["actor"], str):  # a rollout
            steps, last = self.streams[rows[0]["stream"]], self.open.get((rows[0]["stream"], rows[0]["actor"]))
            reach = len(steps) - steps.index(self.history(last, 10**9)[0]) if last in steps else 0
            if reach + len(rows) > self.capacities[rows[0]["stream"]]:
                for row in rows:
                    self.add([row])
                return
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
            elif previous is not None:
                self.ended.append(previous)
            if not ended:
                self.open[name, actor] = step
            else:
                self.ended.append(step)
            if ended and isinstance(actor, int):  # an env
                self.ended += [self.open.pop(key) for key in list(self.open) if key[1] == actor]
            self.streams[name].append(step)
            del self.streams[name][: -self.capacities[name]]
        self.offer_ended()

    def end_episodes(self):
        self.ended += self.open.values()
        self.open = {}
        self.offer_ended()

    def reset(self):
        self.open, self.streams = {}, {name: [] for name in self.streams}
        self.offered, self.kept = ({name: [] for name in self.keep} for _ in range(2))

    def offer_ended(self):
        ended, self.ended = sorted(self.ended, key=lambda step: step.index), []
        for last in ended:
            steps = self.history(last, 10**9)
            for name, score_of in self.keep.items():
                if last in self.streams[last.stream] and len(steps) <= self.capacities[name]:
                    self.offer(name, (score_of(steps), len(self.offered[name])), steps)

    def offer(self, name, rank, steps):
        """`kept` has the rank and the copies of each episode that is held, and `offered` the ranks of all."""
        kept, size = self.kept[name], self.capacities[name]
        left_out = set(self.offered[name]) - {rank for rank, _ in kept}
        self.offered[name].append(rank)
        fits = len(self.streams[name]) + len(steps) <= size
        if any(rank < other for other in left_out) or (not fits and all(rank < other for other, _ in kept)):
            return
        kept.append((rank, [replace(step, stream=name, priority=None) for step in steps]))
        if not fits:
            top, total = [], 0
            for one in sorted(kept, reverse=True):
                if total + len(one[1]) > (size if total < size / 2 else size - size // 4):
                    break
                top, total = [*top, one[0]], total + len(one[1])
            kept[:] = [one for one in kept if one[0] in top]
        held = self.streams[name] = [step for _, copies in kept for step in copies]
        largest = max((step.priority for step in held if step.priority is not None), default=min(1.0, self.cap))
        for _, copies in kept[-1:] if fits else kept:
            for before, step, after in zip([None, *copies], copies, [*copies[1:], None], strict=False):
                step.index, step.before, step.after = (
                    list(self.streams).index(name) << 48 | self.issued[name],
                    before,
                    after,
                )
                step.priority = largest if step.priority is None else step.priority
                self.issued[name] += 1

    def update(self, indices, errors):
        by_index = {step.index: step for step in self.steps}
        for index, error in zip(indices, errors, strict=True):
            if index in by_index:
                by_index[index].priority = self.priority_of(error)

    def end_at(self, step, terminated):
        step.terminated = terminated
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

    def neighbour(self, step, offset):
        steps = self.window(step, offset + 1) if offset >= 0 else self.history(step, 1 - offset)[::-1]
        return steps[-1].index if len(steps) > abs(offset) else -1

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

    def newest(self, name, count):
        return self.streams[name][-(count or 0) :]

    def groups(self, name, newest=None):
        """A stream's non-empty groups, each with its share."""
        steps = self.newest(name, newest)
        rewarded = [step for step in steps if abs(step.reward) > np.float32(0.1)]
        if self.rewarded_share is None or len(rewarded) in (0, len(steps)):
            return [(steps, 1.0)] if steps else []
        return [(rewarded, self.rewarded_share), ([s for s in steps if s not in rewarded], 1 - self.rewarded_share)]

    def chances(self, name, alpha, newest=None):
        """P(i) within the stream, by index."""
        chances = {}
        for steps, share in self.groups(name, newest):
            p = np.array([step.priority for step in steps])
            if self.prioritization == "rank":
                p = 1 / np.array([(p > one).sum() + ((p == one).sum() + 1) / 2 for one in p])
            masses = np.ones(len(p)) if self.prioritization == "uniform" else p**alpha
            masses = masses if masses.any() else np.ones(len(p))
            chances |= {step.index: share * mass / masses.sum() for step, mass in zip(steps, masses, strict=True)}
        return chances

    def stream_shares(self):
        shares = {name: share for name, share in self.shares.items() if self.streams[name]}
        shares = shares if any(shares.values()) else dict.fromkeys(shares, 1)
        return {name: share / sum(shares.values()) for name, share in shares.items()}
