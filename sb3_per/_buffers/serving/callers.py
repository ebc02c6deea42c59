"""Finds on the call stack the model that is using a buffer."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "sbx.", "sb3_per.", "torch.")

Site = tuple[tuple[CodeType, int], ...]  # the calls that lead from a train() to one of its draws


class Caller(NamedTuple):
    """A running method of a model. Do not keep it: its frame would keep the model alive."""

    model: OffPolicyAlgorithm
    frame: FrameType

    @property
    def module(self) -> str:
        """The one that defines the method."""
        return self.frame.f_globals.get("__name__", "")

    @property
    def is_users(self) -> bool:
        return not self.module.startswith(_LIBRARIES)

    def mentions(self, name: str) -> bool:
        """Whether the method uses this name, itself or through the model's own methods or its module's functions."""
        pending = [self.frame.f_code]
        seen = set(pending)
        while pending:
            names = pending.pop().co_names
            if name in names:
                return True
            called = {self._code_behind(one) for one in names} - {None} - seen
            seen |= called
            pending += called
        return False

    def _code_behind(self, name: str) -> Any:
        function: Any = getattr(type(self.model), name, None) or self.frame.f_globals.get(name)
        is_users = isinstance(function, FunctionType) and not function.__module__.startswith(_LIBRARIES)
        return inspect.unwrap(function).__code__ if is_users else None

    def calls_its_base(self) -> bool:
        """Whether the method calls the ``train`` of a base class."""
        names = set(self.frame.f_code.co_names)
        return "train" in names and any(base in names for base in ("super", *_names_of_bases(type(self.model))))

    def variable(self, name: str) -> object:
        return self.frame.f_locals.get(name)

    def site(self) -> Site:
        if not self.is_users:
            return ((self.frame.f_code, 0),)
        calls = []
        frame = sys._getframe(1)
        while frame is not self.frame and frame.f_back is not None:
            frame = frame.f_back
            calls.append((frame.f_code, frame.f_lasti))
        return tuple(calls)


def _names_of_bases(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__[1:]]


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


def training(known: OffPolicyAlgorithm | None) -> Caller | None:
    """The innermost running ``train``. That of a known model may be a function of any name."""
    caller = calling("train")
    if caller is not None or known is None:
        return caller
    code = getattr(known.train, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else Caller(known, frame)
