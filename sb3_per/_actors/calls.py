"""Takes the calls that callbacks make on the learner's env to the actors' envs, which play in its place."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_per._actors.messages import EnvCall, EnvCallKind
from sb3_per._buffers.stacking import layers_of
from sb3_per._util.patching import temporarily
from sb3_per._util.warn import warn

# Takes a call to the actors, and returns their answers, or None if it did not wait for any.
Send = Callable[[EnvCall], list[Any] | None]

# Buffers ask the learner's env for these, and so does an evaluation that plays in it.
_ANSWERED_BY_THE_LEARNER = ("compute_reward", "stack_size", "action_masks", "render", "render_mode")
_MOST_BYTES_PER_NAME = 100_000


def forwarding(env: VecEnv, send: Send) -> contextlib.AbstractContextManager[None]:
    """Have the env's ``get_attr``, ``set_attr`` and ``env_method`` reach the actors, for the length of a block."""
    innermost = layers_of(env)[-1]  # it hears every wrapper's calls
    forwarder = _Forwarder(innermost, send)
    return temporarily(
        innermost,
        has_attr=forwarder.has_attr,
        get_attr=forwarder.get_attr,
        set_attr=forwarder.set_attr,
        env_method=forwarder.env_method,
    )


class _Forwarder:
    """Its public methods stand in for the env's of the same names."""

    def __init__(self, env: VecEnv, send: Send) -> None:
        self._env = env
        self._send = send
        self._envs_own = {kind: getattr(env, kind) for kind in ("get_attr", "set_attr", "env_method")}

    def has_attr(self, attr_name: str) -> bool:
        # SB3's default asks get_attr, whose answer need not pickle, so the learner's env answers this.
        has_attr = getattr(type(self._env), "has_attr", VecEnv.has_attr)
        with temporarily(self._env, **self._envs_own):
            return has_attr(self._env, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._forward(self._call("get_attr", attr_name, indices, args=(), kwargs={}))

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._forward(self._call("set_attr", attr_name, indices, args=(value,), kwargs={}))

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        return self._forward(self._call("env_method", method_name, indices, args, kwargs))

    def _call(
        self, kind: EnvCallKind, name: str, indices: VecEnvIndices, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> EnvCall:
        all_indices = range(self._env.num_envs)
        if indices is None:
            indices = all_indices
        elif not isinstance(indices, Iterable):
            indices = [indices]
        chosen = tuple(all_indices[index] for index in indices)  # a negative one counts from the end
        return EnvCall(kind=kind, name=name, args=args, kwargs=kwargs, indices=chosen, n_envs=self._env.num_envs)

    def _forward(self, call: EnvCall) -> list[Any]:
        if call.name in _ANSWERED_BY_THE_LEARNER and call.kind != "set_attr":
            return self._make_here(call)
        answers = self._send(call)
        if answers is None:
            return self._make_here(call)
        if call.kind == "env_method":
            # The learner's env follows too, for hindsight and a later learn(). It may be no more than its spaces.
            with contextlib.suppress(Exception):
                if self.has_attr(call.name):  # an exception would end a SubprocVecEnv's worker
                    self._make_here(call)
        return answers

    def _make_here(self, call: EnvCall) -> list[Any]:
        return self._envs_own[call.kind](call.name, *call.args, indices=call.indices, **call.kwargs)


class _PastCall(NamedTuple):
    number: int  # in the order of all calls
    pickled: bytes


class CallHistory:
    """The calls that a new actor repeats. Each name has its own limit, so frequent calls cannot push rare ones out."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, tuple[int, ...]], deque[_PastCall]] = defaultdict(deque)
        self._n_calls = 0
        self._shortened: set[str] = set()  # the methods whose earliest calls are forgotten

    def add(self, call: EnvCall, pickled: bytes) -> None:
        self._n_calls += 1
        kept = self._calls[call.kind, call.name, call.indices]
        kept.append(_PastCall(self._n_calls, pickled))
        most_calls = max(_MOST_BYTES_PER_NAME // len(pickled), 1)
        while len(kept) > most_calls:
            kept.popleft()
            if call.kind == "env_method":
                self._shortened.add(call.name)

    def to_repeat(self) -> list[bytes]:
        """Return the pickled calls in their order, and warn if any of a method's are forgotten."""
        for name in sorted(self._shortened):
            warn(
                f"A new actor repeats only the latest of the many calls of env_method({name!r}). If their effects add "
                "up, its env will lag behind the others: pass the method the new value, and not a change."
            )
        calls = [call for kept in self._calls.values() for call in kept]
        return [call.pickled for call in sorted(calls)]
