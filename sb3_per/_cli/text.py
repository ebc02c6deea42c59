"""Names from files, as a terminal or a plot can show them."""

from __future__ import annotations


def printable(text: str) -> str:
    """Return the text with each newline or escape code spelt out, as Python writes it."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
