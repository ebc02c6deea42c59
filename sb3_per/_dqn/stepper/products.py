"""Large matrix products. torch takes MKL's, which on AMD's processors take twice as long as oneDNN's."""

from __future__ import annotations

from typing import Any

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

LARGE_LAYER = 2**20  # weights
LEAST_WORK = 2**22  # multiplications, below which oneDNN's set-up costs more than it saves
_CAPABILITIES: Any = getattr(th.cpu, "get_capabilities", dict)()
_IS_AMD = "AMD" in _CAPABILITIES.get("cpu_name", "")
ARE_QUICKER = _IS_AMD and th.backends.mkldnn.is_available() and hasattr(th.ops.mkldnn, "_linear_pointwise")


class InOneDNN(TorchDispatchMode):
    """Within this context, oneDNN makes such products, in both passes."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is th.ops.aten.mm.default and _suits(*args):
            return _times_transposed(args[0], args[1].T)
        if operator is th.ops.aten.addmm.default and not kwargs and _suits(*args[1:]):
            bias, inputs, weight = args
            if weight.numel() >= LARGE_LAYER:  # oneDNN rearranges the right factor
                return _times_transposed(weight.T, inputs).T.contiguous().add_(bias)
            return _times_transposed(inputs, weight.T).add_(bias)
        return operator(*args, **kwargs or {})


def _suits(left: th.Tensor, right: th.Tensor) -> bool:
    return left.is_cpu and left.dtype is right.dtype is th.float32 and len(left) * right.numel() >= LEAST_WORK


def _times_transposed(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    return th.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")
