"""A pickle names each class and function by its module. This serves the names that released files hold."""

import importlib
import sys
import types
from typing import Any

# For each module that a released file names: what it is asked for, and the module that has that today.
FORMER_HOMES = {
    "sb3_per": {
        "OneStep": "_buffers.batches",
        "DuelingHead": "_networks.network",
        "DuelingQNetwork": "_networks.network",
        "FractionEmbedding": "_networks.network",
        "RainbowQNetwork": "_networks.network",
        "NoisyLinear": "_networks.noisy",
        "_blank_policy": "_networks.policies",
        "_StepWithLastMask": "_envs.last_masks",
        "_predict_without_masks": "_envs.masks",
    },
    "sb3_per._algorithms.dueling": {
        "DuelingHead": "_networks.network",
        "DuelingQNetwork": "_networks.network",
        "_blank_policy": "_networks.policies",
    },
    "sb3_per._samples": {"OneStep": "_buffers.batches"},
    "sb3_per._policies.branches": {"Branches": "_networks.branches", "_Places": "_networks.branches"},
    "sb3_per._training.masks": {"MaskFormat": "_envs.masks", "MaskReader": "_envs.masks"},
    "sb3_per._training.resuming.wrapper": {"Journal": "_envs.resumable", "Replayed": "_envs.resumable"},
}


def find(module: str, name: str) -> Any:
    """What ``module.name`` meant in a release."""
    home = FORMER_HOMES.get(module, {}).get(name)
    if home is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"sb3_per.{home}"), name)


class _FormerModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return find(self.__name__, name)


def register_former_modules() -> None:
    """Make each former module importable, with the packages above it."""
    for module in FORMER_HOMES:
        while module != "sb3_per":
            sys.modules.setdefault(module, _FormerModule(module))
            module = module.rpartition(".")[0]
