"""Reading Minari datasets."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_per._core import Ending
from sb3_per._datasets.blocks import Block, Load, for_each_key
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._store.inputs import defaults_of, keys_of_extra, stored_actions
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
    transposed = transposed_keys(dataset.observation_space, dataset.action_space, target)

    if getattr(dataset.storage, "jpeg_encoding", True) and has_images(dataset.observation_space):
        warn(
            "This Minari dataset keeps its images as JPEG, so their pixels are not those that the env gave. "
            "Record with DataCollector(env, jpeg_encoding=False) to keep them exact."
        )

    def blocks() -> Iterator[Block]:
        for episode in dataset.iterate_episodes():
            if len(episode.rewards):
                yield _block(episode, dataset.action_space, transposed, target)

    # A dataset may not fit in memory, so it is read twice: a bad episode then changes nothing.
    count = 0
    with progress_bar("Checking dataset", dataset.total_steps, " steps") as bar:
        for block in blocks():
            steps = block.steps(target.layout)
            count += steps.count
            bar.update(steps.count)
    return [Load(number, count, blocks())]


def transposed_keys(observation_space: spaces.Space, action_space: spaces.Space, store: Store) -> list[Any]:
    """The images that an env has channel-last, and the store channel-first. Raises for any other difference."""
    offered, needed = subspaces(observation_space), subspaces(store.blueprint.observation_space)
    transposed = [key for key in offered if key in needed and _needs_transposing(offered[key], needed[key])]
    offered |= {key: needed[key] for key in transposed}
    space = offered[None] if None in offered else spaces.Dict(offered)
    check_same_spaces(SimpleNamespace(observation_space=space, action_space=action_space), store.blueprint)
    return transposed


def has_images(observation_space: spaces.Space[Any]) -> bool:
    """By Minari's own rule for what an image is."""
    return any(
        isinstance(space, spaces.Box)
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= _SMALLEST_JPEG
        and space == spaces.Box(0, 255, space.shape, np.uint8)
        for space in subspaces(observation_space).values()
    )


def _needs_transposing(offered: spaces.Space, needed: spaces.Space) -> bool:
    shape = offered.shape or ()
    return is_image_space(offered) and needed.shape != shape and needed.shape == (shape[2], shape[0], shape[1])


def _block(episode: Any, action_space: spaces.Space, transposed: list[Any], target: Store) -> Block:
    layout, count, obs = target.layout, len(episode.rewards), episode.observations
    if transposed == [None]:
        obs = VecTransposeImage.transpose_image(np.asarray(obs))
    elif transposed:
        obs = {**obs, **{key: VecTransposeImage.transpose_image(np.asarray(obs[key])) for key in transposed}}
    rewards = layout.reward.conform(episode.rewards, count, f"the rewards of episode {episode.id}")
    if not np.isfinite(rewards).all():
        raise ValueError(f"episode {episode.id} of the source has rewards that are not finite")
    endings = np.array(layout.endings(count, episode.terminations, episode.truncations, None, True), np.uint8)
    endings[-1] = endings[-1] or Ending.CUT

    extras = []
    for name, field in target.extras.items():
        key = next((key for key in keys_of_extra(name) if key in (episode.infos or ())), None)
        if key is None and field.default is not None:
            extras.append(defaults_of(field, count))
            continue
        if key is None:
            raise ValueError(f"the extra {name!r} is missing from the infos of episode {episode.id}")
        # The first info, if there is one more than there are steps, came from reset().
        extras.append(field.conform(episode.infos[key][-count:], count, f"infos[{key!r}] of episode {episode.id}"))
    actions = stored_actions(action_space, layout.columns[0], episode.actions, count, True)
    return Block(
        for_each_key(lambda array: array[:-1], obs),
        for_each_key(lambda array: array[1:], obs),
        actions,
        rewards,
        endings,
        extras,
    )
