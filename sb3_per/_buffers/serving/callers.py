"""Finds on the call stack the model that is using a buffer."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "sbx.", "sb3_per.", "torch.")

# The calls that lead to one of a train()'s draws, from the innermost out to the train(): each one's code and position.
Site = tuple[tuple[CodeType, int], ...]


class Caller(NamedTuple):
    """A running method of a model. Do not keep one, since it would keep the model alive."""

    model: OffPolicyAlgorithm
    frame: FrameType

    @property
    def module(self) -> str:
        """The name of the module that defines the method."""
        return self.frame.f_globals.get("__name__", "")

    @property
    def is_users(self) -> bool:
        """Whether the method is the user's own, and not that of a library whose ways we know."""
        return not self.module.startswith(_LIBRARIES)

    def variable(self, name: str) -> object:
        """Return one of the method's local variables, or ``None`` if it has none of that name."""
        return self.frame.f_locals.get(name)

    def site(self) -> Site:
        """Return the place in the method that is drawing now. A library's method has only one such place."""
        if not self.is_users:
            return ((self.frame.f_code, 0),)
        calls = []
        frame = sys._getframe(1)
        while frame is not self.frame and frame.f_back is not None:
            frame = frame.f_back
            calls.append((frame.f_code, frame.f_lasti))
        return tuple(calls)

    def calls_its_base(self) -> bool:
        """Return whether the method calls the ``train`` of a base class."""
        names = set(self.frame.f_code.co_names)
        if "train" not in names:
            return False
        bases = type(self.model).__mro__[1:]
        return "super" in names or any(base.__name__ in names for base in bases)

    def mentions(self, name: str) -> bool:
        """Return whether the method uses a name: itself, or through the user's methods and functions that it calls."""
        pending = [self.frame.f_code]
        seen = set(pending)
        while pending:
            used_names = pending.pop().co_names
            if name in used_names:
                return True
            for used_name in used_names:
                code = self._users_code_named(used_name)
                if code is not None and code not in seen:
                    seen.add(code)
                    pending.append(code)
        return False

    def _users_code_named(self, name: str) -> CodeType | None:
        """Return the code of the model's method or of the module's function with this name, if the user wrote it."""
        function = getattr(type(self.model), name, None) or self.frame.f_globals.get(name)
        if isinstance(function, FunctionType) and not function.__module__.startswith(_LIBRARIES):
            return inspect.unwrap(function).__code__
        return None


def calling(method: str) -> Caller | None:
    """Return the innermost running call of a model's method of this name."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, OffPolicyAlgorithm):
                return Caller(owner, frame)
        frame = frame.f_back
    return None


def running_train(known_model: OffPolicyAlgorithm | None) -> Caller | None:
    """Return the innermost running call of a model's ``train``. The known model's may be a function of any name."""
    caller = calling("train")
    if caller is not None or known_model is None:
        return caller
    code = getattr(known_model.train, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is code:
            return Caller(known_model, frame)
        frame = frame.f_back
    return None


def model_that_builds(buffer: object) -> OffPolicyAlgorithm | None:
    """Return the model that is building this as its ``replay_buffer``. A second buffer of a subclass has none."""
    caller = calling("_setup_model")
    if caller is None:
        return None
    model = caller.model
    if model.replay_buffer is None and model.replay_buffer_class is type(buffer):
        return model
    return None
