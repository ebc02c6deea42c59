"""Writing Minari datasets."""

from __future__ import annotations

import contextlib
import errno
import inspect
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._core import Transitions
from sb3_per._datasets import env_specs
from sb3_per._datasets.actions import in_env_units
from sb3_per._datasets.from_minari import forces_jpeg, has_images, leaves, transposed_keys
from sb3_per._store.episodes import each_episode, read_episode
from sb3_per._store.reading import Episode
from sb3_per._store.store import Store
from sb3_per._util import atomic, checks
from sb3_per._util.memory import readable
from sb3_per._util.optional import require
from sb3_per._util.progress import progress_bar
from sb3_per._util.warn import warn

_SPARE_BYTES = 2**24  # for what HDF5 has not flushed: it does not survive a full disk
_ONLY_JPEG = 'Minari 0.5.3 would change {} by storing them as JPEG: pip install "minari!=0.5.3"'


def write_dataset(store: Store, dataset_id: str, stream: str | None, env: Any, metadata: Mapping[str, Any]) -> Any:
    """An ``EnvSpec`` as ``env`` is only recorded: it need not have the buffer's spaces."""
    minari = require("minari", "minari")
    require("h5py", "minari")
    if not (isinstance(dataset_id, str) and re.search(r"-v\d+$", dataset_id)):
        raise ValueError(f"a Minari dataset's id must end in a version, as 'pong/replay-v0' does: got {dataset_id!r}")
    require("minari.dataset.minari_dataset", "minari").parse_dataset_id(dataset_id)
    is_hdf5 = metadata.get("data_format") in (None, "hdf5")
    if is_hdf5:
        _check_names(store)
    path = require("minari.storage", "minari").get_dataset_path(dataset_id)
    if path.exists():
        raise ValueError(f"a Minari dataset {dataset_id!r} exists: choose another id, or minari.delete_dataset() it")
    with store.lock:
        count = store.n_transitions if stream is None else store.fills()[store.router.number(stream)].held
        episodes = each_episode(store, stream, _read)
    if count == 0:
        raise ValueError("there are no transitions to export")
    observation_space, action_space = store.blueprint.observation_space, store.blueprint.action_space
    spec = env
    if not (env is None or isinstance(env, EnvSpec)):
        observation_space, spec = _described(env, store)
    transposed = transposed_keys(observation_space, action_space, store)
    described: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
    if "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters:
        described["jpeg_encoding"] = False
    elif forces_jpeg() and has_images(observation_space, action_space):
        raise ValueError(_ONLY_JPEG.format("the images' pixels"))
    carrier: gym.Env = gym.Env()  # given the spec alone, Minari would build the env, and never close it
    carrier.spec = None if spec is None else env_specs.recoverable(spec, store)
    eval_env = metadata.get("eval_env")  # Minari records its spec too
    eval_spec = eval_env.spec if isinstance(eval_env, gym.Env) else eval_env
    if isinstance(eval_spec, EnvSpec):
        metadata = {**metadata, "eval_env": env_specs.without_secrets(eval_spec)}
    if not store.blueprint.handle_timeout_termination:
        warn(
            "This buffer has handle_timeout_termination=False, so it has stored any timeout as a termination, and the "
            "dataset has it as one too. Collect with handle_timeout_termination=True to export truncations."
        )

    def converted(folder: Path, bar: Any) -> Iterator[Any]:
        for episode, infos in episodes:
            fields = _fields(episode, infos, action_space, transposed)
            if forces_jpeg():
                _check_no_jpeg(fields)
            _check_room(folder, sum(array.nbytes for _, array in leaves(fields)))
            if not is_hdf5:
                fields["infos"] = _scalars_as_lists(fields["infos"])
            yield require("minari.data_collector", "minari").EpisodeBuffer(**fields)
            bar.update(len(episode.rewards))

    # The dataset is made empty, filled under a hidden name, and given its own when it is whole.
    with atomic.workbench(path.parent, path.name) as bench, progress_bar("Exporting", count, " steps") as bar:
        _check_room(bench, 0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is (set to )?None")  # one for each optional field
                minari.create_dataset_from_buffers(
                    dataset_id, [], carrier if carrier.spec else None, **{**described, **metadata}
                )
        finally:
            with contextlib.suppress(FileNotFoundError):
                atomic.rename(path, bench / "dataset")
        storage = minari.MinariDataset(bench / "dataset" / "data").storage
        if "jpeg_encoding" not in storage.metadata:
            storage.update_metadata({"jpeg_encoding": False})  # later versions assume JPEG unless they are told
        storage.update_episodes(converted(bench, bar))
        for written in bench.glob("dataset/**/*"):
            atomic.sync_folder(written)  # which takes a file too
        atomic.rename(bench / "dataset", path)
    atomic.sync_folder(path.parent)
    return minari.load_dataset(dataset_id)


def _is_name(key: Any) -> bool:
    """Whether HDF5, which reads a slash as a step into a group, gives this key back as it is."""
    return isinstance(key, str) and key not in ("", ".") and not {"/", "\0"} & set(key)


def _check_names(store: Store) -> None:
    refused = [key for key in store.layout.keys or () if not _is_name(key)]
    refused += [name for name in store.extras if not all(map(_is_name, name.split("/")))]
    if refused:
        raise ValueError(
            f"Minari could not read the key {refused[0]!r} back: it needs a string without '/'. Build a buffer with "
            "another key, copy this one's episodes() into it with add_rollout(), and export that"
        )


def _read(store: Store, steps: Transitions, ending: int) -> tuple[Episode, dict[str, Any]]:
    return read_episode(store, steps, ending), _stacked(store.infos_of(steps))


def _stacked(infos: list[Any]) -> dict[str, Any]:
    """An array for each key under which every step has numbers of one shape."""
    stacked: dict[str, Any] = {}
    for key in filter(_is_name, infos[0] if infos else ()):
        with contextlib.suppress(ValueError, TypeError):
            values = [info.get(key) for info in infos]  # which raises for an object that a file could not keep
            if all(isinstance(value, Mapping) for value in values):
                stacked[key] = _stacked(values)
            elif (rows := checks.numeric_array(key, values)).size:
                stacked[key] = _after_reset(rows)
    return stacked


def _scalars_as_lists(infos: Mapping[str, Any]) -> dict[str, Any]:
    """Minari's Arrow and Parquet files cannot give back an array whose rows have no shape, but they can a list."""
    listed: dict[str, Any] = {}
    for key, rows in infos.items():
        if isinstance(rows, Mapping):
            listed[key] = _scalars_as_lists(rows)
        else:
            listed[key] = list(rows) if rows.ndim == 1 else rows
    return listed


def _after_reset(rows: np.ndarray) -> np.ndarray:
    """Minari's first info is that of ``reset()``, which no buffer keeps."""
    return np.concatenate([np.zeros_like(rows[:1]), rows])


def _described(env: Any, store: Store) -> tuple[spaces.Space, EnvSpec | None]:
    if not isinstance(env, (str, gym.Env, VecEnv)):
        raise TypeError(f"env must be an id, an env or a VecEnv, got {env!r}")
    with contextlib.closing(gym.make(env)) if isinstance(env, str) else contextlib.nullcontext(env) as made:
        if not env_specs.fits(made, store):
            raise ValueError(
                f"env has the spaces {made.observation_space} and {made.action_space}, which the buffer's do not "
                "match: pass the env with the wrappers that it was played with, or none"
            )
        return made.observation_space, env_specs.spec_of(made)


def _fields(
    episode: Episode, infos: dict[str, Any], action_space: spaces.Space, transposed: list[Any]
) -> dict[str, Any]:
    obs = episode.observations
    if transposed == [None]:
        obs = np.moveaxis(obs, 1, -1)
    elif transposed:
        obs = obs | {key: np.moveaxis(obs[key], 1, -1) for key in transposed}
    episode.truncations[-1] = not episode.terminations[-1]
    return {
        "observations": obs,
        "actions": in_env_units(episode.actions, action_space).astype(action_space.dtype),
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": episode.truncations,
        "infos": infos | {name: _after_reset(rows) for name, rows in episode.extras.items()},
    }


def _check_no_jpeg(fields: Mapping[str, Any]) -> None:
    """Minari 0.5.3 reads by the space, but writes by the array's shape, so it takes vectors of bytes for images too."""
    for name, rows in leaves(fields):
        if rows.dtype == np.uint8 and (rows.ndim in (2, 3) or (rows.ndim == 4 and rows.shape[-1] in (1, 3))):
            raise ValueError(_ONLY_JPEG.format(f"the bytes of {name!r}"))


def _check_room(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes + _SPARE_BYTES:
        raise OSError(
            errno.ENOSPC,
            f"the disk of {folder.parent} is nearly full, with {readable(free)} left, so nothing was exported. Minari "
            "stores each observation whole: free some space, or set MINARI_DATASETS_PATH to another place",
        )
