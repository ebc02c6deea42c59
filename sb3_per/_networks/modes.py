"""Passes through a network that must leave its batch statistics alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from sb3_per._util.patching import temporarily


@contextlib.contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Make these networks compute as in evaluation mode, for the length of a ``with`` block.

    Afterwards each layer gets its own mode back, since CrossQ sets those one by one.
    """
    layers = {layer for network in networks for layer in network.modules()}
    with contextlib.ExitStack() as restoring:
        for layer in layers:
            if isinstance(layer, nn.RNNBase):
                # cuDNN has no backward pass for an RNN that ran in evaluation mode, which only turns its dropout off.
                restoring.enter_context(temporarily(layer, training=True, dropout=0.0))
            elif layer.training:
                restoring.enter_context(temporarily(layer, training=False))
        yield
