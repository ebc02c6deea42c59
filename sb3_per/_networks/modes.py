"""Passes through a network that must leave its batch statistics alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from sb3_per._util.patching import temporarily


@contextlib.contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back, since CrossQ sets those one by one."""
    with contextlib.ExitStack() as restoring:
        for module in {module for network in networks for module in network.modules()}:
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for one that ran in eval mode
                restoring.enter_context(temporarily(module, training=True, dropout=0.0))
            elif module.training:
                restoring.enter_context(temporarily(module, training=False))
        yield
