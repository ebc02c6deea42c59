"""A wrapper that can play its env's open episode again, to bring a new env into the same state.

To pickle the env would not do, since many envs lose their state in a pickle without a word.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import secrets
import struct
import zlib
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_per._util import checks
from sb3_per._util.patching import temporarily

REPORT = "sb3_per_report"  # the key of a Report in an info
_IMMUTABLE = (np.generic, int)  # actions that need no copy
_OUTCOME = struct.Struct("<d??")  # a step's reward, terminated and truncated

Call = tuple[Any, ...]  # (action,) for a step, or (seed, options) for a reset
# What a worker's process tells the learner's of its journal: first_seed, n_resets, digest, how many of the calls that
# it has reported still stand, and the calls after those. A plain tuple, since one is pickled at every step.
Report = tuple[int, int, int, int, list[Call] | None]
_Info = dict[str, Any]
_StepResult = tuple[Any, SupportsFloat, bool, bool, _Info]


@dataclasses.dataclass
class Journal:
    """All that it takes to play an env's open episode again, and to seed its later ones."""

    first_seed: int
    n_resets: int = 0  # since first_seed was set
    digest: int = 0  # a checksum of the observations and outcomes that the calls gave
    calls: list[Call] | None = dataclasses.field(default_factory=list)  # None once the episode is past max_steps


class Replayed(NamedTuple):
    """What the wrappers outside ``Resumable`` would have seen of a replay, since their last reset."""

    rewards: list[float]
    reset_info: _Info


class Resumable(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Lets a run that is resumed from a checkpoint end with the same bits as one that was never stopped.

    Make it the outermost wrapper of each env; SB3's ``Monitor`` may be on either side. It gives each reset a seed of
    its own, derived from yours, and keeps the calls of the open episode, which ``load_checkpoint`` plays again.
    That would move a real robot, so use the wrapper only on simulators.

    ```python
    from stable_baselines3.common.env_util import make_vec_env

    from sb3_per import AtomicCheckpointCallback, PrioritizedDQN, Resumable, load_checkpoint

    env = make_vec_env("CartPole-v1", n_envs=2, seed=0, wrapper_class=Resumable)
    try:
        model = load_checkpoint("checkpoints", env)
    except FileNotFoundError:
        model = PrioritizedDQN("MlpPolicy", env, seed=0)
    callback = AtomicCheckpointCallback(1_000, "checkpoints")
    model.learn(5_000 - model.num_timesteps, callback, reset_num_timesteps=False)
    ```

    The first ``learn`` after a resume restores the random generators once more, so seeding before it has no effect.
    If the run was stopped in mid-rollout, callbacks hear of that rollout's start again, before they get their state
    back, and an override of ``collect_rollouts`` is not called for the rest of that rollout.

    A save may wait until the step under way is stored, which includes an evaluation at that step. If the step cannot
    be finished, there is a warning, and the previous checkpoint stands. If the step's info cannot be pickled, there is
    a warning, and the checkpoint is not exact.

    :param env: an env in which a seed and the actions decide an episode
    :param max_steps: an episode that is longer than this is cut at a resume, with a warning
    """

    def __init__(self, env: gym.Env, max_steps: int = 100_000) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_steps=max_steps)
        super().__init__(env)
        self._max_steps = checks.size("max_steps", max_steps)
        self._n_steps = 0  # in the open episode
        self._base = env.unwrapped
        self._journal = Journal(first_seed=secrets.randbits(64))
        self._n_reported: int | None = None  # how many calls another process has a copy of; None if it keeps none

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, _Info]:
        """Reset the env with the next of the wrapper's own seeds. A given ``seed`` starts their sequence again."""
        journal = self._journal
        if seed is not None:
            journal.first_seed = checks.integer("seed", seed, 0, 2**256)
            journal.n_resets = 0
        own_seed = _seed_of_next_reset(journal)
        call = (own_seed, copy.deepcopy(options))

        obs, info, is_new_episode = self._reset_env(own_seed, options)

        if is_new_episode:
            journal.calls = []
            journal.digest = 0
            self._n_steps = 0
            self._report_all_again()
        journal.n_resets += 1
        journal.digest = _digest_of_reset(obs, journal.digest)
        if journal.calls is not None:
            journal.calls.append(call)
        if self._n_reported is not None:
            info = self._with_report(info, self._n_reported)
        return obs, info

    def _reset_env(self, seed: int, options: dict[str, Any] | None) -> tuple[Any, _Info, bool]:
        """Reset the wrapped env, and also return whether that reached the innermost env.

        A wrapper need not pass a reset on. Atari's do not after a lost life, and the real episode then goes on.
        """
        reset_base = self._base.reset
        has_reached_base = False

        def noting_reset(*args: Any, **kwargs: Any) -> tuple[Any, _Info]:
            nonlocal has_reached_base
            has_reached_base = True
            return reset_base(*args, **kwargs)

        with temporarily(self._base, reset=noting_reset):
            obs, info = self.env.reset(seed=seed, options=options)
        return obs, info, has_reached_base

    def step(self, action: Any) -> _StepResult:
        """Step the env, and note the action."""
        journal = self._journal
        noted_action = action if isinstance(action, _IMMUTABLE) else copy.deepcopy(action)  # the env may change it
        result = self.env.step(action)
        self._n_steps += 1
        if self._n_steps > self._max_steps:
            journal.calls = None
        if journal.calls is not None:
            journal.digest = _digest_of_step(result, journal.digest)
            journal.calls.append((noted_action,))
        if self._n_reported is None:
            return result
        obs, reward, terminated, truncated, info = result
        return obs, reward, terminated, truncated, self._with_report(info, self._n_reported)

    def _with_report(self, info: _Info, n_reported: int) -> _Info:
        """Return the info with a ``Report`` of what the journal has gained since its first ``n_reported`` calls."""
        journal = self._journal
        if journal.calls is None:
            new_calls = None
            self._n_reported = 0
        else:
            new_calls = journal.calls[n_reported:]
            self._n_reported = len(journal.calls)
        report: Report = (journal.first_seed, journal.n_resets, journal.digest, n_reported, new_calls)
        return {**info, REPORT: report}

    def _report_all_again(self) -> None:
        if self._n_reported is not None:
            self._n_reported = 0

    # Checkpoints call these three through VecEnv.env_method, which reaches an env in another process too.

    def _describe_resumable(self) -> str:
        """Return the names of this wrapper and all inside it, from which those outside it can be told."""
        return str(self)

    def _give_journal(self, reports_changes: bool) -> Journal:
        """Return the journal. With ``reports_changes``, each later info has a ``Report`` of what has changed in it."""
        if reports_changes:
            self._n_reported = len(self._journal.calls or ())
        return self._journal

    def _replay_journal(self, journal: Journal) -> Replayed | str:
        """Play a saved journal's calls, and go on with that journal.

        A failure is returned as a text that says what the env did, since an exception would kill a worker's process.
        """
        replayed = Replayed(rewards=[], reset_info={})
        digest = 0
        n_steps = 0
        try:
            for call in copy.deepcopy(journal.calls or []):
                if len(call) == 1:
                    (action,) = call
                    result = self.env.step(action)
                    digest = _digest_of_step(result, digest)
                    n_steps += 1
                    replayed.rewards.append(float(result[1]))
                else:
                    seed, options = call
                    obs, info = self.env.reset(seed=seed, options=options)
                    digest = _digest_of_reset(obs, digest)
                    replayed = Replayed(rewards=[], reset_info=info)
        except Exception as error:
            return f"raised {error!r} when its episode was played again"
        if digest != journal.digest:
            return "gave other observations or rewards when its episode was played again"
        self._journal = journal
        self._n_steps = n_steps
        self._report_all_again()
        return replayed


def _seed_of_next_reset(journal: Journal) -> int:
    """Return a seed of 31 bits, which any env takes."""
    name = f"{journal.first_seed} {journal.n_resets}"
    four_bytes = hashlib.blake2b(name.encode(), digest_size=4).digest()
    return int.from_bytes(four_bytes, "little") >> 1


def _digest_of_reset(obs: object, digest: int) -> int:
    return zlib.crc32(_bytes_of(obs), digest)


def _digest_of_step(result: _StepResult, digest: int) -> int:
    obs, reward, terminated, truncated, _ = result
    obs_bytes = obs.tobytes() if type(obs) is np.ndarray else _bytes_of(obs)  # the usual case spares a call
    return zlib.crc32(obs_bytes + _OUTCOME.pack(float(reward), terminated, truncated), digest)


def _bytes_of(obs: object) -> bytes:
    if isinstance(obs, dict):
        return b"".join(map(_bytes_of, obs.values()))
    if isinstance(obs, tuple):
        return b"".join(map(_bytes_of, obs))
    return np.asarray(obs).tobytes()
