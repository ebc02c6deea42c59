"""SB3's face on a store."""

from sb3_per._buffers import (  # noqa: F401  (a file can name only classes that have been imported)
    hindsight,
    presets,
    sb3_hooks,
)
