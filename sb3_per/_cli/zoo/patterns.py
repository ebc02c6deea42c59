"""The Zoo and SB3 look for earlier runs by patterns that hold the user's folder, as if no name had brackets."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator

import rl_zoo3.utils
import stable_baselines3.common.utils

from sb3_per._util.patching import Overlay, temporarily


def _matches(pattern: str) -> list[str]:
    folder, name = os.path.split(pattern)
    return glob.glob(os.path.join(glob.escape(folder), name))


@contextlib.contextmanager
def folders_as_they_are_named() -> Iterator[None]:
    literal = Overlay(glob, glob=_matches)
    with temporarily(rl_zoo3.utils, glob=literal), temporarily(stable_baselines3.common.utils, glob=literal):
        yield
