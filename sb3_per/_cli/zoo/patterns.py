"""The Zoo and SB3 look for earlier runs with ``glob``, which would read brackets in a folder's name as a pattern."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator

import rl_zoo3.utils
import stable_baselines3.common.utils

from sb3_per._util.patching import Overlay, temporarily


@contextlib.contextmanager
def taking_folders_literally() -> Iterator[None]:
    """Have both libraries take only the last part of a path as a pattern, for the length of the block."""
    literal = Overlay(glob, glob=_glob_in_folder)
    with temporarily(rl_zoo3.utils, glob=literal), temporarily(stable_baselines3.common.utils, glob=literal):
        yield


def _glob_in_folder(pattern: str) -> list[str]:
    folder, name = os.path.split(pattern)
    return glob.glob(os.path.join(glob.escape(folder), name))
