"""Saved buffers. docs/file-format.md describes the bytes."""
