"""Action masks, which say which actions an env allows in a state.

An env gives them by a method ``action_masks()``, in a Dict observation, or in its infos.

- ``formats.py`` turns any of those into one array of booleans.
- ``reader.py`` follows an env from step to step, and finds its masks.
- ``prediction.py`` finds the masks for a call of ``predict``.
"""

from sb3_per._datasets.masks import CURRENT, KEY, NEXT
from sb3_per._envs.masks.formats import MaskFormat, is_in
from sb3_per._envs.masks.prediction import NO_MASKS, _predict_without_masks, for_prediction, refuse_predictions
from sb3_per._envs.masks.reader import MaskReader

__all__ = [
    "CURRENT",
    "KEY",
    "NEXT",
    "NO_MASKS",
    "MaskFormat",
    "MaskReader",
    "_predict_without_masks",  # a pickled policy names it
    "for_prediction",
    "is_in",
    "refuse_predictions",
]
