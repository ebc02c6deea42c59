"""``inspect``: what a saved buffer holds, as text and as pictures."""
