"""The switch that turns off every shortcut through torch and SB3."""

import os

from sb3_per._util import checks

_VARIABLE = "SB3_PER_SHORTCUTS"


def takes_shortcuts() -> bool:
    """Return whether shortcuts are on. A model or a buffer asks once, when it is built or loaded."""
    value = os.environ.get(_VARIABLE) or "1"
    return checks.choice(f"the environment variable {_VARIABLE}", value, ("0", "1")) == "1"
