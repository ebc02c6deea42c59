"""Going on with a saved model: which settings it keeps from its origin, and which the user may change."""

from __future__ import annotations

import pickle
from collections.abc import Callable

import gymnasium as gym
from rl_zoo3 import ALGOS
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._checkpoints.folders import NORMALIZER
from sb3_per._cli.run_dir import Settings, shown
from sb3_per._cli.zoo.algorithms import parameters_of
from sb3_per._cli.zoo.origins import ENV_SETTINGS, TASK_SETTINGS, Origin
from sb3_per._cli.zoo.settings import evaluated
from sb3_per._util import checks, credentials
from sb3_per._util.warn import warn

_NOISE_SETTINGS = ("noise_type", "noise_std")  # a model has them as its action_noise
_NETWORK_SETTINGS = ("n_atoms", "v_min", "v_max", "noisy", "distribution", "value_rescaling", "use_sde")
_ENV_KEYWORDS = ("env_kwargs", "eval_env_kwargs")
_CHOSEN_BY_SB3 = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)  # where the user named no class


def settings_of(origin: Origin, read_defaults: Callable[[], Settings]) -> Settings:
    """Return the settings of the model's run. Where they are lost, defaults fill in what the model does not hold."""
    settings = dict(origin.settings or {})
    if not origin.has_all_settings():
        known = {*origin.data, *_NOISE_SETTINGS}
        if origin.settings is not None:
            known.update(TASK_SETTINGS)
        defaults = {key: value for key, value in read_defaults().items() if key not in known}
        settings = defaults | settings | {"n_envs": origin.data["n_envs"]}
    for key in TASK_SETTINGS:
        if settings.get(key) is None:
            settings.pop(key, None)
    return settings


def buffer_settings(origin: Origin) -> Settings:
    """Return the class and the keywords of the model's buffer, as a user would have given them."""
    buffer_class = origin.attribute("replay_buffer_class")
    keywords = dict(origin.attribute("replay_buffer_kwargs") or {})
    settings = {"replay_buffer_class": buffer_class, "replay_buffer_kwargs": keywords}
    if buffer_class in _CHOSEN_BY_SB3 or buffer_class is SumTreeReplayBuffer:
        # Such a buffer was given copies of the model's gamma and n_steps, which could not follow a change.
        if keywords.get("gamma") == origin.data["gamma"]:
            del keywords["gamma"]
        if "n_steps" in keywords:
            settings["n_steps"] = keywords.pop("n_steps")
    if buffer_class in _CHOSEN_BY_SB3:
        settings["replay_buffer_class"] = None
    return settings


def inherited(origin: Origin, kept: Settings, asked: Settings, env_id: str) -> Settings:
    """Return the settings for going on with this model: the ``kept`` ones, but for those that the user has ``asked``.

    A change that would alter what the weights mean is refused, and a change of the env gets a warning.
    """
    settings = kept | asked
    _keep_the_network(settings, origin, kept, asked)
    if origin.settings is not None:
        _join_env_keywords(settings, origin, kept, asked, env_id)
        check_secrets(origin, settings)
        _warn_of_another_env(settings, origin, kept)
    _keep_the_normalization(settings, origin, kept, asked)
    return settings


def _keep_the_network(settings: Settings, origin: Origin, kept: Settings, asked: Settings) -> None:
    if origin.has_all_settings():  # the weights fit no other policy
        settings.pop("policy_kwargs", None)
        settings |= {key: kept[key] for key in ("policy", "policy_kwargs") if key in kept}
    if "gamma" in origin.data and "gamma" not in asked:
        settings["gamma"] = origin.data["gamma"]
    for key in _NETWORK_SETTINGS:
        if key not in settings or key not in origin.data:
            continue
        if key not in asked:
            settings[key] = origin.data[key]
        elif settings[key] != origin.data[key]:
            raise ValueError(f"{origin.path} was trained with {key} {origin.data[key]}: leave out {key} to go on")


def _join_env_keywords(settings: Settings, origin: Origin, kept: Settings, asked: Settings, env_id: str) -> None:
    trained_in = gym.registry.get(origin.flags["env"])
    entry_point = gym.spec(env_id).entry_point
    if trained_in is not None and trained_in.entry_point == entry_point:
        for key in _ENV_KEYWORDS:
            if key in settings:
                settings[key] = (kept.get(key) or {}) | (asked.get(key) or {})
    else:  # another kind of env takes other keywords
        settings["env_kwargs"] = asked.get("env_kwargs") or {}
        settings["eval_env_kwargs"] = asked.get("eval_env_kwargs")
    # Evaluations get the secrets that the command gives for training, if they lack their own.
    if settings.get("eval_env_kwargs"):
        settings["eval_env_kwargs"] = credentials.restored(settings["eval_env_kwargs"], asked.get("env_kwargs", {}))


def _warn_of_another_env(settings: Settings, origin: Origin, kept: Settings) -> None:
    for key in ENV_SETTINGS:
        before = shown(kept.get(key) or None)
        now = shown(settings.get(key) or None)
        if now != before:
            warn(f"{origin.path} was trained with {key} {before}, and goes on with {now}.")


def _keep_the_normalization(settings: Settings, origin: Origin, kept: Settings, asked: Settings) -> None:
    if origin.statistics is not None:
        is_changed = "normalize" in asked and asked["normalize"] != kept.get("normalize")
        if is_changed and not _describes(evaluated(settings["normalize"]), pickle.loads(origin.statistics)):
            raise ValueError(f"{origin.path} was trained with another normalize: leave that out to keep the model's")
        settings["normalize"] = settings.get("normalize") or True
    elif settings.get("normalize") and origin.data["num_timesteps"]:
        raise ValueError(
            f"{origin.path} has no VecNormalize statistics. If it was trained without, pass --hyperparams "
            f"normalize:False; otherwise put its {NORMALIZER} beside it, in a folder named after the env"
        )


def _describes(normalize: object, normalizer: VecNormalize) -> bool:
    """Say whether the setting ``normalize``, a flag or keywords, would make a ``VecNormalize`` like this one."""
    if not normalize:
        return False
    keywords = {"norm_obs": True, "norm_reward": True}
    if isinstance(normalize, dict):
        keywords |= normalize
    keywords.pop("gamma", None)  # it follows the model's
    return all(vars(normalizer).get(name) == value for name, value in keywords.items())


def check_secrets(origin: Origin, settings: Settings) -> None:
    """Refuse settings in which a secret is still hidden, as it is for a model that has left its run's folder."""
    for key, value in settings.items():
        names = credentials.hidden_names(value, key)
        if names:
            has_a_flag = key in _ENV_KEYWORDS
            remedy = f"--{key.replace('_', '-')}" if has_a_flag else f"{key} in --hyperparams or a --conf-file"
            raise ValueError(
                f"{origin.path} was trained with {', '.join(names)}, which may be secret and so stayed in its run's "
                f"folder. Use the model from that folder, or give it again with {remedy}"
            )


def check_names(origin: Origin, algo: str, keywords: Settings) -> None:
    """Refuse a keyword that the algorithm does not have. SB3's ``load`` takes any, so it would change nothing."""
    known = origin.data.keys() | parameters_of(ALGOS[algo]).keys()
    for name in keywords:
        if name not in known:
            raise ValueError(f"{algo} has no setting {name}.{checks.suggestion(name, known)}")


def update_buffers_returns(model: OffPolicyAlgorithm, keywords: Settings) -> None:
    """Give a loaded buffer the ``n_steps`` and ``gamma`` that the model has been loaded with.

    SB3's buffer would keep those that it was saved with. Ours follows its model, but not to an ``n_steps`` of 1.
    """
    buffer = model.replay_buffer
    for name in ("n_steps", "gamma"):
        follows_the_model = isinstance(buffer, SumTreeReplayBuffer) and name not in model.replay_buffer_kwargs
        if name in keywords and (follows_the_model or isinstance(buffer, NStepReplayBuffer)):
            setattr(buffer, name, keywords[name])
