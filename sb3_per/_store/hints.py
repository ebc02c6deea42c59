"""Names for the types that the store's modules share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

# An array, or a dict of arrays for a Dict space. Only the space tells which, so a union would need a cast at each use.
Observations: TypeAlias = Any

# One env's info. Its keys and its values are the env's business.
Info: TypeAlias = Mapping[Any, Any]

# An object of JSON in a file. Whoever reads a value checks it.
Json: TypeAlias = dict[str, Any]
