"""Gives some of the networks' modules other methods while a gradient step lasts. Their hooks still run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from torch import nn

from sb3_per._dqn.stepper.purity import PureMethod, is_library_code
from sb3_per._networks.noisy import NoisyLinear

Method = tuple[nn.Module, str, Callable[..., th.Tensor]]  # a module, a method's name, and what takes its place


class Substitutes:
    """A context for each gradient step. A subclass finds the methods, and says how a linear layer multiplies."""

    _networks: tuple[nn.Module, ...] = ()
    _methods: tuple[Method, ...] = ()
    _is_active = False

    def of(self, networks: tuple[nn.Module, ...]) -> Substitutes:
        if networks != self._networks:
            found = self._find_methods(nn.ModuleList(networks))
            self._networks = networks
            self._methods = tuple((one, name, PureMethod(self._call, one, name, new)) for one, name, new in found)
        return self

    def _find_methods(self, network: nn.Module) -> Iterator[Method]:
        raise NotImplementedError

    def _linear(self, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
        raise NotImplementedError

    def _linear_layer(self, layer: Any, input: th.Tensor) -> th.Tensor:
        if isinstance(layer, NoisyLinear):
            return layer._outputs(input, self._linear)
        return self._linear(input, layer.weight, layer.bias)

    def _call(self, module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        own = getattr(type(module), name)
        return (method if self._is_active and is_library_code(own) else own)(module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # a hook has copied a network, and nothing will take the copy's methods back

    def __enter__(self) -> None:
        self._is_active = True
        for module, name, method in self._methods:
            vars(module).setdefault(name, method)

    def __exit__(self, *_: object) -> None:
        self._is_active = False
        for module, name, method in self._methods:
            if vars(module).get(name) is method:
                del vars(module)[name]
