"""Prioritized, n-step, frame-stacked and compressed replay for Stable-Baselines3."""

import lazy_loader as _lazy_loader

from sb3_per import _former_homes

__version__ = "0.3.0"

# __init__.pyi lists the exports. Each is imported on first use, so the command can answer without loading torch.
_public_name, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_former_homes.register_former_modules()


def __getattr__(name: str) -> object:
    if name in __all__:
        return _public_name(name)
    return _former_homes.find(__name__, name)
