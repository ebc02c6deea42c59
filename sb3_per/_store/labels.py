"""What a table calls the actions. A space carries those labels, so they go wherever a model or a buffer goes."""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable
from typing import Any

from gymnasium import spaces

_ATTRIBUTE = "action_labels"


def labels_of(space: spaces.Space) -> list[Any] | None:
    """Return the label of each action's number, or such a list for each decision. Most spaces have none."""
    return getattr(space, _ATTRIBUTE, None)


def labelled(space: spaces.Space, labels: list[Any]) -> spaces.Space:
    """Give a new discrete space its labels, and return it."""
    vars(space)[_ATTRIBUTE] = labels
    counts = [len(names) for names in labels_by_decision(space)]
    sizes = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [getattr(space, "n", None)]
    if counts != sizes:
        raise ValueError(f"the labels {labels!r:.200} do not fit {space}")
    return space


def labels_by_decision(space: spaces.Space) -> list[list[Any]]:
    """Return a list of labels for each decision, or no lists if the space has no labels."""
    labels = labels_of(space)
    if labels is None:
        return []
    return labels if isinstance(space, spaces.MultiDiscrete) else [labels]


def numbers_by_label(space: spaces.Space) -> list[dict[Hashable, int]]:
    """Return, for each decision, the number of each ``folded`` label."""
    return [{folded(label): number for number, label in enumerate(names)} for names in labels_by_decision(space)]


def folded(label: Any) -> Any:
    """Take away what does not matter in a label: surrounding spaces, letter case and Unicode form."""
    if isinstance(label, str):
        return unicodedata.normalize("NFKC", label).strip().casefold()
    return label
