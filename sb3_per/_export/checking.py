"""Compares an exported file with the model's ``predict``."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._datasets.masks import KEY as MASK
from sb3_per._export.agent import Agent
from sb3_per._export.interface import STATE, Arrays, Interface
from sb3_per._export.isolation import policy_on_cpu
from sb3_per._export.samples import sample_inputs
from sb3_per._util.optional import require

_ROW_COUNTS = (1, 64)
_ONLY_FATAL = 4  # of ONNX Runtime's levels of logging
_SHAKES = 32  # All of them leave a tie on the same side once in two billion times.
_SHAKE_SIZE = 1e-3  # of a layer's typical weight: a little more than a GPU's TF32 rounds by
_LEAST_TYPICAL_WEIGHT = 1e-3  # so that a layer of zeros is shaken too


def check_file(contents: bytes, model: OffPolicyAlgorithm, interface: Interface) -> None:
    """Raise unless the file gives what ``predict`` does, as far as rounding allows."""
    names = interface.output_names
    samples = [sample_inputs(interface, rows) for rows in _ROW_COUNTS]
    for inputs, exported in zip(samples, _run_file(contents, names, samples), strict=True):
        predicted = _predictions(model, interface, inputs)
        if all(map(_agree, exported, predicted)):
            continue
        spreads = _rounding_spreads(Agent(policy_on_cpu(model), interface), inputs)
        for name, found, expected, spread in zip(names, exported, predicted, spreads, strict=True):
            if not _agree(found, expected, spread):
                raise ValueError(
                    f"the exported file's {name!r} is not what predict() gives for the same observations, so it was "
                    "not written. With deterministic=True, the policy must compute its result in torch, from each "
                    "row's inputs alone: without random draws, and without anything kept from earlier calls"
                )


def _run_file(contents: bytes, names: list[str], samples: list[Arrays]) -> list[list[np.ndarray]]:
    """Return the file's outputs for each sample of inputs."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL  # Whatever matters is raised.
    try:
        session = runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
        return [session.run(names, inputs) for inputs in samples]
    except Exception as error:  # The runtime's errors have no base class of their own.
        raise ValueError(
            f"ONNX Runtime cannot run the exported file, so it was not written: {error}\nReplace that operation in the "
            "policy's networks, or try a newer exporter: pip install --upgrade torch onnxscript"
        ) from error


def _agree(found: np.ndarray, expected: np.ndarray, spread: np.ndarray | float = 0.0) -> bool:
    """Return whether two outputs differ only where, or only as much as, rounding moves them by ``spread``."""
    if found.shape != expected.shape:
        return False
    if np.issubdtype(found.dtype, np.floating):
        last_digits = 1e-5 * np.abs(expected).max()
        return bool(np.all(np.abs(found - expected) <= spread + last_digits))
    is_near_tie = spread != 0
    return bool(np.all((found == expected) | is_near_tie))


def _predictions(model: OffPolicyAlgorithm, interface: Interface, inputs: Arrays) -> list[np.ndarray]:
    """Return the file's outputs as the model gives them."""
    obs: Any = {part.key: inputs[part.name] for part in interface.observed}
    if not interface.is_dict:
        obs = obs[None]
    if interface.normalizer is not None:
        obs = interface.normalizer.normalize_obs(obs)

    keywords: dict[str, Any] = {"deterministic": True}
    if interface.mask_format is not None:
        masks = inputs[MASK]
        if not interface.takes_separate_mask:
            masks = interface.mask_format.in_raw(inputs, len(masks))
        keywords["action_masks"] = interface.mask_format.allow_all_if_empty(masks)
    if interface.lstm_hidden_size:
        keywords["state"] = tuple(inputs[name] for name in STATE)

    with th.compiler.set_stance("force_eager"):  # a compiled network would be compiled again for these shapes
        actions, next_state = model.predict(obs, **keywords)
    return [actions, *(next_state or ())]


def _rounding_spreads(agent: Agent, inputs: Arrays) -> list[np.ndarray]:
    """Measure how far rounding can move each output, by shaking the weights a little.

    A discrete action that this changes is a near tie, which another runtime may well decide otherwise.
    """
    unshaken = _spreads(agent, inputs, shake_size=0)
    if any(spread.any() for spread in unshaken):  # it is not rounding that moves this agent's outputs
        return [np.zeros_like(spread) for spread in unshaken]
    return _spreads(agent, inputs, _SHAKE_SIZE)


def _spreads(agent: Agent, inputs: Arrays, shake_size: float) -> list[np.ndarray]:
    """Return the range of each output over many runs, each with other noise on the weights."""
    generator = th.Generator().manual_seed(0)
    weights = {name: weight for name, weight in agent.named_parameters() if weight.is_floating_point()}
    runs = []
    for _ in range(_SHAKES):
        shaken = {name: weight + shake_size * _noise_for(weight, generator) for name, weight in weights.items()}
        tensors = {name: th.from_numpy(array.copy()) for name, array in inputs.items()}  # a network may write to them
        with th.no_grad():
            runs.append(th.func.functional_call(agent, shaken, (tensors,)))
    return [np.ptp(th.stack(outputs).numpy(), axis=0) for outputs in zip(*runs, strict=True)]


def _noise_for(weight: th.Tensor, generator: th.Generator) -> th.Tensor:
    typical = weight.abs().mean().clamp(min=_LEAST_TYPICAL_WEIGHT)
    return typical * th.randn(weight.shape, generator=generator, device=weight.device)
