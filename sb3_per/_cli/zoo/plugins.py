"""Our classes, other packages' plug-ins and users' dotted paths, made known to RL Zoo."""

from __future__ import annotations

import importlib
import pkgutil
import re

from rl_zoo3 import ALGOS, exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_per
from sb3_per import _registry
from sb3_per._cli.run_dir import Settings
from sb3_per._cli.zoo import search
from sb3_per._cli.zoo.algorithms import ZOO_ALGORITHMS, nearest_base
from sb3_per._cli.zoo.settings import KEYWORD_GROUPS, evaluated
from sb3_per._util.warn import warn

_DOTTED_PATH = re.compile(r"\w+(\.\w+)+")
_NAME_OR_PATH = re.compile(r"[\w.-]+")
_REGISTERED_NAME = re.compile(r"[\w-]+")


def register() -> None:
    """Give the Zoo our public names, every registered algorithm, and the search space of our DQN."""
    public = {name: getattr(sb3_per, name) for name in vars(sb3_per)["__all__"]}
    # The Zoo evaluates text from a settings file, and from --hyperparams, in these two modules.
    for module in (exp_manager, importlib.import_module("rl_zoo3.utils")):
        vars(module).update(public, sb3_per=sb3_per)
    for name in sorted(_registry.registered(_registry.ALGORITHMS).keys() - ZOO_ALGORITHMS.keys()):
        try:
            _add_algorithm(name, _registry.get_algorithm_class(name))
        except (ImportError, TypeError) as error:
            warn(str(error))
    for name in ("per-dqn", "rainbow"):
        HYPERPARAMS_SAMPLER[name] = search.sample_our_dqn
        HYPERPARAMS_CONVERTER[name] = search.settings_of_trial


def register_if_dotted(algo: str) -> str:
    """Give the Zoo the algorithm that ``algo`` names, if it is a dotted path. Returns ``algo``, for argparse."""
    if _DOTTED_PATH.fullmatch(algo):
        found = _imported("--algo", algo)
        if not (isinstance(found, type) and issubclass(found, BaseAlgorithm)):
            raise ImportError(f"--algo is {algo}, which is no subclass of SB3's BaseAlgorithm")
        _add_algorithm(algo, found)
    return algo


def _add_algorithm(name: str, algorithm: type[BaseAlgorithm]) -> None:
    """Add an algorithm to the Zoo's, with the search space of the one that it derives from."""
    ALGOS[name] = algorithm
    base = nearest_base(name, ZOO_ALGORITHMS)
    if base in HYPERPARAMS_SAMPLER:
        HYPERPARAMS_SAMPLER[name] = HYPERPARAMS_SAMPLER[base]
        HYPERPARAMS_CONVERTER[name] = HYPERPARAMS_CONVERTER[base]


def with_classes(settings: Settings) -> Settings:
    """Return the settings with classes and functions in the place of dotted paths and of registered buffers' names."""
    return {key: _resolved(key, value) for key, value in settings.items()}


def _resolved(key: str, value: object) -> object:
    if isinstance(value, dict):
        if key in KEYWORD_GROUPS:
            return with_classes(value)
        if key == "streams":  # its keys are the user's names
            return {name: with_classes(one) if isinstance(one, dict) else one for name, one in value.items()}
    elif isinstance(value, str):
        if key == "policy" and "." in value:
            _imported(key, value)  # only as a check: the Zoo imports it again, but its error would not name the key
        elif key == "keep" and _DOTTED_PATH.fullmatch(value):
            return _imported(key, value)
        elif str(key).endswith(("_class", "activation_fn")):
            return _class_named(key, value)
    return value


def _class_named(key: str, text: str) -> object:
    """Return the class that the text names. Any other text is left for the Zoo to evaluate."""
    first_name = text.partition(".")[0]
    if _NAME_OR_PATH.fullmatch(text) and hasattr(exp_manager, first_name):  # such as nn.ReLU
        return evaluated(text)
    if _DOTTED_PATH.fullmatch(text):
        return _imported(key, text)
    if key == "replay_buffer_class" and _REGISTERED_NAME.fullmatch(text):
        return _registry.get_buffer_class(text)
    return text


def _imported(key: str, path: str) -> object:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(
            f"{key} is {path}, which cannot be imported: {error}. Check its spelling, and that its module is "
            "installed or on PYTHONPATH"
        ) from error
