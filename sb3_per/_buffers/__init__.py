"""SB3's face on a store. Start at ``buffer.py``, or at ``serving/`` for how a stock model's loss gets its weights."""

# A file can name only classes that have been imported, and the hooks must be in place before any model is built.
from sb3_per._buffers import hindsight, presets, sb3_hooks  # noqa: F401
