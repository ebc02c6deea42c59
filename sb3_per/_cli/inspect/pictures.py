"""Stored observations as pictures: one at a time, or an episode's as a GIF."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sb3_per._core import Transitions
from sb3_per._store.store import Store
from sb3_per._util.optional import require

_SMALLEST_SIDE = 5  # of an array that is shown as a picture
_GIF_SIDE = 256  # frames are scaled by a whole factor, to under twice this
_MOST_GIF_FRAMES = 300
_GIF_MILLISECONDS = 70


def largest_key(store: Store) -> int:
    """Return the number of the observations' largest key, which is the one that is shown."""
    return int(np.argmax([field.nbytes for field in store.layout.observations]))


def picture_of(obs: np.ndarray, depth: int) -> np.ndarray | None:
    """Return the newest of an observation's ``depth`` frames, in grey or RGB, or None if it is no image."""
    if obs.ndim == 4:  # Gymnasium stacks frames on a new axis
        obs = obs[-1]
        depth = 1
    if obs.ndim == 3:
        has_channels_first = obs.shape[0] < obs.shape[2]
        if has_channels_first:
            obs = np.moveaxis(obs, 0, -1)
        is_rgb = obs.shape[2] == 3 * depth and obs.dtype == np.uint8
        obs = obs[..., -3:] if is_rgb else obs[..., -1]
    if obs.ndim < 2 or min(obs.shape[:2]) < _SMALLEST_SIDE:
        return None
    return obs


def write_gif(store: Store, steps: Transitions, path: Path) -> bool:
    """Write an episode's observations as a GIF if they are images, and return whether they are."""
    frames = _frames_of(store, steps)
    if frames is None:
        return False
    if frames.dtype != np.uint8:
        frames = _scaled_to_bytes(frames)
    zoom = max(_GIF_SIDE // max(frames.shape[1:3]), 1)
    frames = frames.repeat(zoom, axis=1).repeat(zoom, axis=2)
    pillow = require("PIL.Image", "plot")
    images = [pillow.fromarray(frame) for frame in frames]
    images[0].save(path, save_all=True, append_images=images[1:], duration=_GIF_MILLISECONDS, loop=0)
    return True


def _frames_of(store: Store, steps: Transitions) -> np.ndarray | None:
    """Return evenly spaced pictures from an episode's first observation to its last, if those are images."""
    key = largest_key(store)
    n_steps = len(steps)
    n_frames = min(n_steps + 1, _MOST_GIF_FRAMES)
    frames = []
    for place in np.linspace(0, n_steps, n_frames).round().astype(np.int64):
        is_last = place == n_steps  # which is the last step's next observation
        step = steps.take(np.array([min(place, n_steps - 1)], np.int64))
        picture = picture_of(step.observation(key, is_last)[0], store.depths[key])
        if picture is None:
            return None
        stride = max(max(picture.shape[:2]) // _GIF_SIDE, 1)
        frames.append(picture[::stride, ::stride].copy())  # a view would keep the whole observation
    return np.array(frames)


def _scaled_to_bytes(frames: np.ndarray) -> np.ndarray:
    frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    span = np.ptp(frames) or 1
    return (255 * (frames - frames.min()) / span).astype(np.uint8)
