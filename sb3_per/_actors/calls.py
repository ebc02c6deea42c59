"""Takes the calls that callbacks make on the learner's env to the actors' envs, which play in its place."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_per._actors.messages import EnvCall
from sb3_per._buffers.stacking import layers_of
from sb3_per._util.patching import temporarily
from sb3_per._util.warn import warn

# Buffers ask the learner's env for these, and so does an evaluation that plays in it.
_ANSWERED_BY_THE_LEARNER = ("compute_reward", "stack_size", "action_masks", "render", "render_mode")
_MOST_BYTES_PER_NAME = 100_000


class CallHistory:
    """What a new actor repeats. Each name has its own limit, so frequent calls cannot push rare ones out."""

    def __init__(self) -> None:
        self._calls: dict[Any, deque[tuple[int, bytes]]] = defaultdict(deque)
        self._count, self._shortened = 0, set[str]()

    def add(self, call: EnvCall, pickled: bytes) -> None:
        self._count += 1
        (kept := self._calls[call.kind, call.name, call.indices]).append((self._count, pickled))
        while len(kept) > max(_MOST_BYTES_PER_NAME // len(pickled), 1):
            kept.popleft()
            if call.kind == "env_method":
                self._shortened.add(call.name)

    def replay(self) -> list[bytes]:
        for name in sorted(self._shortened):
            warn(
                f"A new actor repeats only the latest of the many calls of env_method({name!r}). If their effects add "
                "up, its env will lag behind the others: pass the method the new value, and not a change."
            )
        return [pickled for _, pickled in sorted(one for kept in self._calls.values() for one in kept)]


def forwarding(env: VecEnv, send: Callable[[EnvCall], list[Any] | None]) -> contextlib.AbstractContextManager[None]:
    """``send`` returns the actors' answers, or None if it did not wait for any."""
    env = layers_of(env)[-1]  # the innermost hears every wrapper's calls
    own = {kind: getattr(env, kind) for kind in ("get_attr", "set_attr", "env_method")}

    def forward(kind: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], indices: Any) -> Any:
        envs = range(env.num_envs)
        indices = envs if indices is None else indices if isinstance(indices, Iterable) else [indices]
        chosen = tuple(envs[i] for i in indices)
        is_local = name in _ANSWERED_BY_THE_LEARNER and kind != "set_attr"
        if is_local or (answers := send(EnvCall(kind, name, args, kwargs, chosen, len(envs)))) is None:
            return own[kind](name, *args, indices=chosen, **kwargs)
        if kind == "env_method":  # for hindsight and a later learn(), though this env may be no more than its spaces
            with contextlib.suppress(Exception):
                if has_attr(name):  # an exception would end a SubprocVecEnv's worker
                    own[kind](name, *args, indices=chosen, **kwargs)
        return answers

    def has_attr(attr_name: str) -> bool:
        with temporarily(env, **own):  # SB3's default asks get_attr, whose answer need not pickle
            return getattr(type(env), "has_attr", VecEnv.has_attr)(env, attr_name)

    def get_attr(attr_name: str, indices: Any = None) -> Any:
        return forward("get_attr", attr_name, (), {}, indices)

    def set_attr(attr_name: str, value: Any, indices: Any = None) -> None:
        forward("set_attr", attr_name, (value,), {}, indices)

    def env_method(method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return forward("env_method", method_name, args, kwargs, indices)

    return temporarily(env, has_attr=has_attr, get_attr=get_attr, set_attr=set_attr, env_method=env_method)
