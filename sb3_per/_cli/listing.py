"""``list``: the buffers and algorithms that installed packages have registered."""

from __future__ import annotations

from collections.abc import Callable

from sb3_per import _registry


def list_classes() -> None:
    """Print each registered name with its class, or with the reason why that cannot be loaded."""
    _list_group("Buffers", _registry.BUFFERS, _registry.get_buffer_class)
    _list_group("Algorithms", _registry.ALGORITHMS, _registry.get_algorithm_class)


def _list_group(title: str, group: str, load: Callable[[str], type]) -> None:
    print(f"{title}:")
    for name, entry_point in _registry.registered(group).items():
        try:
            load(name)
            print(f"  {name:<18}{entry_point.value}")
        except (ImportError, TypeError) as error:
            print(f"  {name:<18}broken: {error}")
