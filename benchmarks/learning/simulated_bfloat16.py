"""The command `sb3-per`, in which `mixed_precision` rounds as on a processor with bfloat16, at float32's speed.

Such a processor multiplies bfloat16 numbers, sums in float32, and rounds the sum. Casts around a float32 product do
the same, to its gradients too. torch's own stand-in for the instructions takes three times as long.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch as th
from torch.nn import functional

from sb3_per._cli.main import main
from sb3_per._dqn.stepper import precision


def through_float32(product: Callable[..., th.Tensor]) -> Callable[..., th.Tensor]:
    def simulated(inputs: th.Tensor, *more: Any) -> th.Tensor:
        return product(inputs.float(), *(one.float() if th.is_tensor(one) else one for one in more)).to(inputs.dtype)

    return simulated


PRODUCTS = SimpleNamespace(linear=through_float32(functional.linear), conv2d=through_float32(functional.conv2d))

if __name__ == "__main__":
    with mock.patch.multiple(precision, functional=PRODUCTS, has_fast_bfloat16=lambda device: True):
        sys.exit(main())
