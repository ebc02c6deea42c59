"""Reading Minari datasets."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.preprocessing import is_image_space

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Block, Load, for_each_key
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import flat_parts, form_of, frames_by_key
from sb3_per._datasets.logs import Log, endings_of
from sb3_per._store.inputs import can_be_scaled, keys_of_extra
from sb3_per._store.layout import subspaces
from sb3_per._store.store import Store
from sb3_per._util.progress import progress_bar
from sb3_per._util.warn import warn

_SMALLEST_JPEG = 32


def is_minari_dataset(source: object) -> bool:
    # Whoever holds a dataset has imported Minari, so nobody else need have it installed.
    return isinstance(source, getattr(sys.modules.get("minari"), "MinariDataset", ()))


def minari_loads(dataset: Any, target: Store, stream: str | None) -> list[Load]:
    number = target.router.for_bulk(stream)
    observation_space = _wanted_space(dataset.observation_space, target)
    transposed_keys(_as_stacked(observation_space, target), dataset.action_space, target)

    is_jpeg = getattr(dataset.storage, "jpeg_encoding", forces_jpeg())
    if is_jpeg and has_images(observation_space, dataset.action_space):
        warn(
            "This Minari dataset keeps its images as JPEG, so their pixels are not those that the env gave. "
            "Record with DataCollector(env, jpeg_encoding=False) to keep them exact."
        )

    # A dataset may not fit in memory, so it is read twice: a bad episode then changes nothing.
    doubts = Doubts()
    with progress_bar("Checking dataset", dataset.total_steps, " steps") as bar:
        for episode in _episodes(dataset):
            doubts.episode = episode.id
            try:
                _log(episode, target).check(doubts)
            except (ValueError, TypeError) as error:
                raise (ValueError if isinstance(error, ValueError) else TypeError)(
                    f"episode {episode.id} of the source cannot be loaded: {str(error).rstrip('.')}. "
                    "dataset.filter_episodes() can leave it out"
                ) from None
            bar.update(len(episode.rewards))
    doubts.settle()

    def blocks() -> Iterator[Block]:
        for episode in _episodes(dataset):
            steps = range(0 if target.infos is None else len(episode.rewards))
            infos = [_info_at(episode.infos or {}, step, len(steps)) for step in steps]
            yield from _log(episode, target).blocks(infos)

    return [Load(number, doubts.n_steps, blocks())]


def _episodes(dataset: Any) -> Iterator[Any]:
    return (episode for episode in dataset.iterate_episodes() if len(episode.rewards))


def _wanted_space(observation_space: spaces.Space, target: Store) -> spaces.Space:
    """The space without nesting, and without the parts that the target lacks, such as a mission's text."""
    keys = target.layout.keys
    if keys is None or not isinstance(observation_space, (spaces.Dict, spaces.Tuple)):
        return observation_space
    parts = flat_parts(observation_space, keys)
    if not parts.keys() >= set(keys):
        return observation_space
    return spaces.Dict({key: parts[key] for key in keys})


def _as_stacked(observation_space: spaces.Space, store: Store) -> spaces.Space:
    """The space of the observations once those that are single frames have been stacked."""
    parts = subspaces(observation_space)
    for (key, needed), depth in zip(subspaces(store.blueprint.observation_space).items(), store.depths, strict=True):
        part = parts.get(key)
        form = None if part is None or part.shape is None else form_of(part.shape, needed.shape, depth)
        if form is not None and form.depth > 1:
            stack = batch_space(parts[key], depth)
            if isinstance(stack, spaces.Box):
                stack = spaces.Box(stack.low.min(), stack.high.max(), needed.shape, stack.low.dtype.type)
            parts[key] = stack
    return parts[None] if None in parts else spaces.Dict(parts)


def transposed_keys(observation_space: spaces.Space, action_space: spaces.Space, store: Store) -> list[Any]:
    """The images that an env has channel-last, and the store channel-first. Raises for any other difference."""
    offered, needed = subspaces(observation_space), subspaces(store.blueprint.observation_space)
    transposed = [key for key in offered if key in needed and _needs_transposing(offered[key], needed[key])]
    offered |= {key: needed[key] for key in transposed}
    space = offered[None] if None in offered else spaces.Dict(offered)
    check_same_spaces(SimpleNamespace(observation_space=space, action_space=action_space), store.blueprint)
    return transposed


def forces_jpeg() -> bool:
    """Earlier versions know no JPEG, and later ones can turn it off."""
    return sys.modules["minari"].__version__ == "0.5.3"


def has_images(*wholes: spaces.Space[Any]) -> bool:
    """Whether Minari would store a part of these spaces as JPEG. Its rule has changed between its versions."""
    is_image = getattr(sys.modules["minari.dataset.minari_storage"], "is_image_space", _is_image)
    return any(is_image(space) for whole in wholes for space in subspaces(whole).values())


def _is_image(space: spaces.Space[Any]) -> bool:
    shape = space.shape or ()
    return len(shape) in (2, 3) and min(shape[:2]) >= _SMALLEST_JPEG and space == spaces.Box(0, 255, shape, np.uint8)


def _needs_transposing(offered: spaces.Space, needed: spaces.Space) -> bool:
    shape = offered.shape or ()
    return is_image_space(offered) and needed.shape != shape and needed.shape == (shape[2], shape[0], shape[1])


def _log(episode: Any, target: Store) -> Log:
    count = len(episode.rewards)
    obs = episode.observations
    recorded = dict(leaves(episode.infos or {}))
    if target.layout.keys is not None:
        parts = flat_parts(obs, target.layout.keys)
        obs = {key: parts[key] for key in target.layout.keys}
        if masks.KEY in parts and masks.are_needed(target):
            recorded.setdefault(masks.KEY, parts[masks.KEY])
    for array in obs.values() if isinstance(obs, dict) else [obs]:
        if len(array) != count + 1:
            raise ValueError(
                f"its {count} steps need {count + 1} observations, the last included, but it has {len(array)}"
            )
    endings = endings_of(target, count, terminations=episode.terminations, truncations=episode.truncations)
    endings[-1] = endings[-1] or Ending.CUT
    extras = {}
    for name, field in target.extras.items():
        key = next((key for key in keys_of_extra(name) if key in recorded), None)
        # The state of an LSTM of another size is no loss. Any other extra must fit.
        must_fit = field.default is None or masks.is_mask(name, target)
        if key is not None and (must_fit or np.size(recorded[key][0]) == np.prod(field.shape)):
            extras[name] = recorded[key][-count:]  # the first info, if there is one too many, came from reset()
        elif field.default is None:
            raise ValueError(f"the extra {name!r} is missing from its infos")
    own_masks = None
    if masks.are_claimed(target) and len(recorded.get(masks.KEY, ())) == count + 1:
        own_masks = recorded[masks.KEY][:-1]
    before = frames_by_key(target, "obs", for_each_key(lambda array: array[:-1], obs), count)
    after = frames_by_key(target, "next_obs", for_each_key(lambda array: array[1:], obs), count)
    scale = can_be_scaled(target.blueprint.action_space)
    return Log(target, before, after, episode.actions, episode.rewards, endings, extras, scale, own_masks=own_masks)


def leaves(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each array with its path. Minari reads an info named ``a/b`` back as a dict within a dict."""
    for key, value in nested.items():
        yield from leaves(value, f"{prefix}{key}/") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def _info_at(infos: Mapping[str, Any], step: int, count: int) -> dict[str, Any]:
    """One step's info, from those entries that have a row for each of the ``count`` steps."""
    return {
        key: _info_at(rows, step, count) if isinstance(rows, Mapping) else rows[step - count]
        for key, rows in infos.items()
        if isinstance(rows, Mapping) or (isinstance(rows, (np.ndarray, list)) and len(rows) >= count)
    }
