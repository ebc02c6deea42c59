"""Walks the tree that callbacks form, since a list or an event callback holds others."""

from __future__ import annotations

from collections.abc import Iterator

from stable_baselines3.common.callbacks import BaseCallback, CallbackList


def depth_first(callback: object) -> Iterator[BaseCallback]:
    """Yield a callback and all callbacks below it. Anything that is no callback, such as ``None``, yields nothing."""
    if not isinstance(callback, BaseCallback):
        return
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from depth_first(child)
    yield from depth_first(getattr(callback, "callback_on_new_best", None))  # the child of an EvalCallback
    yield from depth_first(getattr(callback, "callback", None))  # the child of any EventCallback
