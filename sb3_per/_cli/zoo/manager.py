"""RL Zoo's experiment manager, with our settings, whole checkpoints and resuming."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import inspect
import os
import pprint
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, cast

from rl_zoo3 import ALGOS, exp_manager
from rl_zoo3.utils import get_latest_run_id, get_wrapper_class
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.hindsight import HindsightReplayBuffer
from sb3_per._checkpoints import contents, generators
from sb3_per._checkpoints.folders import MODEL
from sb3_per._checkpoints.state import RunState
from sb3_per._cli import runs
from sb3_per._cli.zoo import actors, atari, history, normalizing, origins, search
from sb3_per._cli.zoo.evaluation import Evaluation, TrialEvaluation
from sb3_per._cli.zoo.plugins import ZOO_ALGORITHMS, nearest_base, with_classes
from sb3_per._cli.zoo.settings import added_to, checked, merged, read_settings, with_numbers
from sb3_per._cli.zoo.termination import Termination
from sb3_per._dqn.rainbow import Rainbow
from sb3_per._envs.resumable import Resumable
from sb3_per._loop.own_algorithm import OwnAlgorithm
from sb3_per._util import checks, credentials
from sb3_per._util.patching import Overlay, temporarily, with_globals

_SETTINGS = Path(__file__).parent / "hyperparams"
_PRESETS = Path(__file__).parent / "presets.yml"
# With --run-dir and no --save-freq
_CHECKPOINTS_PER_RUN = 20
_MOST_STEPS_UNSAVED = 100_000


@dataclasses.dataclass
class Start:
    """What the flags say about where a run lives, and from where it goes on."""

    run: runs.RunFolder | None = None
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # before any was resolved to a checkpoint
    checkpoint: Path | None = None
    is_own_checkpoint: bool = False
    origin: origins.Origin | None = None  # of the model that it goes on with
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)  # the flags that may hold secrets
    termination: Termination = dataclasses.field(default_factory=Termination)


class _EnvKeywords(dict[str, Any]):
    """The Zoo prints them."""

    def __repr__(self) -> str:
        return repr(credentials.hidden(self))


def _give_returns_to_buffer(model: Any, settings: dict[str, Any]) -> None:
    """A loaded one would keep those that it was saved with. To ours, a model's ``n_steps`` of 1 changes nothing."""
    buffer = model.replay_buffer
    is_ours = isinstance(buffer, SumTreeReplayBuffer)
    for name in settings.keys() & {"n_steps", "gamma"}:
        if isinstance(buffer, NStepReplayBuffer) or (is_ours and name not in model.replay_buffer_kwargs):
            setattr(buffer, name, settings[name])


class Manager(exp_manager.ExperimentManager):
    def __init__(self, start: Start, flags: argparse.Namespace, *args: Any, **kwargs: Any) -> None:
        super().__init__(argparse.Namespace(**vars(flags) | start.keywords), *args, **kwargs)
        self.custom_hyperparams = self.args.hyperparams
        self.env_kwargs: dict[str, Any] = self.args.env_kwargs or {}
        self._start = start
        self._run = start.run
        self._is_interrupted = False
        self._notes = contents.notes_of(start.checkpoint) if start.checkpoint and start.is_own_checkpoint else {}
        if self._run is not None:
            self.save_path: str = str(self._run.path)
            self.params_path = f"{self.save_path}/{self.env_name}"

    def setup_experiment(self) -> Any:
        made = super().setup_experiment()
        return None if made is None else (made[0], credentials.hidden(made[1]))  # --track uploads the settings

    def create_log_folder(self) -> None:
        """Runs that start together have found the same number, and only one can make that folder."""
        while self._run is None:
            try:
                os.makedirs(self.save_path)
                break
            except FileExistsError:
                number = get_latest_run_id(self.log_path, self.env_name) + 1
                following = os.path.join(self.log_path, f"{self.env_name}_{number}")
                if following == self.save_path:  # something else is in the way
                    raise
                self.save_path = following
                self.params_path = f"{self.save_path}/{self.env_name}"
        super().create_log_folder()

    # Settings

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        base, changes = self._given_settings()
        settings = self._as_typed = base | changes
        if self._run is not None and (record := self._run.record) is not None:
            settings = {"n_timesteps": record.settings["n_timesteps"], **settings}  # a file for -i may lack it
            self.n_timesteps: int = self._run.length_for(self.n_timesteps, settings)
            settings = {**record.settings, "n_timesteps": settings["n_timesteps"]}
            if record.is_finished and self.n_timesteps == record.n_timesteps:
                print(f"The run in {self.save_path} is finished. A larger -n goes on with it.")
                sys.exit(0)
            if not self._start.is_own_checkpoint and Path(f"{self.params_path}.zip").exists():
                raise ValueError(
                    f"the checkpoints of {self.save_path} are gone, and starting again would replace its model: "
                    f"pass -i {self.params_path}.zip and another --run-dir"
                )
            self._as_typed = record.as_typed or record.settings
        else:
            settings = self._completed(base, changes)
        for name in ("n_timesteps", "policy"):
            if settings.get(name) is None:
                raise ValueError(f"{self.config} must set {name} for {self.env_name.gym_id}")
        self._settings, saved = copy.deepcopy(settings), OrderedDict(sorted(copy.deepcopy(settings).items()))
        pprint.pprint(credentials.hidden(saved))
        if isinstance(buffer := settings.get("replay_buffer_class"), type):
            saved["replay_buffer_class"] = buffer.__name__  # the Zoo's enjoy expects text
        return with_classes(copy.deepcopy(settings)), saved

    def _given_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of a file or of the run, and what the flags change in them."""
        record = None if self._run is None else self._run.record
        origin = self._start.origin
        changes = {}
        if record is not None and self.args.conf_file is None:
            base = dict(record.settings)
        else:
            if origin is None or self._names_a_file():
                base = self._read_settings()
            else:
                base = origins.settings_of(origin, self._read_settings)
            if self.storage and self.study_name and self.trial_id is not None:
                base |= merged(base, self.load_trial(self.storage, self.study_name, self.trial_id))
            if record is not None:
                changes = with_numbers(record.flags["hyperparams"] or {}, "--hyperparams")
        changes |= with_numbers(self.custom_hyperparams or {}, "--hyperparams")
        typed = base if record is None else record.as_typed or record.settings
        if "env_kwargs" in typed | changes and self.env_kwargs:
            changes["env_kwargs"] = self.env_kwargs
        return base, changes

    def _names_a_file(self) -> bool:
        return self.args.conf_file is not None or self.args.preset is not None

    def _completed(self, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """What the user meant. A run does this once, so that no upgrade changes its settings."""
        args = self.args
        origin = self._start.origin
        env_id = self.env_name.gym_id
        changes = changes | {name: vars(args)[name] for name in ("env_kwargs", "eval_env_kwargs") if vars(args)[name]}
        is_the_runs = origin is not None and not self._names_a_file()
        is_shipped = args.conf_file is None and self.algo not in ZOO_ALGORITHMS
        if is_shipped and changes.get("distribution", "categorical") != "categorical":  # quantiles find their range
            base = {key: value for key, value in base.items() if key not in ("v_min", "v_max")}
        changes = checked(changes, ALGOS[self.algo], "--hyperparams")
        settings = base | changes
        if not is_the_runs:  # a run keeps what its release made of its settings
            settings = checked(settings, ALGOS[self.algo], self.config)
        if is_shipped or is_the_runs:
            held = {} if origin is None else origins.buffer_settings(origin)
            settings |= added_to(held | base, changes)
        if origin is not None and is_the_runs:
            settings = origins.inherited(origin, base, {key: settings[key] for key in changes}, env_id)
        elif origin is not None:
            settings = origins.inherited(origin, origins.settings_of(origin, dict), settings, env_id)
        is_new = origin is None or origin.flags.get("env") != env_id
        if self._is_atari and is_new and atari.skips_twice(env_id, settings.get("env_wrapper")):
            settings["env_kwargs"] = {"frameskip": 1, **(settings.get("env_kwargs") or {})}
        if self._is_atari and args.eval_env_kwargs:  # an agent is evaluated at the speed at which it was trained
            protocol = (settings.get("env_kwargs") or {}).items()
            kept = {key: value for key, value in protocol if args.preset or key == "frameskip"}
            settings["eval_env_kwargs"] = kept | settings["eval_env_kwargs"]
        return settings

    def _read_settings(self) -> dict[str, Any]:
        if self.args.conf_file is None and self.algo not in ZOO_ALGORITHMS:
            ours = {path.stem: path for path in _SETTINGS.glob("*.yml")}
            relative = nearest_base(self.algo, {**ZOO_ALGORITHMS, **{name: ALGOS[name] for name in ours}})
            if relative is None:
                raise ValueError(f"there are no settings for {self.algo}: pass --conf-file")
            self.config: str = str(ours.get(relative) or Path(self.config).with_name(f"{relative}.yml"))
        if self.args.preset is None:
            print(f"Loading hyperparameters from: {self.config}")
            return read_settings(self.config, self.env_name.gym_id, self._is_atari)
        if not self._is_atari:
            raise ValueError(
                f"--preset is for Atari games, not {self.env_name.gym_id}: pass --env MsPacmanNoFrameskip-v4"
            )
        return read_settings(str(_PRESETS), self.args.preset, False)

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        self.env_kwargs = _EnvKeywords(hyperparams.pop("env_kwargs", self.env_kwargs) or {})  # Zoo 2.7 leaves them in
        self._eval_epsilon = hyperparams.pop("eval_epsilon", None)
        self._eval_env_wrapper = get_wrapper_class({"env_wrapper": hyperparams.pop("eval_env_wrapper", None)})
        self._fires = hyperparams.pop("eval_fire_on_life_loss", False)
        eval_env_kwargs = hyperparams.pop("eval_env_kwargs", self.args.eval_env_kwargs)
        hyperparams, env_wrapper, callbacks, vec_env_wrapper = super()._preprocess_hyperparams(hyperparams)
        # The Zoo forgets those of a file.
        self.eval_env_kwargs: dict[str, Any] = _EnvKeywords(eval_env_kwargs or self.env_kwargs)
        self._policy_scales_images = (hyperparams.get("policy_kwargs") or {}).get("normalize_images", True)
        algorithm = ALGOS[self.algo]
        is_stock = issubclass(algorithm, OffPolicyAlgorithm) and not issubclass(algorithm, OwnAlgorithm)
        if is_stock and self._start.origin is not None:
            hyperparams = origins.buffer_settings(self._start.origin) | hyperparams
        if (self._run is not None or self.args.actors) and is_stock and hyperparams.get("replay_buffer_class") is None:
            # Checkpoints and actors need one of our buffers. This one samples as SB3's would.
            hyperparams["replay_buffer_class"] = SumTreeReplayBuffer
        return hyperparams, env_wrapper, callbacks, vec_env_wrapper

    def objective(self, trial: Any) -> float:
        def sample(*args: Any) -> dict[str, Any]:
            # The Zoo tunes hindsight only for its very own class.
            args[-1]["using_her_replay_buffer"] |= self._hyperparams.get("replay_buffer_class") is HindsightReplayBuffer
            sampler = exp_manager.HYPERPARAMS_SAMPLER[self.algo]
            is_noisy = issubclass(ALGOS[self.algo], Rainbow) and self._hyperparams.get("noisy", True)
            sampled = search.sample_with_noise(sampler, *args) if is_noisy else sampler(*args)
            return sampled if self.algo in ZOO_ALGORITHMS else merged(self._hyperparams, sampled)

        try:
            return with_globals(
                exp_manager.ExperimentManager.objective,
                HYPERPARAMS_SAMPLER={self.algo: sample},
                TrialEvalCallback=TrialEvaluation,
            )(self, trial)
        except KeyboardInterrupt:
            self._is_interrupted = True
            raise

    def hyperparameters_optimization(self) -> None:
        try:
            with search.locking_without_symlinks(self.storage):
                super().hyperparameters_optimization()
        finally:
            self._end_if_interrupted()

    def _end_if_interrupted(self) -> None:
        """The Zoo swallows Ctrl-C, to save what it has."""
        if self._is_interrupted:
            raise KeyboardInterrupt

    def create_callbacks(self) -> None:
        evaluation = functools.partial(Evaluation, epsilon=self._eval_epsilon)
        with_globals(exp_manager.ExperimentManager.create_callbacks, EvalCallback=evaluation)(self)

    # Resuming

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        wrappers: list[Any] = [self.env_wrapper]
        if eval_env and self._eval_env_wrapper is not None:
            wrappers = [self._eval_env_wrapper, self._fires and atari.FireOnLifeLoss]
        wrappers = [one for one in (*wrappers, self.args.exact and Resumable) if one]
        with temporarily(self, env_wrapper=lambda env: functools.reduce(lambda env, wrap: wrap(env), wrappers, env)):
            env = self._wrapped_envs(n_envs, eval_env, no_log)
        return self._normalized(env, eval_env) if self.normalize and unwrap_vec_normalize(env) is None else env

    def _wrapped_envs(self, n_envs: int, eval_env: bool, no_log: bool) -> VecEnv:
        if eval_env or no_log or not history.rewind_monitors(Path(self.save_path), self._notes):
            return super().create_envs(n_envs, eval_env, no_log)

        def appending(*args: Any, **kwargs: Any) -> VecEnv:
            kwargs["monitor_kwargs"] = {**kwargs["monitor_kwargs"], "override_existing": False}
            return make_vec_env(*args, **kwargs)

        env = with_globals(exp_manager.ExperimentManager.create_envs, make_vec_env=appending)(self, n_envs)
        history.continue_clock(env, Path(self.save_path))
        return env

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """The Zoo calls this before it stacks frames and transposes images."""
        origin = self._start.origin
        if origin is not None and origin.normalizer is not None:
            belongs_here = normalizing.belongs_around(origin.normalizer, env)
        else:
            belongs_here = not issubclass(ALGOS[self.algo], OffPolicyAlgorithm)
        return self._normalized(env, eval_env) if self.normalize and belongs_here else env

    def _normalized(self, env: VecEnv, eval_env: bool) -> VecEnv:
        origin = self._start.origin
        if origin is not None and origin.normalizer is not None:
            normalizer = normalizing.restored(origin.normalizer, env, is_training=not eval_env)
            normalizer.gamma = self.normalize_kwargs.get("gamma", normalizer.gamma)
            return normalizer
        keywords = dict(self.normalize_kwargs)
        is_open = self._policy_scales_images and not keywords.keys() & {"norm_obs", "norm_obs_keys"}
        if is_open and issubclass(ALGOS[self.algo], OffPolicyAlgorithm):
            keywords |= normalizing.sparing_images(env.observation_space)
        with temporarily(self, normalize_kwargs=keywords):
            return super()._maybe_normalize(env, eval_env)

    def _check_names(self, hyperparams: dict[str, Any]) -> None:
        """SB3's ``load`` takes any keyword, so a misspelt one would change nothing."""
        assert self._start.origin is not None
        known = set(self._start.origin.data)
        for cls in ALGOS[self.algo].__mro__:
            known.update(inspect.signature(cls.__init__).parameters)  # type: ignore[misc]
        for name in hyperparams:
            if name not in known:
                raise ValueError(f"{self.algo} has no setting {name}.{checks.suggestion(name, known)}")

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        if not self._start.is_own_checkpoint:
            self._check_names(hyperparams)
        checkpoint = self._start.checkpoint
        if checkpoint is not None:
            self.trained_agent: str = str(checkpoint / MODEL)
        if self._start.is_own_checkpoint and self.args.exact:  # the model has them, as its callbacks have left them
            hyperparams = {"policy": hyperparams["policy"]}
        model: Any = super()._load_pretrained_agent(hyperparams, env)
        if checkpoint is not None:
            contents.restore_run(model, checkpoint)
        elif model.num_timesteps:
            generators.move_on(model)
        if isinstance(model, OffPolicyAlgorithm):
            _give_returns_to_buffer(model, hyperparams)
        return model

    # Training

    def learn(self, model: Any) -> None:
        is_new_run_dir = self._run is not None and self._run.record is None
        if is_new_run_dir and self.args.n_timesteps <= 0 and model.num_timesteps >= self.n_timesteps:
            self.n_timesteps += model.num_timesteps  # -i with a finished run asks for as many steps again
        flagged = {"env_kwargs": self.env_kwargs, "n_timesteps": self.n_timesteps}
        origins.Stamp(model, vars(self.args), self._settings | flagged)
        options: dict[str, Any] = {}
        remaining, buffer = self.n_timesteps, getattr(model, "replay_buffer", None)
        if isinstance(buffer, SumTreeReplayBuffer):
            if self.continue_training:
                remaining, options = self._steps_left(model), {"reset_num_timesteps": False}
                held = f"{buffer.n_transitions} transitions"
                print(f"Resuming at step {model.num_timesteps} with {held}, for {max(remaining, 0)} more steps")
            self._use_whole_checkpoints(model)
            self._record(store_of(buffer).options.directory)
        elif self._run is not None:
            raise ValueError(
                f"--run-dir needs an off-policy algorithm with one of sb3-per's buffers, and {self.algo} has "
                f"{'none' if buffer is None else type(buffer).__name__}: see sb3-per list"
            )

        def learn(_: int, **kwargs: Any) -> None:
            try:
                if self.args.actors is None:
                    model.learn(remaining, **options, **kwargs)
                else:
                    actors.learn(self, model, remaining, **options, **kwargs)
            except KeyboardInterrupt:
                self._is_interrupted = True
                raise
            finally:
                self._start.termination.wait_for_the_end()

        try:
            super().learn(cast(Any, Overlay(model, learn=learn)))
        except ConnectionError:  # the Zoo closes the env, whose workers Ctrl-C has ended too
            if not self._is_interrupted:
                raise

    def _steps_left(self, model: Any) -> int:
        """As in the Zoo, a finished run gets that many more, unless it has a --run-dir."""
        left = self.n_timesteps - model.num_timesteps
        return left if left > 0 or self._run is not None else self.n_timesteps

    def _use_whole_checkpoints(self, model: Any) -> None:
        folder, state = Path(self.save_path), RunState(model)
        if not self._start.is_own_checkpoint:  # a new folder has its own best model and evaluations
            state.forget_callbacks()
        evaluation = self.callbacks[-1] if self.eval_freq > 0 else None  # the Zoo adds its own last
        assert evaluation is None or isinstance(evaluation, EvalCallback)
        if evaluation is not None:
            history.save_best_whole(evaluation, folder)
            if model.num_timesteps:
                evaluation.eval_env.seed(generators.seed_for_resuming(model) + 1 + model.n_envs)
        if self.save_freq > 0:
            self.callbacks[:] = [
                one for one in self.callbacks if type(one) is not CheckpointCallback or one.save_path != self.save_path
            ]
            save_freq, copies = self.save_freq, "all" if self._run is None else "regular"
        elif self._run is not None:
            steps = min(self.n_timesteps // _CHECKPOINTS_PER_RUN, _MOST_STEPS_UNSAVED)
            save_freq, copies = max(steps // model.n_envs, 1), "none"
        if self.save_freq > 0 or self._run is not None:
            self.callbacks.append(history.RunCheckpoints(save_freq, folder, copies, self.verbose))
        state.keep_to_its_steps(one for one in self.callbacks if isinstance(one, (Evaluation, history.RunCheckpoints)))

    def _record(self, working_directory: str | None) -> None:
        if self._run is not None:
            flags = self._run.record.flags if self._run.record else {**self._start.flags, "seed": self.seed}
            flags = {**flags, "actors": self.args.actors, "ray": self.args.ray, "ray_options": self.args.ray_options}
            self._run.write(
                runs.Record(flags, self._settings, self.n_timesteps, working_directory, False, self._as_typed)
            )

    def save_trained_model(self, model: Any) -> None:
        if self._run is None or not self._is_interrupted:
            super().save_trained_model(cast(Any, Overlay(model, save=functools.partial(history.save_model, model))))
        self._end_if_interrupted()
        if self._run is not None and self._run.record is not None:
            self._run.write(dataclasses.replace(self._run.record, is_finished=True))
