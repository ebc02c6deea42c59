"""The real buffer beside its naive twin, over all options and operations."""

import copy
import io
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from twin import Twin

from sb3_per import HindsightReplayBuffer, SumTreeReplayBuffer

# (shape of a frame, dtype, the axis it is stacked along)
FRAMES = [((3,), np.float32, 0), ((1, 24, 24), np.uint8, 0), ((20, 18, 1), np.uint8, 2), ((2, 3, 2), np.int16, 1)]
STREAMS = [
    (None, {"default": 1.0}),
    (["a", "b"], {"a": 0.5, "b": 0.5}),
    ({"a": {}, "b": {"share": 0.25, "size": 5}, "c": {"size": 1}}, {"a": 0.375, "b": 0.25, "c": 0.375}),
]
EXTRAS = {"goal": spaces.Box(-9, 9, (2,), np.float64), "next_mask": spaces.MultiBinary(3)}
seeds = st.integers(0, 2**32 - 1)
newests = st.sampled_from([None, None, 1, 3, 11, 50])


def is_reached(achieved, goal):
    return bool(achieved.sum() % 3 == goal.sum() % 3)


def reward_for(achieved, goal, info):
    return is_reached(achieved, goal) - float(info.get("mask", [0])[0])


def last_action(episode):
    return episode.actions[-1, 0] + episode.terminations[-1]


def keeping_rule(name, seed):
    """The buffer's setting, and the twin's score of a list of steps."""
    if name == "function":
        return last_action, lambda steps: steps[-1].action[0] + steps[-1].terminated
    if name == "best":
        return name, lambda steps: sum(step.reward for step in steps)
    generator = np.random.Generator(np.random.PCG64(seed).jumped(2))
    return name, lambda _: generator.random()


def batched(function):
    return lambda *batches: np.array(list(map(function, *batches)))


def shared_out(names, given):
    return {name: given.get(name, (1 - sum(given.values())) / max(len(names) - len(given), 1)) for name in names}


class Actor:
    """Stacks frames that change a little, and now and then breaks the pattern."""

    def __init__(self, frames, depth, rng):
        self.frames = frames
        self.depth = depth
        self.reset(rng)

    def reset(self, rng):
        self.stacks = {key: [np.zeros(shape, dtype)] * self.depth for key, (shape, dtype, _) in self.frames.items()}
        self.push(rng)

    def push(self, rng):
        for stack in self.stacks.values():
            frame = stack[-1].copy()
            frame.flat[rng.integers(frame.size, size=rng.choice([0, 2, frame.size]))] = rng.integers(100)
            stack[:] = [*stack[1:], frame]

    def obs(self):
        return {key: np.concatenate(stack, self.frames[key][2]) for key, stack in self.stacks.items()}

    def step(self, rng):
        if rng.random() < 0.05:
            self.reset(rng)  # without a word to the buffer
        obs = self.obs()
        for _ in range(2 if rng.random() < 0.1 else 1):
            self.push(rng)
        row = {"obs": obs, "next_obs": self.obs(), "terminated": rng.random() < 0.1, "truncated": rng.random() < 0.1}
        if row["terminated"] or row["truncated"]:
            self.reset(rng)
        extras = {"goal": rng.normal(size=2), "next_mask": rng.integers(2, size=3).astype(np.int8)}
        reward = float(rng.choice(np.float32([0, 0, 0.1, 1, -2.5])))
        return {**row, "action": rng.uniform(-1, 1, 2).astype(np.float32), "reward": reward, "extras": extras}


class BufferMachine(RuleBasedStateMachine):
    directory = None

    @initialize(seed=seeds)
    def build(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        self.n_envs = pick(1, 2, 3)
        self.depth = pick(1, 2, 4)
        size = pick(1, 4, 7, 30, 90)
        self.is_dict = pick(False, True)
        self.frames = {key: pick(*FRAMES) for key in (["x", "y"] if self.is_dict else ["x"])}
        self.goals = {}
        if self.is_dict and pick(False, True):
            self.frames = {
                "observation": pick(*FRAMES),
                **dict.fromkeys(("achieved_goal", "desired_goal"), pick(*FRAMES)),
            }
            self.goals = {
                "n_sampled_goal": pick(1, 4, np.inf),
                "goal_selection_strategy": pick("future", "final", "episode"),
                "copy_info_dict": pick(False, True),
                "compute_reward": batched(reward_for),
                "compute_terminated": pick(None, "success", batched(lambda *goals: is_reached(*goals[:2]))),
            }
        self.actors = {}
        example = Actor(self.frames, self.depth, rng).obs()
        boxes = {key: spaces.Box(0, 100, array.shape, array.dtype) for key, array in example.items()}
        streams, shares = pick(*STREAMS)
        self.takers = list(shares)
        rules = {}
        if pick(False, True):
            rules = {name: keeping_rule(name, seed) for name in pick(["best"], ["reservoir"], ["function", "best"])}
            declared = streams if isinstance(streams, dict) else {name: {} for name in shares}
            streams = declared | {name: {"size": pick(3, 12, 40), "keep": rule} for name, (rule, _) in rules.items()}
            shares = shared_out(streams, {"b": 0.25} if "c" in streams else {})
        self.functions = {"function": last_action} if "function" in rules else {}
        self.handles_timeouts = pick(True, True, False)
        self.has_extras = pick(False, True)
        self.normalize = pick("batch", "buffer", None)
        prioritization = pick("uniform", "proportional", "rank", "lap")
        epsilon = 0.5 if prioritization == "lap" else pick(0, 0.01)
        rewarded_share = pick(None, None, 0.5, 0.3, 1.0)
        cap = pick(None, None, 0.4, 4)
        self.directory = tempfile.mkdtemp() if pick(False, False, True) else None
        self.buffer = (HindsightReplayBuffer if self.goals else SumTreeReplayBuffer)(
            size,
            spaces.Dict(boxes) if self.is_dict else boxes["x"],
            spaces.Box(-1, 1, (2,)),
            device="cpu",
            n_envs=self.n_envs,
            **self.goals,
            handle_timeout_termination=self.handles_timeouts,
            prioritization=prioritization,
            epsilon=epsilon,
            priority_cap=cap,
            beta=pick(0, 0.7, (0.2, 1.0, 20)),
            normalize_weights=self.normalize,
            n_steps=pick(1, 3),
            gamma=0.5,
            one_step=True,
            frame_stack=self.depth,
            compress=pick(False, True),
            directory=self.directory,
            rewarded_share=rewarded_share,
            streams=streams,
            extras=EXTRAS if self.has_extras else None,
            seed=seed,
        )
        total = max(size // self.n_envs, 1) * self.n_envs
        capacities = {
            1: {"default": total},
            2: {"a": (total + 1) // 2, "b": max(total // 2, 1)},
            3: {"a": total, "b": 5, "c": 1},
        }[len(self.takers)] | {name: streams[name]["size"] for name in rules}
        scores = {name: score for name, (_, score) in rules.items()}
        self.twin = Twin(capacities, shares, prioritization, epsilon, rewarded_share, cap, scores)
        self.seen = []
        self.first_index = 0

    def teardown(self):
        if self.directory:
            self.buffer = None  # Windows deletes no folder that a buffer still uses
            shutil.rmtree(self.directory, ignore_errors=True)  # a failure's traceback may hold it

    def rows(self, rng, actors, streams, with_errors):
        for actor in set(actors) - self.actors.keys():
            self.actors[actor] = Actor(self.frames, self.depth, rng)
        return [
            {**self.actors[actor].step(rng), "actor": actor, "stream": stream, "error": error if with_errors else None}
            for actor, stream, error in zip(actors, streams, rng.choice([0, 0.3, -2, 5], len(actors)), strict=True)
        ]

    def arrays(self, rows):
        def observations(name):
            stacked = {key: np.stack([row[name][key] for row in rows]) for key in self.frames}
            return stacked if self.is_dict else stacked["x"]

        fields = [np.array([row[name] for row in rows]) for name in ("action", "reward", "terminated", "truncated")]
        errors = None if rows[0]["error"] is None else [row["error"] for row in rows]
        extras = {name: np.array([row["extras"][name] for row in rows]) for name in EXTRAS} if self.has_extras else None
        return observations("obs"), observations("next_obs"), *fields, errors, extras

    def add_to_twin(self, rows):
        for row in rows:
            truncated = row.pop("truncated")
            row["ended"] = row["terminated"] or truncated
            row["terminated"] = row["terminated"] if self.handles_timeouts else row["ended"]
        self.twin.add(rows)

    @rule(seed=seeds, count=st.integers(1, 25), with_errors=st.booleans(), as_gymnasium=st.booleans())
    def add(self, seed, count, with_errors, as_gymnasium):
        rng = np.random.default_rng(seed)
        streams = rng.choice(self.takers, self.n_envs).tolist()
        for _ in range(count):
            if rng.random() < 0.3:
                streams = rng.choice(self.takers, self.n_envs).tolist()
            rows = self.rows(rng, range(self.n_envs), streams, with_errors)
            *step, terminated, truncated, errors, extras = self.arrays(rows)
            if as_gymnasium:
                mask = rng.random(self.n_envs) < 0.8
                more = {"truncated": truncated, "mask": mask, "stream": streams, "extras": extras}
                self.buffer.add(*step, terminated, errors=errors, **more)
                rows = [row for row, kept in zip(rows, mask, strict=True) if kept]
            else:
                infos = [
                    {
                        "TimeLimit.truncated": row["truncated"] and not row["terminated"],
                        "replay_stream": row["stream"],
                        "goal": row["extras"]["goal"],
                        "mask": row["extras"]["next_mask"],
                    }
                    for row in rows
                ]
                self.buffer.add(*step, terminated | truncated, infos, errors=errors)
                for row, info in zip(rows, infos, strict=True):
                    row["info"] = info if self.goals.get("copy_info_dict") else {}
            self.add_to_twin(rows)

    @rule(seed=seeds, count=st.integers(1, 40), with_errors=st.booleans(), actor=st.sampled_from([0, 0, 7]))
    def add_rollout(self, seed, count, with_errors, actor):
        rng = np.random.default_rng(seed)
        stream = str(rng.choice(self.takers))
        rows = self.rows(rng, [f"actor {actor}"] * count, [stream] * count, with_errors)
        *arrays, errors, extras = self.arrays(rows)
        self.buffer.add_rollout(*arrays, errors=errors, stream=stream, extras=extras, actor=actor)
        self.add_to_twin(rows)

    @rule(seed=seeds)
    def refuse_a_bad_rollout(self, seed):
        rng = np.random.default_rng(seed)
        stream = self.buffer.stream_names[0]
        *arrays, errors, extras = self.arrays(self.rows(rng, ["other"] * 9, [stream] * 9, True))
        (errors if rng.random() < 0.5 else arrays[3])[rng.integers(9)] = np.nan
        with pytest.raises(ValueError, match="finite"):
            self.buffer.add_rollout(*arrays, errors=errors, stream=stream, extras=extras)

    @precondition(lambda self: self.seen)
    @rule(seed=seeds)
    def update(self, seed):
        rng = np.random.default_rng(seed)
        indices = rng.choice(self.seen[-40:], 12)
        errors = rng.choice([0, 0, 0.25, -1, 3, 40], 12)
        self.buffer.update_priorities(indices, errors)
        self.twin.update(indices, errors)

    @precondition(lambda self: self.twin.steps)
    @rule(seed=seeds)
    def edit(self, seed):
        rng = np.random.default_rng(seed)
        steps = [self.twin.steps[place] for place in rng.integers(len(self.twin.steps), size=5)]
        rewards = rng.choice([0.0, 2.0], 5)
        actions = rng.random((5, 2), np.float32)
        self.buffer.edit([step.index for step in steps], rewards=rewards, actions=actions)
        for step, reward, action in zip(steps, rewards, actions, strict=True):
            step.reward = reward
            step.action = action

    @precondition(lambda self: self.twin.steps and len(self.twin.streams) == 1)
    @rule(seed=seeds)
    def end_at_a_step(self, seed):
        buffer = self.buffer
        steps = self.twin.steps
        step = steps[seed % len(steps)]
        row, env = divmod((step.index - self.first_index) % self.twin.capacities["default"], buffer.n_envs)
        if row < buffer.buffer_size:  # another n_envs may leave a part of a row over
            buffer.dones[row, env] = True
            buffer.timeouts[row, env] = seed % 2
            self.twin.end_at(step, terminated=not seed % 2)

    @rule(alpha=st.sampled_from([0, 0.5, 1]), n_steps=st.integers(1, 5), gamma=st.sampled_from([0, 0.5, 1]))
    def assign(self, alpha, n_steps, gamma):
        self.buffer.alpha = alpha
        self.buffer.n_steps = n_steps
        self.buffer.gamma = gamma

    @rule(also_reset=st.sampled_from([False, False, False, True]))
    def end_episodes(self, also_reset):
        if also_reset:
            self.buffer.reset()
            self.first_index = self.twin.issued.get("default")
            self.twin.reset()
        else:
            self.buffer.end_episodes()
            self.twin.end_episodes()

    @precondition(lambda self: len(self.twin.streams) > 1)
    @rule(seed=seeds, share=st.sampled_from([0, 0.125, 1]))
    def assign_shares(self, seed, share):
        given = {self.buffer.stream_names[seed % len(self.twin.streams)]: share}
        self.buffer.shares = given
        self.twin.shares = shared_out(self.twin.streams, given)

    @rule(how=st.sampled_from(["save", "pickle", "deepcopy", "n_envs"]))
    def reload(self, how):
        original = self.buffer
        file = io.BytesIO()
        how = "save" if how == "pickle" and self.functions else how
        if how in ("save", "n_envs"):
            original.save(file)
            n_envs = self.n_envs if how == "save" else self.n_envs % 3 + 1
            self.buffer = SumTreeReplayBuffer.load(
                io.BytesIO(file.getvalue()), "cpu", n_envs=n_envs, keep=self.functions
            )
            if n_envs != self.n_envs:
                self.twin.end_episodes()
            self.n_envs = n_envs
        else:
            self.buffer = pickle.loads(pickle.dumps(original)) if how == "pickle" else copy.deepcopy(original)
        for name in ("compute_reward", "compute_terminated") if self.goals and how != "deepcopy" else ():
            setattr(self.buffer, name, self.goals[name])
        if self.twin.steps and not (self.twin.keep and how == "n_envs"):  # which has offered the open episodes
            expected = original.sample(9)
            batch = self.buffer.sample(9)
            assert_same(batch, expected)

    def assert_observations(self, tensors, expected):
        for key, tensor in (tensors if self.is_dict else {"x": tensors}).items():
            array = np.array([one[key] for one in expected])
            assert (tensor.numpy().dtype, tensor.numpy().tobytes()) == (array.dtype, array.tobytes())

    def assert_windows(self, view, windows):
        returns = [sum(self.buffer.gamma**k * step.reward for k, step in enumerate(window)) for window in windows]
        np.testing.assert_allclose(view.rewards[:, 0], returns, rtol=1e-6, atol=1e-7)
        assert view.dones.tolist() == [[window[-1].terminated] for window in windows]
        self.assert_observations(view.next_observations, [window[-1].next_obs for window in windows])
        if self.has_extras:
            assert view.extras["goal"].tolist() == [window[0].extras["goal"].tolist() for window in windows]
            assert view.extras["next_mask"].tolist() == [window[-1].extras["next_mask"].tolist() for window in windows]

    def chances(self, name, uniform, newest):
        steps = self.twin.newest(name, newest)
        if uniform:
            return {step.index: 1 / len(steps) for step in steps}
        return self.twin.chances(name, self.buffer.alpha, newest)

    def steps_of(self, batch):
        by_index = {step.index: step for step in self.twin.steps}
        steps = [by_index[index] for index in batch.indices]
        assert [self.buffer.stream_names[number] for number in batch.streams] == [step.stream for step in steps]
        return steps

    def assert_transitions(self, batch):
        steps = self.steps_of(batch)
        windows = [self.twin.window(step, self.buffer.n_steps) for step in steps]
        for row in np.flatnonzero(batch.extras.get("is_relabelled", ())):
            goal = batch.observations["desired_goal"][row].numpy()
            allowed = self.twin.goal_steps(steps[row], self.goals["goal_selection_strategy"])
            assert goal.tobytes() in {step.next_obs["achieved_goal"].tobytes() for step in allowed}
            # test_hindsight.py checks when the stored episodes show that.
            is_shown = self.buffer._store.goal_evidence.ends_at_goal
            ends = is_reached if self.goals["compute_terminated"] or is_shown else None
            windows[row] = self.twin.relabelled(steps[row], goal, self.buffer.n_steps, reward_for, ends)
        self.assert_observations(batch.observations, [window[0].obs for window in windows])
        assert batch.actions.tolist() == [step.action.tolist() for step in steps]
        self.assert_windows(batch, windows)
        self.assert_windows(batch.one_step, [window[:1] for window in windows])
        if self.buffer.n_steps == 1:
            assert batch.discounts is None
        else:
            assert batch.discounts.tolist() == [[self.buffer.gamma ** len(window)] for window in windows]

    @precondition(lambda self: self.twin.steps)
    @rule(batch_size=st.sampled_from([1, 7, 200]), uniform=st.sampled_from([False, False, True]), newest=newests)
    def sample(self, batch_size, uniform, newest):
        twin = self.twin
        beta = self.buffer.beta
        newest = None if twin.prioritization == "rank" and not uniform else newest
        chances = {name: self.chances(name, uniform, newest) for name in twin.streams}
        batch = self.buffer.sample(batch_size, uniform=uniform, newest=newest)
        self.assert_transitions(batch)
        if self.goals:
            assert abs(batch.extras["is_relabelled"].sum() - self.buffer.her_ratio * batch_size) < 1
        self.seen += batch.indices[:10].tolist()
        steps = self.steps_of(batch)
        for name, share in twin.stream_shares().items():
            assert abs(sum(step.stream == name for step in steps) - share * batch_size) < 1
            for group, group_share in [] if uniform else twin.groups(name, newest):
                assert abs(sum(step in group for step in steps) - group_share * share * batch_size) < 1
            for index, chance in chances[name].items():  # stratified draws stay close to their mean
                assert abs((batch.indices == index).sum() - chance * share * batch_size) < 3

        densities = {index: len(each) * chance for each in chances.values() for index, chance in each.items()}
        drawn = np.array([densities[index] for index in batch.indices])
        assert (drawn > 0).all()
        smallest = {"batch": drawn.min(), "buffer": min(filter(None, densities.values())), None: 1}[self.normalize]
        np.testing.assert_allclose(batch.weights[:, 0], (smallest / drawn) ** beta, rtol=1e-5)

    @precondition(lambda self: self.twin.steps)
    @rule(
        length=st.integers(1, 6),
        exact=st.booleans(),
        uniform=st.booleans(),
        pad=st.sampled_from(["start", "end"]),
        newest=newests,
    )
    def sample_sequences(self, length, exact, uniform, pad, newest):
        twin = self.twin
        newest = None if twin.prioritization == "rank" and not uniform else newest
        chances = {index: one for name in twin.streams for index, one in self.chances(name, uniform, newest).items()}
        full = [step for step in twin.steps if len(twin.history(step, length)) == length]
        try:
            batch = self.buffer.sample_sequences(5, length, exact=exact, uniform=uniform, pad=pad, newest=newest)
        except ValueError:
            assert exact
            assert not any(chances.get(step.index) for step in full)
            return
        # A reward group that has no full window gives its share to the other, even if that had none.
        drawable = {step.stream for step in full if chances.get(step.index)}
        for step in self.steps_of(batch):
            falls_back = exact and twin.rewarded_share in (0, 1) and step.stream not in drawable
            assert chances[step.index] or falls_back
        histories = [twin.history(step, length) for step in self.steps_of(batch)]
        mask = batch.mask.flip(1) if pad == "end" else batch.mask
        assert mask.tolist() == [[False] * (length - len(steps)) + [True] * len(steps) for steps in histories]
        assert batch.mask.all() or not exact
        steps = [step for history in histories for step in history]

        def present(field):
            if isinstance(field, dict):
                return {key: present(tensor) for key, tensor in field.items()}
            assert not field[~batch.mask].any()
            return field[batch.mask]

        names = ("observations", "actions", "next_observations", "dones", "rewards", "extras")
        rows = batch._replace(**{name: present(getattr(batch, name)) for name in names})
        self.assert_observations(rows.observations, [step.obs for step in steps])
        assert rows.actions.tolist() == [step.action.tolist() for step in steps]
        self.assert_windows(rows, [[step] for step in steps])

    @rule(offset=st.integers(-4, 4), newest=newests)
    def query(self, offset, newest):
        buffer = self.buffer
        twin = self.twin
        held = {step.index: step for step in twin.steps}
        indices = [*held, *self.seen[-20:], -1]
        expected = [twin.neighbour(held[index], offset) if index in held else -1 for index in indices]
        assert buffer.neighbours(indices, offset).tolist() == expected
        shares = twin.stream_shares()
        chances = {i: shares[name] * one for name in shares for i, one in twin.chances(name, buffer.alpha).items()}
        np.testing.assert_allclose(buffer.probabilities(indices), [chances.get(index, 0) for index in indices])
        expected = [step.index for name in twin.streams for step in twin.newest(name, newest)]
        assert buffer.stored_indices(newest=newest).tolist() == expected
        assert buffer.shares == pytest.approx(twin.shares)

    @rule()
    def episodes(self):
        for episode, (steps, is_open) in zip(self.buffer.episodes(), self.twin.episodes(), strict=True):
            assert (episode.stream, episode.indices.tolist()) == (steps[0].stream, [step.index for step in steps])
            obs = episode.observations if self.is_dict else {"x": episode.observations}
            assert_same(
                obs, {key: np.array([*(step.obs[key] for step in steps), steps[-1].next_obs[key]]) for key in obs}
            )
            assert (episode.actions.tolist(), episode.rewards.tolist()) == (
                [step.action.tolist() for step in steps],
                [step.reward for step in steps],
            )
            assert episode.terminations.tolist() == [step.terminated for step in steps]
            assert episode.truncations.tolist() == [False] * (len(steps) - 1) + [not (is_open or steps[-1].terminated)]
            assert_same(
                episode.extras,
                {name: np.array([step.extras[name] for step in steps]) for name in EXTRAS if self.has_extras},
            )

    @invariant()
    def holds_the_same(self):
        indices = self.buffer.stored_indices()
        steps = self.twin.steps
        assert indices.tolist() == [step.index for step in steps]
        assert self.buffer.n_transitions == self.buffer.stats()["n_transitions"] == len(steps)
        assert self.buffer.get_priorities(indices).tolist() == [step.priority for step in steps]
        if steps:
            self.assert_transitions(self.buffer.get(indices))


TestAgainstTwin = pytest.mark.filterwarnings(
    "ignore:frame_stack=",
    "ignore:The stream .* holds",
    "ignore:This buffer has priorities",
    "ignore:The keeping stream .* longer than",
    "ignore:A stream's keep is",
    "ignore:Of the .* rows",
)(BufferMachine.TestCase)
TestAgainstTwin.settings = settings(
    max_examples=int(os.environ.get("SB3_PER_EXAMPLES", "150")),
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
