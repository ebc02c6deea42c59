"""Imports of packages that only an extra installs."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says which ``extra`` installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed. In a clone of sb3-per, run: pip install ".[{extra}]"', name=error.name
        ) from None
