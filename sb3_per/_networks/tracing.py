"""Tells whether torch is capturing a network as a graph, as its compiler and its exporters do."""

from __future__ import annotations

import torch as th

_is_exporting = getattr(th.compiler, "is_exporting", lambda: False)  # torch has it from 2.7 on


def is_captured(tensor: th.Tensor) -> bool:
    """Return whether a tensor is being compiled or traced. Tensors made meanwhile may be fakes, so keep none."""
    return type(tensor) is not th.Tensor or th.compiler.is_compiling() or th.jit.is_tracing()


def refuse_export_without_memory() -> None:
    """Raise if an exporter is capturing an LSTM's pass that neither takes nor returns its state."""
    if th.jit.is_tracing() or _is_exporting():
        raise RuntimeError(
            "this network has an LSTM, and exported in this way it would forget its past at every step: "
            "call sb3_per.export_onnx(model, path), whose file takes and returns the LSTM's state"
        )
