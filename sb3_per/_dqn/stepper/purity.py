"""Which code is known to keep no state in Python, and what would change that or the tensors that it reads."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence

from torch import nn

from sb3_per._core import Watch

_LIBRARIES = ("sb3_per.", "stable_baselines3.", "torch.nn.modules.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TABLES = (*_HOOKS, "_modules", "_parameters", "_buffers", "parts")  # the dicts that a pass reads
_FORWARD = ("__call__", "_compiled_call_impl", "forward", "extract_features", "last_layer", "encode", "make_head")
# A table that this torch lacks counts as not empty.
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", {"unknown": None}) for name in _HOOKS]
_TENSOR_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_GRADIENT_STATE = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def is_library_code(function: object) -> bool:
    """Whether it is our own function or method, SB3's or that of a layer of torch's, and no wrapper around one."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)


class PureMethod(functools.partial):
    """One of our own stand-ins for a module's method."""


def is_not_overridden(owner: object, names: Collection[str]) -> bool:
    """Whether none of these members is code of the user's, on the instance or in any of its classes."""
    on_instance = map(vars(owner).get, names)
    if any(callable(member) and type(member) is not PureMethod for member in on_instance):
        return False
    members = [vars(cls).get(name) for cls in type(owner).__mro__ for name in names]
    code = [member for member in members if callable(member) or hasattr(member, "__get__")]
    return all(is_library_code(getattr(one, "fget", one)) for one in code)


def is_known(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_LIBRARIES)


def has_hooks(module: nn.Module) -> bool:
    return any(_GLOBAL_HOOKS) or any(getattr(module, name, True) for name in _HOOKS)


def is_unobserved(module: nn.Module) -> bool:
    """Whether a call of this module itself runs no code of the user's."""
    return is_known(module) and not has_hooks(module) and is_not_overridden(module, _FORWARD)


def is_pure(network: nn.Module) -> bool:
    """Whether its passes depend on its tensors alone, and change none of them. An LSTM's state is kept in Python."""
    for module in network.modules():
        has_statistics = type(module).__module__.startswith("torch.") and bool(module._buffers)
        if has_statistics or isinstance(module, nn.RNNBase) or not is_unobserved(module):
            return False
    return all(type(weight) is nn.Parameter and not any(_TENSOR_HOOKS(weight)) for weight in network.parameters())


def watch(networks: Sequence[nn.Module], owner: type, has_gradients: bool) -> Watch:
    """Notices any change to the networks but one of their tensors' values, and a patch of the class ``owner``.

    :param has_gradients: whether it also matters which weights of the first network are frozen or have hooks
    """
    modules = [module for network in networks for module in network.modules()]
    dicts = [*_GLOBAL_HOOKS, *map(vars, modules)]
    dicts += [vars(module)[name] for module in modules for name in _TABLES if name in vars(module)]
    tensors = [tensor for network in networks for tensor in (*network.parameters(), *network.buffers())]
    probes: list[Callable[[], object]] = [probe for one in tensors for probe in (one.data_ptr, one.numel)]
    probes += [tensor.stride for tensor in tensors if tensor.ndim > 1]
    for weight in networks[0].parameters() if has_gradients else ():
        probes.append(functools.partial(_GRADIENT_STATE, weight))
        dicts += [hooks for hooks in _TENSOR_HOOKS(weight) if hooks is not None]
    return Watch(dicts, modules, {owner, *map(type, modules)}, probes)
