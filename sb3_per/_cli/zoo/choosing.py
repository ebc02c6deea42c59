"""Which settings a run gets, from its file, its flags, its record, and the model that it goes on with."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager

from sb3_per._cli.run_dir import Record, RunDir, Settings
from sb3_per._cli.zoo import atari, inheriting
from sb3_per._cli.zoo.algorithms import ZOO_ALGORITHMS, nearest_base
from sb3_per._cli.zoo.settings import checked, joined_groups, read_settings, with_numbers, with_other_keywords
from sb3_per._cli.zoo.start import Start

_OUR_FILES = Path(__file__).parent / "hyperparams"
_PRESETS = Path(__file__).parent / "presets.yml"


class Choice(NamedTuple):
    settings: Settings
    as_typed: Settings  # before they were completed
    n_timesteps: int  # not positive if it is left to the settings


class SettingsChooser:
    """Makes the choice in two steps: it gathers a *base* and the flags' *changes* to it, and then completes them.

    A run with a record skips the second step and keeps what it has, so that no upgrade changes its settings.
    """

    def __init__(self, manager: ExperimentManager, start: Start) -> None:
        self._manager = manager
        self._start = start
        self._args = manager.args
        self._algo = manager.algo
        self._env_id = manager.env_name.gym_id
        self._is_atari = manager.is_atari(self._env_id)
        self._file = manager.config  # --conf-file or the Zoo's file for the algorithm, until we choose one of ours
        self._names_a_file = self._args.conf_file is not None or self._args.preset is not None
        self._uses_our_file = self._args.conf_file is None and self._algo not in ZOO_ALGORITHMS

    def choose(self) -> Choice:
        base = self._base()
        changes = self._changes(base)
        run_dir = self._start.run_dir
        if run_dir is not None and run_dir.record is not None:
            choice = self._recorded(run_dir, run_dir.record, base | changes)
        else:
            choice = Choice(self._completed(base, changes), base | changes, self._manager.n_timesteps)
        for name in ("n_timesteps", "policy"):
            if choice.settings.get(name) is None:
                raise ValueError(f"{self._file} must set {name} for {self._env_id}")
        return choice

    # Gathering

    def _base(self) -> Settings:
        """Return the settings of the run's record, of a file, or of the model's own run."""
        record = self._start.record
        origin = self._start.origin
        if record is not None and self._args.conf_file is None:
            return dict(record.settings)
        if origin is None or self._names_a_file:
            base = self._read_file()
        else:
            base = inheriting.settings_of(origin, read_defaults=self._read_file)
        manager = self._manager
        if manager.storage and manager.study_name and manager.trial_id is not None:
            base |= with_other_keywords(base, manager.load_trial(manager.storage, manager.study_name, manager.trial_id))
        return base

    def _changes(self, base: Settings) -> Settings:
        """Return the settings that the flags give."""
        args = self._args
        record = self._start.record
        changes: Settings = {}
        if record is not None and args.conf_file is not None:  # the file was read again, and lacks the run's changes
            changes |= with_numbers(record.flags["hyperparams"] or {}, "--hyperparams")
        changes |= with_numbers(args.hyperparams or {}, "--hyperparams")
        typed = base if record is None else record.typed_settings()
        if args.env_kwargs and ("env_kwargs" in typed or "env_kwargs" in changes):
            changes["env_kwargs"] = args.env_kwargs
        return changes

    def _read_file(self) -> Settings:
        if self._uses_our_file:
            self._file = self._file_of_nearest_base()
        if self._args.preset is None:
            print(f"Loading hyperparameters from: {self._file}")
            return read_settings(self._file, self._env_id, self._is_atari)
        if not self._is_atari:
            raise ValueError(f"--preset is for Atari games, not {self._env_id}: pass --env MsPacmanNoFrameskip-v4")
        return read_settings(str(_PRESETS), self._args.preset, is_atari=False)

    def _file_of_nearest_base(self) -> str:
        """Return our file for the algorithm, or else the file, ours or the Zoo's, of a class that it derives from."""
        ours = {path.stem: path for path in _OUR_FILES.glob("*.yml")}
        algorithms_with_files = ZOO_ALGORITHMS | {name: ALGOS[name] for name in ours}
        name = nearest_base(self._algo, algorithms_with_files)
        if name is None:
            raise ValueError(f"there are no settings for {self._algo}: pass --conf-file")
        if name in ours:
            return str(ours[name])
        return str(Path(self._file).with_name(f"{name}.yml"))

    # A run with a record

    def _recorded(self, run_dir: RunDir, record: Record, asked: Settings) -> Choice:
        """Check what this command has ``asked`` for against the record. Only the run's length may change."""
        run_dir.check_settings(asked)
        by_settings = (record.settings | asked)["n_timesteps"]  # a file for -i may lack it
        return Choice(
            settings=record.settings | {"n_timesteps": by_settings},
            as_typed=record.typed_settings(),
            n_timesteps=run_dir.length(by_flag=self._manager.n_timesteps, by_settings=by_settings),
        )

    # Completing

    def _completed(self, base: Settings, changes: Settings) -> Settings:
        """Join the base and the changes into what the user meant."""
        origin = self._start.origin
        algorithm = ALGOS[self._algo]
        is_base_inherited = origin is not None and not self._names_a_file

        changes = dict(changes)
        for name in ("env_kwargs", "eval_env_kwargs"):
            if getattr(self._args, name):
                changes[name] = getattr(self._args, name)
        if self._uses_our_file and changes.get("distribution", "categorical") != "categorical":
            # Quantiles find their own range.
            base = {key: value for key, value in base.items() if key not in ("v_min", "v_max")}
        changes = checked(changes, algorithm, "--hyperparams")

        settings = base | changes
        if not is_base_inherited:  # a run keeps what its release made of its settings
            settings = checked(settings, algorithm, self._file)
        if self._uses_our_file or is_base_inherited:
            of_the_model = {} if origin is None else inheriting.buffer_settings(origin)
            settings |= joined_groups(of_the_model | base, changes)

        if origin is not None:
            if is_base_inherited:
                kept = base
                asked = {key: settings[key] for key in changes}
            else:
                kept = inheriting.settings_of(origin, read_defaults=dict)
                asked = settings
            settings = inheriting.inherited(origin, kept, asked, self._env_id)
        if self._is_atari:
            self._complete_for_atari(settings)
        return settings

    def _complete_for_atari(self, settings: Settings) -> None:
        """Have frames skipped only once, and have the agent evaluated at the speed at which it is trained."""
        origin = self._start.origin
        is_new_game = origin is None or origin.flags.get("env") != self._env_id
        if is_new_game and atari.skips_twice(self._env_id, settings.get("env_wrapper")):
            settings["env_kwargs"] = {"frameskip": 1} | (settings.get("env_kwargs") or {})
        if self._args.eval_env_kwargs:
            shared = settings.get("env_kwargs") or {}
            if self._args.preset is None:  # all of a preset's keywords are part of its protocol
                shared = {key: value for key, value in shared.items() if key == "frameskip"}
            settings["eval_env_kwargs"] = shared | settings["eval_env_kwargs"]
