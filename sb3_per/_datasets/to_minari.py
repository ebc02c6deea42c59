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
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from minari import MinariDataset
    from tqdm import tqdm

_SPARE_BYTES = 2**24  # These are for what HDF5 has not flushed, since it does not survive a full disk.
_ONLY_JPEG = 'Minari 0.5.3 would change {} by storing them as JPEG: pip install "minari!=0.5.3"'


def write_dataset(
    store: Store,
    dataset_id: str,
    stream: str | None,
    env: str | gym.Env | VecEnv | EnvSpec | None,
    metadata: Mapping[str, Any],
) -> MinariDataset:
    """Write a store's episodes as a Minari dataset, whole or not at all. ``to_minari`` documents the arguments.

    :param env: an ``EnvSpec`` is only recorded, so it need not have the store's spaces
    """
    minari = require("minari", "minari")
    require("h5py", "minari")
    _check_id(dataset_id)
    is_hdf5 = metadata.get("data_format") in (None, "hdf5")
    if is_hdf5:
        _check_names(store)
    path = require("minari.storage", "minari").get_dataset_path(dataset_id)
    if path.exists():
        raise ValueError(f"a Minari dataset {dataset_id!r} exists: choose another id, or minari.delete_dataset() it")
    with store.lock:
        count = store.n_transitions if stream is None else store.fill(store.router.number(stream)).held
        episodes = each_episode(store, stream, _read)
    if count == 0:
        raise ValueError("there are no transitions to export")

    action_space = store.blueprint.action_space
    observation_space, spec = _described(env, store)
    transposed = transposed_keys(observation_space, action_space, store)
    keywords = _keywords(observation_space, action_space)
    recorded_spec = None if spec is None else env_specs.recoverable(spec, store)
    keywords |= _without_secrets(metadata)
    if not store.blueprint.handle_timeout_termination:
        warn(
            "This buffer has handle_timeout_termination=False, so it has stored any timeout as a termination, and the "
            "dataset has it as one too. Collect with handle_timeout_termination=True to export truncations."
        )

    def converted(folder: Path, bar: tqdm) -> Iterator[object]:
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
        hidden_path = bench / "dataset"
        try:
            _create_empty(dataset_id, recorded_spec, keywords)
        finally:
            with contextlib.suppress(FileNotFoundError):
                atomic.rename(path, hidden_path)
        storage = minari.MinariDataset(hidden_path / "data").storage
        if "jpeg_encoding" not in storage.metadata:
            storage.update_metadata({"jpeg_encoding": False})  # Later versions assume JPEG unless they are told.
        storage.update_episodes(converted(bench, bar))
        for written in hidden_path.rglob("*"):
            atomic.sync_folder(written)  # That takes a file too.
        atomic.rename(hidden_path, path)
    atomic.sync_folder(path.parent)
    return minari.load_dataset(dataset_id)


def _check_id(dataset_id: object) -> None:
    if not (isinstance(dataset_id, str) and re.search(r"-v\d+$", dataset_id)):
        raise ValueError(f"a Minari dataset's id must end in a version, as 'pong/replay-v0' does: got {dataset_id!r}")
    require("minari.dataset.minari_dataset", "minari").parse_dataset_id(dataset_id)


def _keywords(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Any]:
    """Return the keywords with which Minari keeps data of these spaces exactly."""
    keywords: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
    create = require("minari", "minari").create_dataset_from_buffers
    if "jpeg_encoding" in inspect.signature(create).parameters:
        keywords["jpeg_encoding"] = False
    elif forces_jpeg() and has_images(observation_space, action_space):
        raise ValueError(_ONLY_JPEG.format("the images' pixels"))
    return keywords


def _without_secrets(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Take any secrets out of ``eval_env``, whose spec Minari records too."""
    eval_env = metadata.get("eval_env")
    spec = eval_env.spec if isinstance(eval_env, gym.Env) else eval_env
    if not isinstance(spec, EnvSpec):
        return metadata
    return {**metadata, "eval_env": env_specs.without_secrets(spec)}


def _create_empty(dataset_id: str, spec: EnvSpec | None, keywords: Mapping[str, Any]) -> None:
    carrier: gym.Env | None = None
    if spec is not None:
        carrier = gym.Env()  # Given the spec alone, Minari would build the env, and never close it.
        carrier.spec = spec
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is (set to )?None")  # There is one for each optional field.
        require("minari", "minari").create_dataset_from_buffers(dataset_id, [], carrier, **keywords)


def _is_name(key: object) -> bool:
    """Tell whether HDF5, which reads a slash as a step into a group, gives this key back as it is."""
    return isinstance(key, str) and key not in ("", ".") and {"/", "\0"}.isdisjoint(key)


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
    """Stack the steps' infos into an array for each key under which every step has numbers of one shape."""
    stacked: dict[str, Any] = {}
    if not infos:
        return stacked
    for key in filter(_is_name, infos[0]):
        with contextlib.suppress(ValueError, TypeError):
            values = [info.get(key) for info in infos]  # This raises for an object that a file could not keep.
            if all(isinstance(value, Mapping) for value in values):
                stacked[key] = _stacked(values)
                continue
            rows = checks.numeric_array(key, values)
            if rows.size:
                stacked[key] = _after_reset(rows)
    return stacked


def _scalars_as_lists(infos: Mapping[str, Any]) -> dict[str, Any]:
    """Turn arrays of single numbers into lists, since Minari's Arrow and Parquet files can only give those back."""
    listed: dict[str, Any] = {}
    for key, rows in infos.items():
        if isinstance(rows, Mapping):
            listed[key] = _scalars_as_lists(rows)
        else:
            listed[key] = list(rows) if rows.ndim == 1 else rows
    return listed


def _after_reset(rows: np.ndarray) -> np.ndarray:
    """Put a row of zeros first. Minari's first info is that of ``reset()``, which no buffer keeps."""
    return np.concatenate([np.zeros_like(rows[:1]), rows])


def _described(env: object, store: Store) -> tuple[spaces.Space, EnvSpec | None]:
    """Return the observation space and the spec that the dataset records."""
    if env is None or isinstance(env, EnvSpec):
        return store.blueprint.observation_space, env
    if not isinstance(env, (str, gym.Env, VecEnv)):
        raise TypeError(f"env must be an id, an env or a VecEnv, got {env!r}")
    if isinstance(env, str):
        with contextlib.closing(gym.make(env)) as made:
            return _described(made, store)
    if not env_specs.fits(env, store):
        raise ValueError(
            f"env has the spaces {env.observation_space} and {env.action_space}, which the buffer's do not "
            "match: pass the env with the wrappers that it was played with, or none"
        )
    return env.observation_space, env_specs.spec_of(env)


def _fields(
    episode: Episode, infos: dict[str, Any], action_space: spaces.Space, transposed: list[Any]
) -> dict[str, Any]:
    """Return the fields of Minari's ``EpisodeBuffer``, with observations and actions as the env has them."""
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
    """Refuse bytes that Minari 0.5.3 would take for images. It goes by an array's shape, so vectors count too."""
    for name, rows in leaves(fields):
        looks_like_images = rows.ndim in (2, 3) or (rows.ndim == 4 and rows.shape[-1] in (1, 3))
        if rows.dtype == np.uint8 and looks_like_images:
            raise ValueError(_ONLY_JPEG.format(f"the bytes of {name!r}"))


def _check_room(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes + _SPARE_BYTES:
        raise OSError(
            errno.ENOSPC,
            f"the disk of {folder.parent} is nearly full, with {readable(free)} left, so nothing was exported. Minari "
            "stores each observation whole: free some space, or set MINARI_DATASETS_PATH to another place",
        )
