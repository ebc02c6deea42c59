"""Finds on the call stack the model that is using a buffer."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import NamedTuple

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

Site = tuple[tuple[CodeType, int], ...]  # the calls that lead from a train() to one of its draws


class Caller(NamedTuple):
    """A running method of a model. Do not keep it: its frame would keep the model alive."""

    model: OffPolicyAlgorithm
    frame: FrameType

    @property
    def module(self) -> str:
        """The one that defines the method."""
        return self.frame.f_globals.get("__name__", "")

    def mentions(self, *names: str) -> bool:
        """Whether the method's own code uses all these names."""
        return all(name in self.frame.f_code.co_names for name in names)

    def variable(self, name: str) -> object:
        return self.frame.f_locals.get(name)

    def site(self) -> Site:
        calls = []
        frame = sys._getframe(1)
        while frame is not self.frame and frame.f_back is not None:
            frame = frame.f_back
            calls.append((frame.f_code, frame.f_lasti))
        return tuple(calls)


def calling(method: str) -> Caller | None:
    """The innermost running call of a model's method of this name."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, OffPolicyAlgorithm):
                return Caller(owner, frame)
        frame = frame.f_back
    return None


def is_called_by(method: str) -> bool:
    """Whether a function of this name has called the caller directly. It takes far less time than ``calling``."""
    return sys._getframe(2).f_code.co_name == method
