"""``enjoy``: which model plays, and in what env."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3 import ALGOS
from rl_zoo3.utils import create_test_env, get_latest_run_id, get_model_path, get_saved_hyperparams
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._checkpoints.folders import MODEL, newest_whole
from sb3_per._cli import runs
from sb3_per._cli.zoo import normalizing, origins, plugins
from sb3_per._loop.evaluation import giving_masks
from sb3_per._loop.playing import load_to_play
from sb3_per._util.patching import Overlay, with_globals


class Player:
    """Its methods stand in for what the Zoo's script calls, in that order."""

    def __init__(self) -> None:
        self._algorithms: dict[str, Any] = dict(ALGOS)
        self._playing = contextlib.ExitStack()

    def enjoy(self, run_script: Callable[..., None]) -> None:
        notes = Overlay(yaml, load=lambda file, **_: origins.read_notes(file))
        with self._playing:
            run_script(
                self._adjust,
                ALGOS=self._algorithms,
                get_model_path=self._find_model,
                get_saved_hyperparams=with_globals(get_saved_hyperparams, yaml=notes),
                yaml=notes,
                create_test_env=self._env,
            )

    def _adjust(self, args: argparse.Namespace, given: Mapping[str, Any]) -> None:
        self._args = args
        if args.run_dir is not None:
            if (record := runs.read_record(Path(args.run_dir))) is None:
                raise ValueError(f"{args.run_dir} holds no run of train --run-dir: name others with -f and --exp-id")
            args.algo, args.env = record.flags["algo"], type(args.env)(record.flags["env"])
            args.gym_packages = args.gym_packages or record.flags["gym_packages"]
        algorithm = ALGOS[plugins.known(args.algo)]
        self._algorithms[args.algo] = Overlay(algorithm, load=functools.partial(self._load, algorithm))

    def _find_model(self, number: int, folder: str, algo: str, env: Any, *choice: Any) -> Any:
        args = self._args
        if args.run_dir is not None:
            number, folder, algo = -1, args.run_dir, ""
        latest = number or get_latest_run_id(str(Path(folder, algo)), env)
        run = Path(folder, algo, f"{env}_{latest}" if latest > 0 else "")
        kept = [one for one in runs.checkpoints_in(run) if args.load_checkpoint in (None, one.steps)]
        final = run / f"{env}.zip"
        if args.load_checkpoint is not None:
            wants_checkpoint = not (run / f"rl_model_{args.load_checkpoint}_steps.zip").exists()
        else:  # a run that was made longer still has the model of its earlier end
            is_over = final.exists() and (not kept or runs.data_of(final)["num_timesteps"] >= kept[-1].steps)
            wants_checkpoint = args.load_last_checkpoint or not is_over
        if kept and wants_checkpoint and not args.load_best:
            found = "", str(newest_whole(kept).folder / MODEL), str(run)
        else:
            found = get_model_path(number, folder, algo, env, *choice)
        self._origin = origins.origin_of(Path(found[1]), runs.checkpoint_of(Path(found[1]), env), env)
        return found

    def _env(self, env_id: str, **options: Any) -> VecEnv:
        origin = self._origin
        if origin.settings is not None:  # Zoo 2.7 forgets the env_kwargs of a file
            options["env_kwargs"] = {**(origin.settings.get("env_kwargs") or {}), **(self._args.env_kwargs or {})}
            origins.check_secrets(origin, {"env_kwargs": options["env_kwargs"]})
        if origin.normalizer is None:
            env = create_test_env(env_id, **options)
        else:
            options["stats_path"] = None  # the Zoo then neither normalises nor stacks
            env = create_test_env(env_id, **options)
            frame_stack = (origin.settings or options["hyperparams"]).get("frame_stack")
            env = normalizing.wrapped_to_play(env, origin.normalizer, frame_stack)
        self._played_env = env
        return env

    def _load(self, algorithm: Any, path: str, **kwargs: Any) -> Any:
        model = load_to_play(algorithm, path, **kwargs)
        self._playing.enter_context(giving_masks(model, self._played_env))
        return model
