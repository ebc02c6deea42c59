"""A replay buffer made of lists: slow, and short enough to be obviously right."""

import copy
from dataclasses import dataclass, field, replace

import numpy as np

WHOLE_EPISODE = 10**9  # as the length of a window or a history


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
        self.capacities = capacities
        self.shares = shares
        self.prioritization = prioritization
        self.epsilon = epsilon
        self.rewarded_share = rewarded_share
        self.cap = np.inf if cap is None else cap
        self.streams = {name: [] for name in capacities}
        self.issued = dict.fromkeys(capacities, 0)
        self.open = {}
        self.keep = keep
        self.ended = []
        self.offered = {name: [] for name in keep}
        self.kept = {name: [] for name in keep}

    @property
    def steps(self):
        return [step for steps in self.streams.values() for step in steps]

    def priority_of(self, error):
        priority = max(abs(error), self.epsilon) if self.prioritization == "lap" else abs(error) + self.epsilon
        return min(priority, self.cap)

    def issue_index(self, name):
        index = list(self.streams).index(name) << 48 | self.issued[name]
        self.issued[name] += 1
        return index

    def would_evict_its_own_episode(self, rows):
        """Return whether these rows are a rollout that does not fit into its stream beside its episode's start."""
        is_rollout = len(rows) > 1 and isinstance(rows[0]["actor"], str)
        if not is_rollout:
            return False
        name = rows[0]["stream"]
        steps = self.streams[name]
        last = self.open.get((name, rows[0]["actor"]))
        steps_since_start = 0
        if last in steps:
            first = self.history(last, WHOLE_EPISODE)[0]
            steps_since_start = len(steps) - steps.index(first)
        return steps_since_start + len(rows) > self.capacities[name]

    def add(self, rows):
        """Store one call's steps, each a dict with its stream, actor, fields, `ended` and `error`."""
        if self.keep and self.would_evict_its_own_episode(rows):
            for row in rows:
                self.add([row])
            return
        largest = {}
        for name, steps in self.streams.items():
            room = max(self.capacities[name] - sum(row["stream"] == name for row in rows), 0)
            del steps[: max(len(steps) - room, 0)]
            largest[name] = max((step.priority for step in steps), default=min(1.0, self.cap))
        for row in copy.deepcopy(rows):
            name = row["stream"]
            actor = row.pop("actor")
            ended = row.pop("ended")
            error = row.pop("error")
            priority = largest[name] if error is None else self.priority_of(error)
            step = Step(index=self.issue_index(name), priority=priority, **row)
            previous = self.open.pop((name, actor), None)
            if previous is not None and same_bytes(previous.next_obs, step.obs):
                previous.after = step
                step.before = previous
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
        self.open = {}
        self.streams = {name: [] for name in self.streams}
        self.offered = {name: [] for name in self.keep}
        self.kept = {name: [] for name in self.keep}

    def offer_ended(self):
        ended = sorted(self.ended, key=lambda step: step.index)
        self.ended = []
        for last in ended:
            steps = self.history(last, WHOLE_EPISODE)
            for name, score_of in self.keep.items():
                if last in self.streams[last.stream] and len(steps) <= self.capacities[name]:
                    self.offer(name, (score_of(steps), len(self.offered[name])), steps)

    def offer(self, name, rank, steps):
        """Offer an episode to a keeping stream. `kept` has each held episode's rank and copies; `offered` all ranks."""
        kept = self.kept[name]
        size = self.capacities[name]
        left_out = set(self.offered[name]) - {rank for rank, _ in kept}
        self.offered[name].append(rank)
        fits = len(self.streams[name]) + len(steps) <= size
        if any(rank < other for other in left_out) or (not fits and all(rank < other for other, _ in kept)):
            return
        kept.append((rank, [replace(step, stream=name, priority=None) for step in steps]))
        if not fits:
            top = []
            total = 0
            for other, copies in sorted(kept, reverse=True):
                limit = size if total < size / 2 else size - size // 4
                if total + len(copies) > limit:
                    break
                top.append(other)
                total += len(copies)
            kept[:] = [(other, copies) for other, copies in kept if other in top]

        self.streams[name] = [step for _, copies in kept for step in copies]
        priorities = [step.priority for step in self.streams[name] if step.priority is not None]
        largest = max(priorities, default=min(1.0, self.cap))
        renumbered = kept[-1:] if fits else kept  # making room gives every episode new indices
        for _, copies in renumbered:
            for before, step, after in zip([None, *copies], copies, [*copies[1:], None], strict=False):
                step.index = self.issue_index(name)
                step.before = before
                step.after = after
                if step.priority is None:
                    step.priority = largest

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
        """Return each episode's steps, with whether it is still open."""
        firsts = [step for step in self.steps if len(self.history(step, 2)) == 1]
        episodes = [self.window(first, WHOLE_EPISODE) for first in firsts]
        return [(steps, steps[-1] in self.open.values()) for steps in episodes]

    def neighbour(self, step, offset):
        steps = self.window(step, offset + 1) if offset >= 0 else self.history(step, 1 - offset)[::-1]
        return steps[-1].index if len(steps) > abs(offset) else -1

    def goal_steps(self, step, strategy):
        """Return the steps whose achieved goal may become this one's."""
        later = self.window(step, WHOLE_EPISODE)
        earlier = self.history(step, WHOLE_EPISODE)[:-1]
        return {"future": later, "final": later[-1:], "episode": earlier + later}[strategy]

    def relabelled(self, step, goal, n_steps, reward_for, is_reached):
        """Return the step's window, as if this had been its goal. Without `is_reached`, its ends stay."""
        window = []
        for one in self.window(step, n_steps):
            achieved = one.next_obs["achieved_goal"]
            terminated = one.terminated
            if is_reached is not None:
                has_crashed = terminated and not is_reached(achieved, one.obs["desired_goal"])
                terminated = is_reached(achieved, goal) or has_crashed
            obs = {**one.obs, "desired_goal": goal}
            next_obs = {**one.next_obs, "desired_goal": goal}
            reward = reward_for(achieved, goal, one.info)
            window.append(replace(one, obs=obs, next_obs=next_obs, reward=reward, terminated=terminated))
            if terminated:
                break
        return window

    def newest(self, name, count):
        steps = self.streams[name]
        return steps[:] if count is None else steps[-count:]

    def groups(self, name, newest=None):
        """Return a stream's non-empty groups, each with its share."""
        steps = self.newest(name, newest)
        rewarded = [step for step in steps if abs(step.reward) > np.float32(0.1)]
        if self.rewarded_share is None or len(rewarded) in (0, len(steps)):
            return [(steps, 1.0)] if steps else []
        unrewarded = [step for step in steps if step not in rewarded]
        return [(rewarded, self.rewarded_share), (unrewarded, 1 - self.rewarded_share)]

    def chances(self, name, alpha, newest=None):
        """Return each step's probability within its stream, by index."""
        chances = {}
        for steps, share in self.groups(name, newest):
            priorities = np.array([step.priority for step in steps])
            if self.prioritization == "rank":  # equal priorities share the mean of their ranks
                ranks = [(priorities > one).sum() + ((priorities == one).sum() + 1) / 2 for one in priorities]
                priorities = 1 / np.array(ranks)
            masses = priorities**alpha
            if self.prioritization == "uniform" or not masses.any():
                masses = np.ones(len(steps))
            chances |= {step.index: share * mass / masses.sum() for step, mass in zip(steps, masses, strict=True)}
        return chances

    def stream_shares(self):
        shares = {name: share for name, share in self.shares.items() if self.streams[name]}
        if not any(shares.values()):
            shares = dict.fromkeys(shares, 1)
        return {name: share / sum(shares.values()) for name, share in shares.items()}
