"""The compiled core: it holds the data and knows neither torch nor SB3."""

from sb3_per._core.engine import *  # noqa: F403  (engine.pyi lists it)
