"""Weights that mean the same whether or not ``torch.compile`` has wrapped a network, and whatever the device."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from sb3_per._util.patching import temporarily

# SB3 pickles these lists of device tensors into a model's file, though it builds them again when it loads one.
BATCH_STATISTICS = (
    "batch_norm_stats",
    "batch_norm_stats_target",
    "actor_batch_norm_stats",
    "actor_batch_norm_stats_target",
    "critic_batch_norm_stats",
    "critic_batch_norm_stats_target",
)
_COMPILED = "_orig_mod"  # the name under which torch.compile's wrapper holds a module


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that ``torch.compile`` has wrapped, or the module itself if it is no such wrapper."""
    return getattr(module, _COMPILED, module)


def plain_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a ``state_dict`` with the keys that it would have if nothing were compiled."""
    return _renamed(state, _plain_key)


def keys_of(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a ``state_dict`` with the keys that ``module`` expects, whichever of its parts are compiled."""
    layer_names = [name for name, _ in module.named_modules()]
    own_keys = {_plain_key(key): key for key in [*layer_names, *module.state_dict()]}
    return _renamed(state, lambda key: own_keys.get(_plain_key(key), key))


def save_portably(model: BaseAlgorithm, file: BinaryIO, left_out: Sequence[str] = ()) -> None:
    """Save any of SB3's algorithms, without the attributes ``left_out``, so that it loads uncompiled on any device."""
    parameters = {name: plain_keys(state) for name, state in model.get_parameters().items()}
    excluded = ["train", "get_parameters", *BATCH_STATISTICS, *left_out]
    with temporarily(model, get_parameters=lambda: parameters):
        model.save(file, exclude=excluded)  # type: ignore[arg-type]


def copy_buffers(source: nn.Module, target: nn.Module) -> None:
    """Copy a network's tensors that are no parameters. A cache that the two have filled differently is passed over."""
    target_buffers = {_plain_key(name): buffer for name, buffer in target.named_buffers()}
    for name, buffer in source.named_buffers():
        counterpart = target_buffers.get(_plain_key(name))
        if counterpart is not None and counterpart.shape == buffer.shape:
            counterpart.detach().copy_(buffer.detach())


def _plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != _COMPILED)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    layer_versions = getattr(state, "_metadata", None)  # which torch keeps on a state_dict, by the layers' names
    if layer_versions is not None:
        vars(renamed)["_metadata"] = {rename(name): version for name, version in layer_versions.items()}
    return renamed
