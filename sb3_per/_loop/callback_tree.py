"""The callbacks that one holds."""

from __future__ import annotations

from collections.abc import Iterator

from stable_baselines3.common.callbacks import BaseCallback, CallbackList


def depth_first(callback: object) -> Iterator[BaseCallback]:
    """The callback and all below it. Anything else, such as ``None``, has none."""
    if not isinstance(callback, BaseCallback):
        return
    yield callback
    listed = callback.callbacks if isinstance(callback, CallbackList) else ()
    for child in (*listed, getattr(callback, "callback_on_new_best", None), getattr(callback, "callback", None)):
        yield from depth_first(child)
