"""Weights that mean the same whether or not ``torch.compile`` has wrapped a network, and whatever the device."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from torch import nn

from sb3_per._util.patching import temporarily

# SB3 pickles these lists of device tensors into a DQN's file, though it builds them again when it loads one.
BATCH_STATISTICS = (
    *("batch_norm_stats", "batch_norm_stats_target", "actor_batch_norm_stats", "critic_batch_norm_stats"),
    *("actor_batch_norm_stats_target", "critic_batch_norm_stats_target"),
)


def _plain(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # each layer's version
        renamed._metadata = {rename(key): value for key, value in state._metadata.items()}
    return renamed


def plain_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """A ``state_dict`` with the keys that it would have if nothing were compiled."""
    return _renamed(state, _plain)


def keys_of(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """A ``state_dict`` with the keys that ``module`` expects."""
    own = {_plain(key): key for key in (*dict(module.named_modules()), *module.state_dict())}
    return _renamed(state, lambda key: own.get(_plain(key), key))


def save_portably(model: Any, file: BinaryIO, left_out: Sequence[str] = ()) -> None:
    """``model.save``, for any of SB3's algorithms."""
    parameters = {name: plain_keys(state) for name, state in model.get_parameters().items()}
    with temporarily(model, get_parameters=lambda: parameters):
        model.save(file, exclude=["train", "get_parameters", *BATCH_STATISTICS, *left_out])


def copy_buffers(source: nn.Module, target: nn.Module) -> None:
    """A network's tensors that are no parameters. A cache that the two have filled differently is passed over."""
    buffers = {_plain(name): buffer for name, buffer in target.named_buffers()}
    for name, buffer in source.named_buffers():
        if (other := buffers.get(_plain(name))) is not None and other.shape == buffer.shape:
            other.detach().copy_(buffer.detach())
