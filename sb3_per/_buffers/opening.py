"""Reads any saved buffer for a model: a file of ``save``, a pickle of ours, or a pickle of SB3's."""

from __future__ import annotations

import io
import os
import pickle
from typing import BinaryIO, cast

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import open_path

from sb3_per._buffers import adoption, saving
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving.handover import OwnsReplay, returns_of
from sb3_per._buffers.state import refill
from sb3_per._store.files.container import SIGNATURE
from sb3_per._util import checks

SUFFIX = ".sb3per"

SB3Path = str | os.PathLike[str] | io.BufferedIOBase  # what SB3's load_replay_buffer takes


def names_our_format(path: SB3Path) -> bool:
    """Return whether a path or an open file has our suffix. Whoever opens such a file expects that no code runs."""
    name = path if isinstance(path, (str, os.PathLike)) else getattr(path, "name", "")
    return str(name).lower().endswith(SUFFIX)


def open_for(model: OffPolicyAlgorithm, path: SB3Path) -> ReplayBuffer:
    """Return a buffer with the saved transitions, of the kind that the model asks for. The model is not changed."""
    loaded = _read(model, path)
    if isinstance(model, OwnsReplay):
        model._check_loaded_buffer(loaded)
    if isinstance(loaded, SumTreeReplayBuffer):
        adoption.adopt(model, loaded)
        return loaded

    if not hasattr(loaded, "handle_timeout_termination"):  # the pickle is from before SB3 2.1
        loaded.handle_timeout_termination = False
        loaded.timeouts = np.zeros_like(loaded.dones)
    if adoption.asks_for_ours(model):
        return adoption.copy_of_stock_buffer(model, loaded)
    if isinstance(loaded, NStepReplayBuffer):
        vars(loaded).update(returns_of(model))
    loaded.device = model.device
    return loaded


def _read(model: OffPolicyAlgorithm, path: SB3Path) -> ReplayBuffer:
    """Open the path as SB3 would, and read it. A file that the caller has opened stays open."""
    if isinstance(path, (str, os.PathLike)):
        with open_path(checks.path("path", path), "r", suffix="pkl") as file:
            return _read_file(model, cast(BinaryIO, file), path)
    return _read_file(model, cast(BinaryIO, open_path(path, "r")), path)


def _read_file(model: OffPolicyAlgorithm, file: BinaryIO, path: SB3Path) -> ReplayBuffer:
    start = file.tell()
    signature = file.read(len(SIGNATURE))
    file.seek(start)
    if signature == SIGNATURE:
        return _read_our_format(model, file)
    if names_our_format(path):
        raise ValueError(
            f"{path} is named like a file of save(), in which no code runs, but is not one. If it is a pickle "
            "that you trust, rename it to .pkl"
        )
    try:
        loaded = pickle.load(file)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is cut short or is no saved replay buffer: {error}") from error
    if not isinstance(loaded, ReplayBuffer):
        raise ValueError(f"{path} is no saved replay buffer: it holds a {type(loaded).__name__}")
    return loaded


def _read_our_format(model: OffPolicyAlgorithm, file: BinaryIO) -> SumTreeReplayBuffer:
    if not adoption.asks_for_ours(model):
        return SumTreeReplayBuffer.load(file, model.device)
    buffer = object.__new__(SumTreeReplayBuffer)  # adoption gives it the class and the attributes of the model's
    with saving.reading(file) as saved:
        refill(buffer, saved, model.device, changes={})
    return buffer
