"""An env whose open episode can be played again. Envs cannot be pickled instead: many lose their state silently."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import secrets
import struct
import zlib
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_per._util import checks
from sb3_per._util.patching import temporarily

REPORT = "sb3_per_report"  # in an info, on its way from a worker's process to the learner's
_IMMUTABLE = (np.generic, int)
_OUTCOME = struct.Struct("<d??")


@dataclasses.dataclass
class Journal:
    """A call is ``(action,)`` for a step, or ``(seed, options)`` for a reset."""

    first_seed: int
    n_resets: int = 0
    digest: int = 0  # of all that the calls gave
    calls: list[tuple[Any, ...]] | None = dataclasses.field(default_factory=list)  # None past max_steps


class Replayed(NamedTuple):
    """What the wrappers outside would have seen since their last reset."""

    rewards: list[float]
    reset_info: dict[str, Any]


def _bytes_of(obs: Any) -> bytes:
    if isinstance(obs, (dict, tuple)):
        return b"".join(map(_bytes_of, obs.values() if isinstance(obs, dict) else obs))
    return np.asarray(obs).tobytes()


def _digest_of_step(result: Any, digest: int) -> int:
    obs, reward, terminated, truncated, _ = result
    seen = obs.tobytes() if type(obs) is np.ndarray else _bytes_of(obs)
    return zlib.crc32(seen + _OUTCOME.pack(float(reward), terminated, truncated), digest)


class Resumable(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Lets a run that is resumed from a checkpoint end with the same bits as one that was never stopped.

    Make it the outermost wrapper of each env; SB3's ``Monitor`` may be on either side. It gives each reset a seed of
    its own, derived from yours, and keeps the calls of the open episode, which ``load_checkpoint`` plays again.

    :param env: an env in which a seed and the actions decide an episode
    :param max_steps: an episode that is longer than this is cut at a resume, with a warning
    """

    def __init__(self, env: gym.Env, max_steps: int = 100_000) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_steps=max_steps)
        super().__init__(env)
        self._max_steps, self._n_steps = checks.size("max_steps", max_steps), 0
        self._base = env.unwrapped
        self._journal = Journal(secrets.randbits(64))
        self._n_reported: int | None = None  # of the calls, once another process keeps a copy of the journal

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset with the next of its own seeds. A given ``seed`` starts their sequence again."""
        journal, base, reached_base = self._journal, self._base, []
        if seed is not None:
            journal.first_seed, journal.n_resets = checks.integer("seed", seed, 0, 2**256), 0
        name = f"{journal.first_seed} {journal.n_resets}".encode()
        own_seed = int.from_bytes(hashlib.blake2b(name, digest_size=4).digest(), "little") >> 1
        call, reset_base = (own_seed, options and copy.deepcopy(options)), base.reset

        def noting_reset(*args: Any, **kwargs: Any) -> Any:
            reached_base.append(True)
            return reset_base(*args, **kwargs)

        with temporarily(base, reset=noting_reset):  # a wrapper may not pass it on, as after a lost life in Atari
            obs, info = self.env.reset(seed=own_seed, options=options)
        if reached_base:
            journal.calls, journal.digest, self._n_steps = [], 0, 0
            self._n_reported = None if self._n_reported is None else 0
        journal.n_resets, journal.digest = journal.n_resets + 1, zlib.crc32(_bytes_of(obs), journal.digest)
        if journal.calls is not None:
            journal.calls.append(call)
        return obs, info if self._n_reported is None else self._with_report(info)

    def step(self, action: Any) -> Any:
        """Step the env, and note the action."""
        journal, kept = self._journal, action if isinstance(action, _IMMUTABLE) else copy.deepcopy(action)
        result = self.env.step(action)
        self._n_steps += 1
        if self._n_steps > self._max_steps:
            journal.calls = None
        if journal.calls is not None:
            journal.digest = _digest_of_step(result, journal.digest)
            journal.calls.append((kept,))
        return result if self._n_reported is None else (*result[:4], self._with_report(result[4]))

    def _with_report(self, info: dict[str, Any]) -> dict[str, Any]:
        journal, start = self._journal, self._n_reported
        new, self._n_reported = journal.calls and journal.calls[start:], len(journal.calls or ())
        return {**info, REPORT: (journal.first_seed, journal.n_resets, journal.digest, start, new)}

    # The learner calls these three through env_method.

    def _describe_resumable(self) -> str:
        return str(self)

    def _give_journal(self, reports_changes: bool) -> Journal:
        if reports_changes:
            self._n_reported = len(self._journal.calls or ())
        return self._journal

    def _replay_journal(self, journal: Journal) -> Replayed | str:
        """Text says why it failed, since an exception would kill a worker."""
        replayed, digest, steps = Replayed([], {}), 0, 0
        try:
            for call in copy.deepcopy(journal.calls or []):
                if len(call) == 1:
                    result = self.env.step(*call)
                    digest, steps = _digest_of_step(result, digest), steps + 1
                    replayed.rewards.append(float(result[1]))
                else:
                    obs, info = self.env.reset(seed=call[0], options=call[1])
                    replayed, digest = Replayed([], info), zlib.crc32(_bytes_of(obs), digest)
        except Exception as error:
            return f"raised {error!r} when its episode was played again"
        if digest != journal.digest:
            return "gave other observations or rewards when its episode was played again"
        self._journal, self._n_steps = journal, steps
        self._n_reported = None if self._n_reported is None else 0
        return replayed
