"""What a model's weights depend on: kept in its file, and brought back to resume or to play."""

from __future__ import annotations

import dataclasses
import json
import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import yaml
from stable_baselines3.common.save_util import json_to_data

from sb3_per._cli import runs
from sb3_per._cli.settings import evaluated
from sb3_per._training.checkpoints.folders import NORMALIZER
from sb3_per._util.warn import warn

_ATTRIBUTE = "_sb3_per_origin"
_FLAGS = ("algo", "env", "gym_packages")
_OF_THE_ENV = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")
_KEPT = (*_OF_THE_ENV, "normalize", "eval_env_wrapper", "eval_epsilon", "eval_fire_on_life_loss")
_OF_THE_NETWORK = ("n_atoms", "v_min", "v_max", "noisy", "distribution", "value_rescaling", "use_sde")


@dataclasses.dataclass
class Origin:
    path: Path
    data: dict[str, Any]  # the model's attributes, as JSON
    flags: dict[str, Any]
    settings: dict[str, Any] | None  # None if the command did not train this model
    normalizer: bytes | None  # a pickled VecNormalize


class Stamp:
    """An attribute of the model, so that whoever saves the model also saves the statistics of that moment."""

    __slots__ = ("_kept", "_model")  # SB3 would write a __dict__ into the file as text

    def __init__(self, model: Any, flags: dict[str, Any], settings: dict[str, Any]) -> None:
        self._model = model
        self._kept = {name: flags[name] for name in _FLAGS}, {key: settings[key] for key in _KEPT if key in settings}
        setattr(model, _ATTRIBUTE, self)

    def __reduce__(self) -> Any:
        """It loads as bytes, so that loading the model needs neither this class nor the env's wrappers."""
        normalizer = self._model.get_vec_normalize_env()
        statistics = None if normalizer is None else cloudpickle.dumps(normalizer)
        return bytes, (cloudpickle.dumps((self._model.num_timesteps, *self._kept, statistics)),)


def origin_of(model: Path, checkpoint: Path | None, env_name: str) -> Origin:
    data = runs.data_of(model)
    if _ATTRIBUTE in data:
        steps, *kept = pickle.loads(json_to_data(json.dumps({"stamp": data[_ATTRIBUTE]}))["stamp"])
        if steps == data["num_timesteps"]:  # otherwise a script has trained it further, in an env of its own
            return Origin(model, data, *kept)
    # Earlier releases and the Zoo keep these beside the model, in a folder named after the env.
    run = model.absolute().parents[2] if model.absolute().parent.parent.name == runs.CHECKPOINTS else model.parent
    others = (path.parent for path in run.glob("*-v[0-9]*/args.yml") if not (run / env_name).is_dir())
    folder, origin = next(others, run / env_name), Origin(model, data, {}, None, None)
    if (folder / "args.yml").exists():
        flags, settings = (yaml.unsafe_load((folder / name).read_bytes()) for name in ("args.yml", "config.yml"))
        origin.flags, origin.settings = flags, {"env_kwargs": flags["env_kwargs"], **settings}
    if (statistics := (checkpoint or folder) / NORMALIZER).exists():
        origin.normalizer = statistics.read_bytes()
        saved_last = folder.name if (run / f"{folder.name}.zip").exists() else "best_model"
        if checkpoint is None and origin.flags and model.stem != saved_last:
            warn(f"{model} was saved without the VecNormalize statistics of its step, so it gets the run's last ones.")
    return origin


def inherited(origin: Origin, settings: dict[str, Any], asked: dict[str, Any], env_id: str) -> dict[str, Any]:
    """The settings for going on with this model. ``asked`` holds those that the user chose, which are no defaults."""
    settings = dict(settings)
    for key in origin.data.keys() & {"gamma", *(settings.keys() & _OF_THE_NETWORK)}:
        if key not in asked:
            settings[key] = origin.data[key]
        elif key != "gamma" and settings[key] != origin.data[key]:
            raise ValueError(f"{origin.path} was trained with {key} {origin.data[key]}: leave out {key} to go on")
    if origin.settings is not None:
        had = {key: origin.settings[key] for key in _KEPT if origin.settings.get(key) is not None}
        settings = had | {key: value for key, value in settings.items() if key in asked or key not in _KEPT}
        if getattr(gym.registry.get(origin.flags["env"]), "entry_point", None) == gym.spec(env_id).entry_point:
            settings["env_kwargs"] = {**had.get("env_kwargs", {}), **(settings.get("env_kwargs") or {})}
        elif "env_kwargs" not in asked:  # another kind of env takes other keywords
            settings["env_kwargs"] = {}
        for key in _OF_THE_ENV:
            if runs.described(settings.get(key) or None) != runs.described(had.get(key) or None):
                warn(f"{origin.path} was trained with {key} {had.get(key)}, and goes on with {settings[key]}.")
    if origin.normalizer is not None:
        if "normalize" in asked and not _fits(pickle.loads(origin.normalizer), evaluated(settings["normalize"])):
            raise ValueError(f"{origin.path} was trained with another normalize: leave that out to keep the model's")
        settings["normalize"] = settings.get("normalize") or True
    elif settings.get("normalize") and origin.data["num_timesteps"]:
        raise ValueError(
            f"{origin.path} has no VecNormalize statistics. If it was trained without, pass --hyperparams "
            f"normalize:False; otherwise put its {NORMALIZER} beside it, in a folder named after the env"
        )
    return settings


def _fits(normalizer: Any, normalize: Any) -> bool:
    options = {"norm_obs": True, "norm_reward": True, **(normalize if isinstance(normalize, dict) else {})}
    options.pop("gamma", None)  # it follows the model's
    return bool(normalize) and all(vars(normalizer).get(name) == value for name, value in options.items())
