"""SB3's face on a store."""

from sb3_per._buffers import hindsight, presets  # noqa: F401  (a file can name only classes that have been imported)
from sb3_per._buffers.serving import notices  # noqa: F401  (it must be in place before a model is built)
