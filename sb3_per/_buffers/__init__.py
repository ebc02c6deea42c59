"""SB3's face on a store."""

from sb3_per._buffers import hindsight, presets  # noqa: F401  (a file can name only classes that have been imported)
