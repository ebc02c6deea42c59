"""Refuses a model whose own NumPy code has a say in its actions, since no file could hold that code.

Comparing actions would miss a rule that seldom applies, such as a safety shield's. So an override of ``predict`` is
given values that cannot be looked at. If it hands those on and returns the answer, it changes no action.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, NoReturn
from unittest import mock

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._export.interface import Interface
from sb3_per._networks.recurrent import RecurrentPolicy
from sb3_per._networks.weights import uncompiled

_KNOWN_PACKAGES = ("stable_baselines3", "sb3_contrib", "sb3_per")
_CALLS = 1_000  # enough to meet a rule that goes by chance or by a count
_REMEDY = (
    "Write that rule in torch, in the network's forward() or the policy's _predict(), which are exported. Or export "
    "the agent without it, by loading the saved model with the base class, and apply the rule where the file runs"
)


class _Sealed:
    """Stands for an observation, a mask, a state or an action, and raises if its value is asked for."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("predict() looked at a value that it was only to hand on")

    __array__ = _refuse
    __bool__ = _refuse
    __eq__ = _refuse


def refuse_overrides(model: OffPolicyAlgorithm, interface: Interface) -> None:
    """Raise unless the model's deterministic actions come from methods that the export knows or can capture."""
    policy = uncompiled(model.policy)
    in_numpy = ["obs_to_tensor", "unscale_action"]
    if isinstance(policy, RecurrentPolicy):
        in_numpy.append("step")
    for name in in_numpy:
        if not _is_known(getattr(policy, name)):
            raise ValueError(f"{type(policy).__name__} has its own {name}(), which a file cannot run. {_REMEDY}")

    for owner in (model, policy):
        if _is_known(owner.predict):
            continue
        try:
            _check_hands_on(owner, interface, takes_masks=owner is model and interface.takes_separate_mask)
        except Exception as error:
            raise ValueError(
                f"{type(owner).__name__} has its own predict(), which with deterministic=True does more than return "
                f"what super().predict() does, and a file cannot run that code. {_REMEDY}"
            ) from error


def _is_known(method: object) -> bool:
    """Return whether a method is SB3's, sb3-contrib's or ours. A wrapper that has copied its names is not."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in _KNOWN_PACKAGES


def _check_hands_on(owner: Any, interface: Interface, takes_masks: bool) -> None:
    """Raise unless ``owner.predict`` gives the known ``predict`` its arguments, and returns what that one does."""
    base = next(cls for cls in type(owner).__mro__ if "predict" in vars(cls) and _is_known(vars(cls)["predict"]))
    known_predict = vars(base)["predict"]
    signature = inspect.signature(known_predict)

    parts = {part.key: _Sealed() for part in interface.observed}
    observation = dict(parts) if interface.is_dict else parts[None]
    keywords: dict[str, object] = {"deterministic": True}
    if takes_masks:
        keywords["action_masks"] = _Sealed()
    next_state = None
    if interface.lstm_hidden_size:
        keywords["state"] = _Sealed()
        next_state = _Sealed()
    answer = (_Sealed(), next_state)

    def stand_in(self: object, *args: object, **kwargs: object) -> object:
        if self is not owner:  # another model, as in another thread
            return known_predict(self, *args, **kwargs)
        received = signature.bind(self, *args, **kwargs).arguments
        _check_same([received["observation"]], [observation])
        _check_same([received.get(name) for name in keywords], keywords.values())
        if isinstance(observation, dict):
            _check_same(observation.values(), parts.values())
        return answer

    with mock.patch.object(base, "predict", stand_in):
        for _ in range(_CALLS):
            _check_same(owner.predict(observation, **keywords), answer)


def _check_same(found: Iterable[object], expected: Iterable[object]) -> None:
    if list(map(id, found)) != list(map(id, expected)):
        raise TypeError("predict() replaced a value that it was only to hand on")
