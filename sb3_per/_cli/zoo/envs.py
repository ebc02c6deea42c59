"""The part of the Zoo's manager that builds envs: their keywords, wrappers, monitor files and normalisation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_per._checkpoints import contents
from sb3_per._cli.run_dir import Settings
from sb3_per._cli.zoo import atari, history, normalizing
from sb3_per._cli.zoo.start import Start
from sb3_per._envs.resumable import Resumable
from sb3_per._util import credentials
from sb3_per._util.patching import temporarily, with_globals

Wrapper = Callable[[gym.Env], gym.Env]
# What the Zoo makes of the settings: the model's keywords, the env's wrapper, the callbacks and the VecEnv's wrapper.
Preprocessed = tuple[Settings, Wrapper | None, list[BaseCallback], Callable[[VecEnv], VecEnv] | None]


class _EnvKeywords(dict[str, Any]):
    """An env's keywords, which hide their secrets when the Zoo prints them."""

    def __repr__(self) -> str:
        return repr(credentials.hidden(self))


class EnvManager(ExperimentManager):
    """The base of our manager. ``args`` and ``kwargs`` are those of the Zoo's."""

    def __init__(self, start: Start, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start = start
        self._statistics = None if start.origin is None else start.origin.statistics
        self._is_off_policy = issubclass(ALGOS[self.algo], OffPolicyAlgorithm)
        self._checkpoint_notes: Mapping[str, Any] = {}
        if start.checkpoint is not None and start.is_own_checkpoint:
            self._checkpoint_notes = contents.notes_of(start.checkpoint)

    def _preprocess_hyperparams(self, hyperparams: Settings) -> Preprocessed:
        # Zoo 2.7 would leave env_kwargs among the model's keywords, and no Zoo knows the other three.
        self.env_kwargs = _EnvKeywords(hyperparams.pop("env_kwargs", self.args.env_kwargs) or {})
        eval_env_kwargs = hyperparams.pop("eval_env_kwargs", self.args.eval_env_kwargs)
        self._eval_env_wrapper = get_wrapper_class({"env_wrapper": hyperparams.pop("eval_env_wrapper", None)})
        self._eval_fires_on_life_loss = hyperparams.pop("eval_fire_on_life_loss", False)
        self.eval_env_kwargs = _EnvKeywords(eval_env_kwargs or self.env_kwargs)

        keywords, env_wrapper, callbacks, vec_env_wrapper = super()._preprocess_hyperparams(hyperparams)
        policy_keywords = keywords.get("policy_kwargs") or {}
        self._policy_scales_images = policy_keywords.get("normalize_images", True)
        return keywords, env_wrapper, callbacks, vec_env_wrapper

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        wrappers = self._wrappers(eval_env)

        def wrap(env: gym.Env) -> gym.Env:
            for wrapper in wrappers:
                env = wrapper(env)
            return env

        writes_monitors = not eval_env and not no_log
        with temporarily(self, env_wrapper=wrap):
            if writes_monitors and history.rewind_monitors(Path(self.save_path), self._checkpoint_notes):
                env = self._create_envs_that_append_to_monitors(n_envs)
            else:
                env = super().create_envs(n_envs, eval_env, no_log)
        if self.normalize and unwrap_vec_normalize(env) is None:  # _maybe_normalize has left it for the outside
            env = self._normalized(env, eval_env)
        return env

    def _wrappers(self, eval_env: bool) -> list[Wrapper]:
        """List the wrappers of each single env, from the inside out."""
        wrappers: list[Wrapper] = []
        if eval_env and self._eval_env_wrapper is not None:
            wrappers.append(self._eval_env_wrapper)
            if self._eval_fires_on_life_loss:
                wrappers.append(atari.FireOnLifeLoss)
        elif self.env_wrapper is not None:
            wrappers.append(self.env_wrapper)
        if self.args.exact:
            wrappers.append(Resumable)
        return wrappers

    def _create_envs_that_append_to_monitors(self, n_envs: int) -> VecEnv:
        def make_appending(*args: Any, monitor_kwargs: dict[str, Any], **kwargs: Any) -> VecEnv:
            kwargs["monitor_kwargs"] = monitor_kwargs | {"override_existing": False}
            return make_vec_env(*args, **kwargs)

        create_envs = with_globals(ExperimentManager.create_envs, make_vec_env=make_appending)
        env = create_envs(self, n_envs)
        history.continue_clock(env, Path(self.save_path))
        return env

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Add ``VecNormalize`` if it belongs here, where frames are not yet stacked and images not yet transposed."""
        if self._statistics is None:
            belongs_here = not self._is_off_policy
        else:
            belongs_here = normalizing.belongs_around(self._statistics, env)
        if self.normalize and belongs_here:
            return self._normalized(env, eval_env)
        return env

    def _normalized(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Wrap the env in the ``VecNormalize`` of the model that training goes on with, or else in a new one."""
        if self._statistics is not None:
            normalizer = normalizing.restored(self._statistics, env, is_training=not eval_env)
            normalizer.gamma = self.normalize_kwargs.get("gamma", normalizer.gamma)
            return normalizer
        keywords = dict(self.normalize_kwargs)
        user_chose_observations = "norm_obs" in keywords or "norm_obs_keys" in keywords
        if self._is_off_policy and self._policy_scales_images and not user_chose_observations:
            keywords |= normalizing.sparing_images(env.observation_space)
        with temporarily(self, normalize_kwargs=keywords):
            return super()._maybe_normalize(env, eval_env)
