"""Our classes, and other packages' plug-ins, made known to RL Zoo."""

from __future__ import annotations

import importlib
import pkgutil
import re
from typing import Any

from rl_zoo3 import ALGOS, exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_per
from sb3_per import _registry
from sb3_per._cli.zoo import search
from sb3_per._cli.zoo.settings import evaluated
from sb3_per._util.warn import warn

ZOO_ALGORITHMS = dict(ALGOS)
_DOTTED = re.compile(r"\w+(\.\w+)+")


def register() -> None:
    # The Zoo evaluates strings from YAML, and from --hyperparams, in these two namespaces.
    for module in (exp_manager, importlib.import_module("rl_zoo3.utils")):
        vars(module).update({name: getattr(sb3_per, name) for name in vars(sb3_per)["__all__"]}, sb3_per=sb3_per)
    for name in _registry.registered(_registry.ALGORITHMS).keys() - ZOO_ALGORITHMS.keys():
        try:
            _add(name, _registry.get_algorithm_class(name))
        except (ImportError, TypeError) as error:
            warn(str(error))
    for name in ("per-dqn", "rainbow"):
        HYPERPARAMS_SAMPLER[name], HYPERPARAMS_CONVERTER[name] = search.sample, search.convert


def _add(name: str, algorithm: type[BaseAlgorithm]) -> None:
    ALGOS[name] = algorithm
    if (relative := nearest_base(name, ZOO_ALGORITHMS)) in HYPERPARAMS_SAMPLER:
        HYPERPARAMS_SAMPLER[name] = HYPERPARAMS_SAMPLER[relative]
        HYPERPARAMS_CONVERTER[name] = HYPERPARAMS_CONVERTER[relative]


def _imported(key: str, path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(
            f"{key} is {path}, which cannot be imported: {error}. Check its spelling, and that its module is "
            "installed or on PYTHONPATH"
        ) from error


def known(algo: str) -> str:
    """Makes the algorithm known to the Zoo, if it is given as a dotted path."""
    if _DOTTED.fullmatch(algo):
        if not (isinstance(found := _imported("--algo", algo), type) and issubclass(found, BaseAlgorithm)):
            raise ImportError(f"--algo is {algo}, which is no subclass of SB3's BaseAlgorithm")
        _add(algo, found)
    return algo


def with_classes(settings: dict[str, Any]) -> dict[str, Any]:
    """Classes and functions in the place of dotted paths and of registered buffers' names."""
    settings = dict(settings)
    for key, value in settings.items():
        if key in ("policy_kwargs", "replay_buffer_kwargs") and isinstance(value, dict):
            settings[key] = with_classes(value)
        elif key == "streams" and isinstance(value, dict):
            settings[key] = {name: with_classes(one) if isinstance(one, dict) else one for name, one in value.items()}
        elif key == "policy" and isinstance(value, str) and "." in value:
            _imported(key, value)  # the Zoo imports it again, but would not name the key
        elif key == "keep" and isinstance(value, str) and _DOTTED.fullmatch(value):
            settings[key] = _imported(key, value)
        elif isinstance(value, str) and str(key).endswith(("_class", "activation_fn")):
            if re.fullmatch(r"[\w.-]+", value) and hasattr(exp_manager, value.partition(".")[0]):
                settings[key] = evaluated(value)
            elif _DOTTED.fullmatch(value):
                settings[key] = _imported(key, value)
            elif key == "replay_buffer_class" and re.fullmatch(r"[\w-]+", value):
                settings[key] = _registry.get_buffer_class(value)
    return settings


def nearest_base(name: str, among: dict[str, type]) -> str | None:
    """From this an algorithm takes its settings and its search space."""
    names = {cls: name for name, cls in among.items()}
    return next((names[cls] for cls in ALGOS[name].__mro__ if cls in names), None)
