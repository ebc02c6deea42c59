"""Observations that are nested more deeply than SB3 takes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_per._store.layout import NESTING_ADVICE

_CONTAINERS = (spaces.Dict, spaces.Tuple)
_DEEPEST = 32
Path = tuple[Any, ...]  # the keys and positions that lead to a part


class FlattenNesting(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turns nested Dict and Tuple observations into one Dict, for ``"MultiInputPolicy"``.

    Its keys are the paths to the parts, such as ``arm__joints`` or ``cameras__0``. Each part keeps its space, so an
    image stays an image. An observation that is neither a Dict nor a Tuple stays as it is.

    :param env: the environment
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._paths: dict[str, Path] = {}
        if not isinstance(space := env.observation_space, _CONTAINERS):
            return
        for path in _paths_in(space):
            if (other := self._paths.setdefault(key := "__".join(map(str, path)), path)) != path:
                raise ValueError(f"the observation's parts {other} and {path} would both be {key!r}: rename one")
        self.observation_space = spaces.Dict(self.observation(space))

    def observation(self, observation: Any) -> Any:
        """One observation of the env, flattened. It serves those of a log too."""
        flat = {key: functools.reduce(operator.getitem, path, observation) for key, path in self._paths.items()}
        return flat or observation


def _paths_in(space: spaces.Space, depth: int = 0) -> Iterator[Path]:
    if depth > _DEEPEST:
        raise ValueError(f"observations may be nested at most {_DEEPEST} deep: give the env a flatter space")
    if not isinstance(space, _CONTAINERS):
        yield ()
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from ((key, *rest) for rest in _paths_in(part, depth + 1))


def check_not_nested(space: Any) -> None:
    """SB3 raises the same error, without a remedy."""
    if any(len(path) > 1 for path in _paths_in(space)):
        raise NotImplementedError(f"nested observation spaces are not supported{NESTING_ADVICE}")
