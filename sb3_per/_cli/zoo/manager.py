"""RL Zoo's experiment manager, with our settings, whole checkpoints and resuming.

The Zoo's script calls ``setup_experiment``, and then ``learn`` and ``save_trained_model``, or else
``hyperparameters_optimization``. The methods here are in that order. ``envs.py`` has those that build envs.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import os
import pprint
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, cast

import optuna
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_latest_run_id
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._checkpoints import contents, generators
from sb3_per._checkpoints.folders import MODEL
from sb3_per._checkpoints.state import RunState
from sb3_per._cli.run_dir import Record, Settings
from sb3_per._cli.zoo import actors, history, inheriting, origins, search
from sb3_per._cli.zoo.choosing import SettingsChooser
from sb3_per._cli.zoo.envs import EnvManager, Preprocessed
from sb3_per._cli.zoo.evaluation import Evaluation, TrialEvaluation
from sb3_per._cli.zoo.plugins import with_classes
from sb3_per._cli.zoo.start import Start
from sb3_per._loop.own_algorithm import OwnAlgorithm
from sb3_per._util import credentials
from sb3_per._util.patching import Overlay, with_globals

# With --run-dir and no --save-freq
_CHECKPOINTS_PER_RUN = 20
_MOST_STEPS_UNSAVED = 100_000


class Manager(EnvManager):
    """Takes the place of the Zoo's manager in its script, whose arguments follow ``start``."""

    def __init__(self, start: Start, flags: argparse.Namespace, *args: Any, **kwargs: Any) -> None:
        with_secrets = vars(flags) | start.secret_flags
        super().__init__(start, argparse.Namespace(**with_secrets), *args, **kwargs)
        self._run_dir = start.run_dir
        self._is_interrupted = False
        if self._run_dir is not None:
            self._use_folder(str(self._run_dir.path))

    def _use_folder(self, folder: str) -> None:
        self.save_path: str = folder
        self.params_path = f"{folder}/{self.env_name}"

    # Setting up

    def setup_experiment(self) -> tuple[BaseAlgorithm, Settings] | None:
        experiment = super().setup_experiment()
        if experiment is None:  # a search builds its models later
            return None
        model, settings = experiment
        return model, credentials.hidden(settings)  # --track uploads the settings

    def read_hyperparameters(self) -> tuple[Settings, Settings]:
        """Return the settings twice: to build the run from, and to write to ``config.yml``."""
        self._choice = SettingsChooser(self, self._start).choose()
        self.n_timesteps: int = self._choice.n_timesteps
        if self._start.record is not None:
            self._stop_unless_resumable(self._start.record)

        # The Zoo changes what it is given, at any depth.
        to_build = copy.deepcopy(self._choice.settings)
        to_write = OrderedDict(sorted(copy.deepcopy(self._choice.settings).items()))
        pprint.pprint(credentials.hidden(to_write))
        buffer_class = to_write.get("replay_buffer_class")
        if isinstance(buffer_class, type):
            to_write["replay_buffer_class"] = buffer_class.__name__  # the Zoo's enjoy expects text
        return with_classes(to_build), to_write

    def _stop_unless_resumable(self, record: Record) -> None:
        if record.is_finished and self.n_timesteps == record.n_timesteps:
            print(f"The run in {self.save_path} is finished. A larger -n goes on with it.")
            sys.exit(0)
        final_model = f"{self.params_path}.zip"
        if not self._start.is_own_checkpoint and os.path.exists(final_model):
            raise ValueError(
                f"the checkpoints of {self.save_path} are gone, and starting again would replace its model: "
                f"pass -i {final_model} and another --run-dir"
            )

    def _preprocess_hyperparams(self, hyperparams: Settings) -> Preprocessed:
        self._eval_epsilon = hyperparams.pop("eval_epsilon", None)
        keywords, env_wrapper, callbacks, vec_env_wrapper = super()._preprocess_hyperparams(hyperparams)
        if self._is_off_policy and not issubclass(ALGOS[self.algo], OwnAlgorithm):
            keywords = self._with_buffer_for_a_stock_model(keywords)
        return keywords, env_wrapper, callbacks, vec_env_wrapper

    def _with_buffer_for_a_stock_model(self, keywords: Settings) -> Settings:
        if self._start.origin is not None:
            keywords = inheriting.buffer_settings(self._start.origin) | keywords
        needs_one_of_ours = self._run_dir is not None or self.args.actors
        if needs_one_of_ours and keywords.get("replay_buffer_class") is None:
            keywords["replay_buffer_class"] = SumTreeReplayBuffer  # it samples as SB3's would
        return keywords

    def create_log_folder(self) -> None:
        if self._run_dir is None:
            self._claim_a_numbered_folder()
        super().create_log_folder()

    def _claim_a_numbered_folder(self) -> None:
        """Make the run's folder. Runs that start together have found the same number, so all but one move on."""
        while True:
            try:
                os.makedirs(self.save_path)
                return
            except FileExistsError:
                number = get_latest_run_id(self.log_path, self.env_name) + 1
                following = os.path.join(self.log_path, f"{self.env_name}_{number}")
                if following == self.save_path:  # something else is in the way
                    raise
                self._use_folder(following)

    def create_callbacks(self) -> None:
        make_evaluation = functools.partial(Evaluation, epsilon=self._eval_epsilon)
        with_globals(ExperimentManager.create_callbacks, EvalCallback=make_evaluation)(self)

    def _load_pretrained_agent(self, hyperparams: Settings, env: VecEnv) -> BaseAlgorithm:
        start = self._start
        assert start.origin is not None
        if not start.is_own_checkpoint:
            inheriting.check_names(start.origin, self.algo, hyperparams)
        elif self.args.exact:  # the model has its settings, as its callbacks have left them
            hyperparams = {"policy": hyperparams["policy"]}
        if start.checkpoint is not None:
            self.trained_agent: str = str(start.checkpoint / MODEL)

        model = super()._load_pretrained_agent(hyperparams, env)
        if start.checkpoint is not None:
            contents.restore_run(cast(OffPolicyAlgorithm, model), start.checkpoint)
        elif model.num_timesteps:
            generators.move_on(model)
        if isinstance(model, OffPolicyAlgorithm):
            inheriting.update_buffers_returns(model, hyperparams)
        return model

    # Training

    def learn(self, model: BaseAlgorithm) -> None:
        is_new_run_dir = self._run_dir is not None and self._run_dir.record is None
        if is_new_run_dir and model.num_timesteps >= self.n_timesteps:
            self.n_timesteps += model.num_timesteps  # -i with a finished run asks for as many steps again
        from_flags = {"env_kwargs": self.env_kwargs, "n_timesteps": self.n_timesteps}
        origins.stamp(model, vars(self.args), self._choice.settings | from_flags)

        steps = self.n_timesteps
        options = {}
        buffer = getattr(model, "replay_buffer", None)
        if isinstance(buffer, SumTreeReplayBuffer):
            if self.continue_training:
                steps = self._steps_left(model)
                options["reset_num_timesteps"] = False
                held = f"{buffer.n_transitions} transitions"
                print(f"Resuming at step {model.num_timesteps} with {held}, for {max(steps, 0)} more steps")
            self._use_whole_checkpoints(cast(OffPolicyAlgorithm, model))
            self._write_record(store_of(buffer).options.directory)
        elif self._run_dir is not None:
            raise ValueError(
                f"--run-dir needs an off-policy algorithm with one of sb3-per's buffers, and {self.algo} has "
                f"{'none' if buffer is None else type(buffer).__name__}: see sb3-per list"
            )

        def learn(_total_timesteps: int, **zoo_options: Any) -> None:
            self._train(model, steps, options | zoo_options)

        try:
            super().learn(cast(BaseAlgorithm, Overlay(model, learn=learn)))
        except ConnectionError:  # the Zoo closes the env, whose workers Ctrl-C has ended too
            if not self._is_interrupted:
                raise

    def _train(self, model: BaseAlgorithm, steps: int, options: dict[str, Any]) -> None:
        """Do the work of ``model.learn``, and note an interruption before the Zoo swallows it."""
        try:
            if self.args.actors is None:
                model.learn(steps, **options)
            else:
                actors.learn(self, cast(OffPolicyAlgorithm, model), steps, **options)
        except KeyboardInterrupt:
            self._is_interrupted = True
            raise
        finally:
            self._start.termination.stop_interrupting()

    def _steps_left(self, model: BaseAlgorithm) -> int:
        left = self.n_timesteps - model.num_timesteps
        if left <= 0 and self._run_dir is None:
            return self.n_timesteps  # as in the Zoo, a finished run gets as many again
        return left

    def _use_whole_checkpoints(self, model: OffPolicyAlgorithm) -> None:
        """Change the Zoo's callbacks, so that checkpoints hold the whole run and no kill leaves half a file."""
        state = RunState(model)
        if not self._start.is_own_checkpoint:  # a new folder has its own best model and evaluations
            state.forget_callbacks()
        if self.eval_freq > 0:
            evaluation = self.callbacks[-1]  # the Zoo adds its own last
            assert isinstance(evaluation, EvalCallback)
            history.save_best_atomically(evaluation, Path(self.save_path))
            if model.num_timesteps:
                evaluation.eval_env.seed(generators.seed_for_resuming(model) + 1 + model.n_envs)
        if self.save_freq > 0:
            self.callbacks[:] = [callback for callback in self.callbacks if not self._is_the_zoos_saver(callback)]
        if self.save_freq > 0 or self._run_dir is not None:
            self.callbacks.append(self._checkpoint_callback(model.n_envs))
        periodic = (Evaluation, history.RunCheckpoints)
        state.keep_to_its_steps(callback for callback in self.callbacks if isinstance(callback, periodic))

    def _is_the_zoos_saver(self, callback: BaseCallback) -> bool:
        return type(callback) is CheckpointCallback and callback.save_path == self.save_path

    def _checkpoint_callback(self, n_envs: int) -> history.RunCheckpoints:
        folder = Path(self.save_path)
        if self._run_dir is None:
            return history.RunCheckpoints(self.save_freq, folder, copies="all", verbose=self.verbose)
        if self.save_freq > 0:
            return history.RunCheckpoints(self.save_freq, folder, copies="regular", verbose=self.verbose)
        steps = min(self.n_timesteps // _CHECKPOINTS_PER_RUN, _MOST_STEPS_UNSAVED)
        return history.RunCheckpoints(max(steps // n_envs, 1), folder, copies="none", verbose=self.verbose)

    def _write_record(self, working_directory: str | None) -> None:
        if self._run_dir is None:
            return
        flags = self._start.flags | {"seed": self.seed}  # the script may have drawn the seed since
        if self._run_dir.record is not None:
            flags = self._run_dir.record.flags
        record = Record(
            flags=flags | {"actors": self.args.actors, "ray": self.args.ray, "ray_options": self.args.ray_options},
            settings=self._choice.settings,
            n_timesteps=self.n_timesteps,
            working_directory=working_directory,
            as_typed=self._choice.as_typed,
        )
        self._run_dir.write(record)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        if self._run_dir is None or not self._is_interrupted:  # an unfinished --run-dir has only its checkpoints
            save = functools.partial(history.save_model, model)
            super().save_trained_model(cast(BaseAlgorithm, Overlay(model, save=save)))
        self._raise_if_interrupted()
        if self._run_dir is not None and self._run_dir.record is not None:
            self._run_dir.write(dataclasses.replace(self._run_dir.record, is_finished=True))

    def _raise_if_interrupted(self) -> None:
        """Raise the ``KeyboardInterrupt`` again that the Zoo has swallowed in order to save what it had."""
        if self._is_interrupted:
            raise KeyboardInterrupt

    # Searching

    def hyperparameters_optimization(self) -> None:
        try:
            with search.locking_without_symlinks(self.storage):
                super().hyperparameters_optimization()
        finally:
            self._raise_if_interrupted()

    def objective(self, trial: optuna.Trial) -> float:
        sample = functools.partial(search.sample_changes, self.algo, self._hyperparams)
        objective = with_globals(
            ExperimentManager.objective, HYPERPARAMS_SAMPLER={self.algo: sample}, TrialEvalCallback=TrialEvaluation
        )
        try:
            return objective(self, trial)
        except KeyboardInterrupt:
            self._is_interrupted = True
            raise
