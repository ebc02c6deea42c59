"""Steps that are really resets, as a Gymnasium vector env reports them by default."""

from __future__ import annotations

import numpy as np

from sb3_per._core import Core, Layout
from sb3_per._store.hints import Observations

_MOST_DOUBTS = 32  # after so many ends that showed nothing, the watch stops
# How many recent steps a suspect is compared with.
_FEWEST_STEPS = 4
_MOST_STEPS = 512
_JUMP = 3  # a reset moves at least so many times as far as any of those


class ResetWatch:
    """Looks at the step after each episode's end, in a loop that passes no mask.

    A reset starts from the episode's last observation, has no reward, and ends nothing. So may a true step, if the
    env goes on from where it stopped. It is refused only if it is also unlike all recent steps: by having no reward,
    or by how far it moves. One step that cannot be a reset shows that the loop is right.
    """

    def __init__(self, layout: Layout, n_envs: int) -> None:
        self._layout = layout
        self._n_envs = n_envs
        # Only floats count, since whole numbers repeat by coincidence.
        self._float_keys = [key for key, field in enumerate(layout.observations) if field.dtype.kind == "f"]
        self.is_watching = bool(self._float_keys)
        self.no_endings = bytes(n_envs)
        self.last_states: dict[int, list[np.ndarray]] = {}  # each key's last observation, of the envs that just ended
        self._doubts = 0

    def look(
        self, core: Core, obs: Observations, next_obs: Observations, reward: object, done: object, endings: bytearray
    ) -> None:
        """Raise ``ValueError`` if an env's step is a reset. The step has been checked, but is not stored yet."""
        if not getattr(done, "shape", ()):  # a vector env would have given an array
            self.is_watching = False
            return
        starts = self._by_key(obs)
        arrivals = self._by_key(next_obs)
        rewards = self._layout.reward.conform(reward, self._n_envs, "reward")
        moves = {}  # how far each env moves whose step may be a reset
        for env, last_state in self.last_states.items():
            goes_on = all(
                start[env].tobytes() == last.tobytes() for start, last in zip(starts, last_state, strict=True)
            )
            if not goes_on or rewards[env] or endings[env]:
                self.is_watching = False
                return
            pairs = [(starts[key][env : env + 1], arrivals[key][env : env + 1]) for key in self._float_keys]
            moves[env] = _distances(pairs)[0]
        if moves:
            self._judge(core, moves)
        ended = [env for env, ending in enumerate(endings) if ending]
        self.last_states = {env: [array[env].copy() for array in arrivals] for env in ended}

    def _by_key(self, obs: Observations) -> list[np.ndarray]:
        keys = self._layout.keys
        fields = self._layout.observations
        parts = [obs] if keys is None else [obs[key] for key in keys]
        return [field.conform(part, self._n_envs, "obs") for field, part in zip(fields, parts, strict=True)]

    def _judge(self, core: Core, moves: dict[int, float]) -> None:
        """Refuse a suspect step that is unlike all recent ones, or else count one more doubt."""
        steps = core.locate(_recent_true_steps(core))
        if len(steps) >= _FEWEST_STEPS:
            always_has_reward = steps.rewards().all()
            pairs = [(steps.observation(key, False), steps.observation(key, True)) for key in self._float_keys]
            largest_move = _distances(pairs).max()
            for env, move in moves.items():
                is_jump = largest_move > 0 and move >= _JUMP * largest_move
                if move > 0 and (always_has_reward or is_jump):
                    raise ValueError(
                        f"the step of env {env} is a reset: it leads from the last observation of an episode to a "
                        "new one, with no reward. Gymnasium's vector envs reset like that by default. Skip those "
                        "steps with mask=~(terminated | truncated), from the flags of the step before. If the step "
                        "is a true one, pass a mask that is all true"
                    )
        self._doubts += 1
        self.is_watching = self._doubts < _MOST_DOUBTS


def _recent_true_steps(core: Core) -> np.ndarray:
    """Return the indices of the envs' newest steps, without those that follow an end, which may be resets."""
    per_stream = max(_MOST_STEPS // len(core.streams), _FEWEST_STEPS)
    newest = []
    for stream in core.streams:
        held = stream.ring.count
        newest.append(stream.first_index + np.arange(max(held - per_stream, 0), held, dtype=np.int64))
    indices = np.concatenate(newest)
    sources, follows, _ = core.locate(indices).episodes()
    is_true = follows.astype(bool)
    _, firsts = np.unique(sources, return_index=True)
    is_true[firsts] = True
    is_from_env = sources >= 0
    return indices[is_true & is_from_env]


def _distances(pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Measure how far each row moves, given each key's starts and arrivals. What is not finite does not count."""
    first_starts, _ = pairs[0]
    squares = np.zeros(len(first_starts))
    for starts, arrivals in pairs:
        with np.errstate(invalid="ignore", over="ignore"):
            changes = np.square(arrivals - starts, dtype=np.float64)
        squares += np.sum(changes, axis=tuple(range(1, changes.ndim)), where=np.isfinite(changes))
    return np.sqrt(squares)
