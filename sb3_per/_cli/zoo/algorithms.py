"""The algorithms that the Zoo knows by name."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from rl_zoo3 import ALGOS

ZOO_ALGORITHMS = dict(ALGOS)  # the Zoo's own, before we add any


def nearest_base(algo: str, among: Mapping[str, type]) -> str | None:
    """Name the nearest class ``among`` these that the algorithm is, or derives from."""
    names = {cls: name for name, cls in among.items()}
    for cls in ALGOS[algo].__mro__:
        if cls in names:
            return names[cls]
    return None


def parameters_of(algorithm: type) -> dict[str, inspect.Parameter]:
    """Return the parameters of an algorithm's constructor, with those that it may hand on to its bases."""
    parameters: dict[str, inspect.Parameter] = {}
    for cls in reversed(algorithm.__mro__):
        parameters.update(inspect.signature(cls.__init__).parameters)  # type: ignore[misc]
    return parameters
