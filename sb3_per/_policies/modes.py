"""Passes through a network that must leave its batch statistics alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back, since CrossQ sets those one by one."""
    training = [module for network in networks for module in network.modules() if module.training]
    try:
        for module in training:
            vars(module)["training"] = False
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
