"""Our classes, and other packages' plug-ins, made known to RL Zoo."""

from __future__ import annotations

import importlib

from rl_zoo3 import ALGOS, exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

import sb3_per
from sb3_per import _registry
from sb3_per._cli import search
from sb3_per._util.warn import warn

ZOO_ALGORITHMS = dict(ALGOS)


def register() -> None:
    # The Zoo evaluates strings from YAML, and from --hyperparams, in these two namespaces.
    for module in (exp_manager, importlib.import_module("rl_zoo3.utils")):
        vars(module).update({name: getattr(sb3_per, name) for name in vars(sb3_per)["__all__"]}, sb3_per=sb3_per)
    for name in _registry.registered(_registry.ALGORITHMS).keys() - ZOO_ALGORITHMS.keys():
        try:
            ALGOS[name] = _registry.get_algorithm_class(name)
        except (ImportError, TypeError) as error:
            warn(str(error))
            continue
        if (relative := nearest_base(name, ZOO_ALGORITHMS)) in HYPERPARAMS_SAMPLER:
            HYPERPARAMS_SAMPLER[name] = HYPERPARAMS_SAMPLER[relative]
            HYPERPARAMS_CONVERTER[name] = HYPERPARAMS_CONVERTER[relative]
    for name in ("per-dqn", "rainbow"):
        HYPERPARAMS_SAMPLER[name], HYPERPARAMS_CONVERTER[name] = search.sample, search.convert


def nearest_base(name: str, known: dict[str, type]) -> str | None:
    """From this an algorithm takes its settings and its search space."""
    names = {cls: name for name, cls in known.items()}
    return next((names[cls] for cls in ALGOS[name].__mro__ if cls in names), None)
