"""Reading Minari datasets."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.preprocessing import is_image_space

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Block, Load, arrays_of, for_each_key
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import flat_parts, form_of, frames_by_key
from sb3_per._datasets.logs import Log, endings_of
from sb3_per._store.hints import Info, Observations
from sb3_per._store.inputs import can_be_scaled, keys_of_extra
from sb3_per._store.layout import subspaces
from sb3_per._store.store import Store
from sb3_per._util.progress import progress_bar
from sb3_per._util.warn import warn

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_SMALLEST_JPEG = 32


class _Spaces(NamedTuple):
    observation_space: spaces.Space
    action_space: spaces.Space


def is_minari_dataset(source: object) -> TypeGuard[MinariDataset]:
    # Whoever holds a dataset has imported Minari, so nobody else need have it installed.
    return isinstance(source, getattr(sys.modules.get("minari"), "MinariDataset", ()))


def minari_loads(dataset: MinariDataset, target: Store, stream: str | None) -> list[Load]:
    """Check a dataset, and plan to store its episodes."""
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
                error_type = ValueError if isinstance(error, ValueError) else TypeError
                raise error_type(
                    f"episode {episode.id} of the source cannot be loaded: {str(error).rstrip('.')}. "
                    "dataset.filter_episodes() can leave it out"
                ) from None
            bar.update(len(episode.rewards))
    doubts.settle()

    def blocks() -> Iterator[Block]:
        for episode in _episodes(dataset):
            count = len(episode.rewards)
            infos = []
            if target.infos is not None:
                infos = [_info_at(episode.infos or {}, step, count) for step in range(count)]
            yield from _log(episode, target).blocks(infos)

    return [Load(number, doubts.n_steps, blocks())]


def _episodes(dataset: MinariDataset) -> Iterator[EpisodeData]:
    return (episode for episode in dataset.iterate_episodes() if len(episode.rewards))


def _wanted_space(observation_space: spaces.Space, target: Store) -> spaces.Space:
    """Return the space without nesting, and without the parts that the target lacks, such as a mission's text."""
    keys = target.layout.keys
    if keys is None or not isinstance(observation_space, (spaces.Dict, spaces.Tuple)):
        return observation_space
    parts = flat_parts(observation_space, keys)
    if not parts.keys() >= set(keys):
        return observation_space
    return spaces.Dict({key: parts[key] for key in keys})


def _as_stacked(observation_space: spaces.Space, store: Store) -> spaces.Space:
    """Return the space of the observations once those that are single frames have been stacked."""
    parts = subspaces(observation_space)
    needed_parts = subspaces(store.blueprint.observation_space)
    for (key, needed), depth in zip(needed_parts.items(), store.depths, strict=True):
        if key not in parts or parts[key].shape is None:
            continue
        form = form_of(parts[key].shape, needed.shape, depth)
        if form is not None and form.depth > 1:
            stack = batch_space(parts[key], depth)
            if isinstance(stack, spaces.Box):
                stack = spaces.Box(stack.low.min(), stack.high.max(), needed.shape, stack.low.dtype.type)
            parts[key] = stack
    return _space_from(parts)


def _space_from(parts: dict[Any, spaces.Space]) -> spaces.Space:
    """Undo ``subspaces``."""
    return parts[None] if None in parts else spaces.Dict(parts)


def transposed_keys(observation_space: spaces.Space, action_space: spaces.Space, store: Store) -> list[Any]:
    """List the keys of images that an env has channel-last and the store channel-first. Refuse other differences."""
    offered = subspaces(observation_space)
    needed = subspaces(store.blueprint.observation_space)
    transposed = [key for key in offered if key in needed and _needs_transposing(offered[key], needed[key])]
    offered |= {key: needed[key] for key in transposed}
    check_same_spaces(_Spaces(_space_from(offered), action_space), store.blueprint)
    return transposed


def forces_jpeg() -> bool:
    """Tell whether Minari stores every image as JPEG. Earlier versions know none, and later ones can turn it off."""
    return sys.modules["minari"].__version__ == "0.5.3"


def has_images(*wholes: spaces.Space[Any]) -> bool:
    """Tell whether Minari would store a part of these spaces as JPEG. Its rule has changed between its versions."""
    is_image = getattr(sys.modules["minari.dataset.minari_storage"], "is_image_space", _is_image)
    return any(is_image(space) for whole in wholes for space in subspaces(whole).values())


def _is_image(space: spaces.Space[Any]) -> bool:
    shape = space.shape or ()
    return len(shape) in (2, 3) and min(shape[:2]) >= _SMALLEST_JPEG and space == spaces.Box(0, 255, shape, np.uint8)


def _needs_transposing(offered: spaces.Space, needed: spaces.Space) -> bool:
    if not is_image_space(offered) or offered.shape == needed.shape:
        return False
    height, width, channels = offered.shape or ()
    return needed.shape == (channels, height, width)


def _log(episode: EpisodeData, target: Store) -> Log:
    count = len(episode.rewards)
    obs = episode.observations
    recorded = dict(leaves(episode.infos or {}))
    if target.layout.keys is not None:
        parts = flat_parts(obs, target.layout.keys)
        obs = {key: parts[key] for key in target.layout.keys}
        if masks.KEY in parts and masks.are_needed(target):
            recorded.setdefault(masks.KEY, parts[masks.KEY])
    _check_one_more(obs, count)
    endings = endings_of(target, count, terminations=episode.terminations, truncations=episode.truncations)
    if endings[-1] == Ending.GOES_ON:
        endings[-1] = Ending.CUT
    extras = _extras(recorded, count, target)
    own_masks = None
    if masks.are_claimed(target) and len(recorded.get(masks.KEY, ())) == count + 1:
        own_masks = recorded[masks.KEY][:-1]
    return Log(
        target,
        obs=frames_by_key(target, "obs", for_each_key(lambda array: array[:-1], obs), count),
        next_obs=frames_by_key(target, "next_obs", for_each_key(lambda array: array[1:], obs), count),
        actions=episode.actions,
        rewards=episode.rewards,
        endings=endings,
        extras=extras,
        scale_actions=can_be_scaled(target.blueprint.action_space),
        own_masks=own_masks,
    )


def _check_one_more(obs: Observations, count: int) -> None:
    for array in arrays_of(obs):
        if len(array) != count + 1:
            raise ValueError(
                f"its {count} steps need {count + 1} observations, the last included, but it has {len(array)}"
            )


def _extras(recorded: Mapping[str, Any], count: int, target: Store) -> dict[str, object]:
    """Find the target's extras among an episode's recorded infos."""
    extras = {}
    for name, field in target.extras.items():
        key = next((key for key in keys_of_extra(name) if key in recorded), None)
        # The state of an LSTM of another size is no loss. Any other extra must fit.
        must_fit = field.default is None or masks.is_mask(name, target)
        if key is not None and (must_fit or np.size(recorded[key][0]) == np.prod(field.shape)):
            extras[name] = recorded[key][-count:]  # If there is one info too many, the first came from reset().
        elif field.default is None:
            raise ValueError(f"the extra {name!r} is missing from its infos")
    return extras


def leaves(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array with its path. Minari reads an info named ``a/b`` back as a dict within a dict."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _info_at(infos: Mapping[str, Any], step: int, count: int) -> Info:
    """Return one step's info, from those entries that have a row for each of the ``count`` steps."""
    info = {}
    for key, rows in infos.items():
        if isinstance(rows, Mapping):
            info[key] = _info_at(rows, step, count)
        elif isinstance(rows, (np.ndarray, list)) and len(rows) >= count:
            info[key] = rows[step - count]  # Counting from the end passes over the info of reset().
    return info
