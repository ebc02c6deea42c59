"""Flattens observations that are nested more deeply than SB3 takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_per._store.layout import NESTING_ADVICE

_CONTAINERS = (spaces.Dict, spaces.Tuple)
_MAX_DEPTH = 32

_Path = tuple[str | int, ...]  # the keys and positions that lead to a part of an observation


class FlattenNesting(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turns nested Dict and Tuple observations into one Dict, for ``"MultiInputPolicy"``.

    The new keys are the paths to the parts, such as ``arm__joints`` or ``cameras__0``. Each part keeps its space, so an
    image stays an image. An observation that is neither a Dict nor a Tuple stays as it is.

    ```python
    import gymnasium as gym

    from sb3_per import FlattenNesting, PrioritizedDQN

    env = FlattenNesting(gym.make("Blackjack-v1"))  # its observations are tuples of three numbers
    assert list(env.observation_space) == ["0", "1", "2"]
    model = PrioritizedDQN("MultiInputPolicy", env).learn(1_000)
    ```

    :param env: the env, whose observations may be nested at most 32 deep
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._paths: dict[str, _Path] = {}  # by the new key
        if not isinstance(env.observation_space, _CONTAINERS):
            return
        for path in _paths_in(env.observation_space):
            key = "__".join(map(str, path))
            if key in self._paths:
                raise ValueError(
                    f"the observation's parts {self._paths[key]} and {path} would both be {key!r}: rename one"
                )
            self._paths[key] = path
        # A space is indexed like its observations, so the same method flattens it.
        self.observation_space = spaces.Dict(self.observation(env.observation_space))

    def observation(self, observation: Any) -> Any:
        """Flatten one observation. It may come from the env or from a log."""
        if not self._paths:
            return observation
        flat = {}
        for key, path in self._paths.items():
            part = observation
            for index in path:
                part = part[index]
            flat[key] = part
        return flat


def check_not_nested(space: spaces.Space | None) -> None:
    """Raise for a nested observation space, as SB3 would, but with a remedy in the message."""
    if any(len(path) > 1 for path in _paths_in(space)):
        raise NotImplementedError(f"nested observation spaces are not supported{NESTING_ADVICE}")


def _paths_in(space: spaces.Space | None, path: _Path = ()) -> Iterator[_Path]:
    """Yield the path to each part of a space that is neither a Dict nor a Tuple. ``path`` leads to ``space``."""
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"observations may be nested at most {_MAX_DEPTH} deep: give the env a flatter space")
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _paths_in(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, part in enumerate(space):
            yield from _paths_in(part, (*path, position))
    else:
        yield path
