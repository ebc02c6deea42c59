"""The settings and statistics of a model's run: kept in its file, and brought back to resume or to play."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import yaml
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._checkpoints.folders import NORMALIZER
from sb3_per._cli import runs
from sb3_per._cli.zoo.settings import evaluated
from sb3_per._envs.normalizers import STATISTICS, saved_attribute
from sb3_per._util import credentials
from sb3_per._util.warn import warn

_ATTRIBUTE = "_sb3_per_origin"
_FLAGS = (
    "algo",
    "env",
    "gym_packages",
    "vec_env",
    "eval_freq",
    "eval_episodes",
    "n_eval_envs",
    "save_freq",
    "save_replay_buffer",
    "log_interval",
)
_OF_THE_ENV = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")
_OF_THE_TASK = (*_OF_THE_ENV, "normalize", "eval_env_wrapper", "eval_epsilon", "eval_fire_on_life_loss")
_OF_THE_NOISE = ("noise_type", "noise_std")  # a model has them as its action_noise
_OF_THE_NETWORK = ("n_atoms", "v_min", "v_max", "noisy", "distribution", "value_rescaling", "use_sde")


@dataclasses.dataclass
class Origin:
    path: Path
    data: dict[str, Any]  # the model's attributes, as JSON
    flags: dict[str, Any]
    settings: dict[str, Any] | None  # None if the command did not train this model
    normalizer: bytes | None  # a pickled VecNormalize

    def has_all_settings(self) -> bool:
        """The file of an earlier release has only those of the task."""
        return self.settings is not None and "policy" in self.settings

    def attribute(self, name: str) -> Any:
        return saved_attribute(self.data, name)


class Stamp:
    """An attribute of the model, so that whoever saves the model also saves the statistics of that moment."""

    __slots__ = ("_flags", "_model", "_settings")  # SB3 would write a __dict__ into the file as text

    def __init__(self, model: Any, flags: dict[str, Any], settings: dict[str, Any]) -> None:
        self._model = model
        self._flags = {name: flags[name] for name in _FLAGS}
        self._settings = credentials.hidden(settings)
        callbacks = settings.get("callback")
        if any(isinstance(one, BaseCallback) for one in (callbacks if isinstance(callbacks, list) else [callbacks])):
            self._settings["callback"] = credentials.HIDDEN  # an object may hold anything
        setattr(model, _ATTRIBUTE, self)

    def __reduce__(self) -> Any:
        """It loads as bytes, so that loading the model needs neither this class nor the env's wrappers."""
        normalizer = self._model.get_vec_normalize_env()
        statistics = None if normalizer is None else cloudpickle.dumps(normalizer)
        return bytes, (cloudpickle.dumps((self._model.num_timesteps, self._flags, self._settings, statistics)),)


def read_notes(text: Any) -> dict[str, Any]:
    """The Zoo's config.yml or args.yml, without the entries that it wrote but cannot read, such as a lambda."""
    document: Any = yaml.compose(text, yaml.SafeLoader)
    if isinstance(document, yaml.MappingNode):
        pairs = document.value
    else:  # an OrderedDict, whose one argument is its pairs
        pairs = [pair.value for pair in document.value[0].value]
    notes = {}
    for key, value in pairs:
        with contextlib.suppress(yaml.YAMLError):
            notes[key.value] = yaml.UnsafeLoader("").construct_document(value)
    return notes


def _noted_in(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags of a run, and its settings with those that flags gave."""
    try:
        flags, settings = (read_notes((folder / name).read_bytes()) for name in ("args.yml", "config.yml"))
    except (OSError, yaml.YAMLError, AttributeError):  # missing, or cut short by a kill
        return {}, {}
    for name in ("env_kwargs", "eval_env_kwargs"):
        if flags.get(name):
            settings.setdefault(name, flags[name])
    if flags.get("n_timesteps", 0) > 0:
        settings["n_timesteps"] = flags["n_timesteps"]
    return flags, settings


def origin_of(model: Path, checkpoint: Path | None, env_name: str) -> Origin:
    origin = Origin(model, runs.data_of(model), {}, None, None)
    # The Zoo keeps its notes beside the model, in a folder named after the env. Secrets are only there.
    run = model.absolute().parents[2] if model.absolute().parent.parent.name == runs.CHECKPOINTS else model.parent
    others = (path.parent for path in run.glob("*/args.yml") if not (run / env_name).is_dir())
    folder = next(others, run / env_name)
    flags, noted = _noted_in(folder)
    stamp = origin.attribute(_ATTRIBUTE)
    steps, stamped_flags, stamped, statistics = (None, {}, {}, None) if stamp is None else pickle.loads(stamp)
    is_stamped = steps == origin.data["num_timesteps"]  # otherwise a script has trained it, in an env of its own
    is_the_runs = flags.get("seed", -1) == origin.data.get("seed") and (is_stamped or stamp is None)
    if is_stamped:
        origin.settings = credentials.restored(stamped, noted)
        origin.normalizer = statistics
        if is_the_runs and not origin.has_all_settings():
            origin.settings = noted | origin.settings
        origin.flags = _kept_flags(flags if is_the_runs else {}) | stamped_flags
        return origin
    if flags:
        origin.flags = _kept_flags(flags)
        origin.settings = noted if is_the_runs else {key: noted[key] for key in _OF_THE_TASK if key in noted}
    statistics = origin.attribute(STATISTICS)
    if statistics is not None:  # our algorithms' files say what they were trained under
        origin.normalizer = statistics or None
    elif (path := (checkpoint or folder) / NORMALIZER).exists():
        origin.normalizer = path.read_bytes()
        saved_last = folder.name if (run / f"{folder.name}.zip").exists() else "best_model"
        if checkpoint is None and origin.flags and model.stem != saved_last:
            warn(f"{model} was saved without the VecNormalize statistics of its step, so it gets the run's last ones.")
    return origin


def _kept_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in _FLAGS if name in flags}


def settings_of(origin: Origin, read_defaults: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Those of the model's run. Where they are lost, defaults fill in only what the model does not hold."""
    if origin.has_all_settings():
        settings = dict(origin.settings or {})
    else:
        settled = {*origin.data, *_OF_THE_NOISE, *(() if origin.settings is None else _OF_THE_TASK)}
        settings = {key: value for key, value in read_defaults().items() if key not in settled}
        settings |= origin.settings or {}
        settings["n_envs"] = origin.data["n_envs"]
    return {key: value for key, value in settings.items() if value is not None or key not in _OF_THE_TASK}


def inherited(origin: Origin, kept: dict[str, Any], asked: dict[str, Any], env_id: str) -> dict[str, Any]:
    """The settings for going on with this model: those that it has ``kept``, but for those that the user chose."""
    settings = kept | asked
    if origin.has_all_settings():  # the weights fit no other network
        settings = {key: value for key, value in settings.items() if key != "policy_kwargs"}
        settings |= {key: kept[key] for key in ("policy", "policy_kwargs") if key in kept}
    for key in origin.data.keys() & {"gamma", *(settings.keys() & _OF_THE_NETWORK)}:
        if key not in asked:
            settings[key] = origin.data[key]
        elif key != "gamma" and settings[key] != origin.data[key]:
            raise ValueError(f"{origin.path} was trained with {key} {origin.data[key]}: leave out {key} to go on")
    if origin.settings is not None:
        if getattr(gym.registry.get(origin.flags["env"]), "entry_point", None) == gym.spec(env_id).entry_point:
            for key in settings.keys() & {"env_kwargs", "eval_env_kwargs"}:
                settings[key] = (kept.get(key) or {}) | (asked.get(key) or {})
        else:  # another kind of env takes other keywords
            settings["env_kwargs"] = asked.get("env_kwargs") or {}
            settings["eval_env_kwargs"] = asked.get("eval_env_kwargs")
        # Evaluations get the secrets that the command gives for training, if they lack their own.
        if settings.get("eval_env_kwargs"):
            settings["eval_env_kwargs"] = credentials.restored(settings["eval_env_kwargs"], asked.get("env_kwargs", {}))
        check_secrets(origin, settings)
        for key in _OF_THE_ENV:
            before = runs.shown(kept.get(key) or None)
            now = runs.shown(settings.get(key) or None)
            if now != before:
                warn(f"{origin.path} was trained with {key} {before}, and goes on with {now}.")
    if origin.normalizer is not None:
        is_changed = "normalize" in asked and asked["normalize"] != kept.get("normalize")
        if is_changed and not _fits(pickle.loads(origin.normalizer), evaluated(settings["normalize"])):
            raise ValueError(f"{origin.path} was trained with another normalize: leave that out to keep the model's")
        settings["normalize"] = settings.get("normalize") or True
    elif settings.get("normalize") and origin.data["num_timesteps"]:
        raise ValueError(
            f"{origin.path} has no VecNormalize statistics. If it was trained without, pass --hyperparams "
            f"normalize:False; otherwise put its {NORMALIZER} beside it, in a folder named after the env"
        )
    return settings


def buffer_settings(origin: Origin) -> dict[str, Any]:
    """Those of the model, without the copies of its ``n_steps`` and ``gamma``, which could not follow a change."""
    chosen = origin.attribute("replay_buffer_class")
    keywords = dict(origin.attribute("replay_buffer_kwargs") or {})
    settings = {"replay_buffer_class": chosen, "replay_buffer_kwargs": keywords}
    if chosen in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, SumTreeReplayBuffer):  # SB3's choices, and ours
        if keywords.get("gamma") == origin.data["gamma"]:
            del keywords["gamma"]
        if "n_steps" in keywords:
            settings["n_steps"] = keywords.pop("n_steps")
        if chosen is not SumTreeReplayBuffer:
            settings["replay_buffer_class"] = None
    return settings


def check_secrets(origin: Origin, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if names := credentials.hidden_names(value, key):
            is_flag = key in ("env_kwargs", "eval_env_kwargs")
            remedy = f"--{key.replace('_', '-')}" if is_flag else f"{key} in --hyperparams or a --conf-file"
            raise ValueError(
                f"{origin.path} was trained with {', '.join(names)}, which may be secret and so stayed in its run's "
                f"folder. Use the model from that folder, or give it again with {remedy}"
            )


def _fits(normalizer: Any, normalize: Any) -> bool:
    options = {"norm_obs": True, "norm_reward": True, **(normalize if isinstance(normalize, dict) else {})}
    options.pop("gamma", None)  # it follows the model's
    return bool(normalize) and all(vars(normalizer).get(name) == value for name, value in options.items())
