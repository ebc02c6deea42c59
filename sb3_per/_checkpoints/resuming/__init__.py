"""The pieces of a run's state that let it go on where it stopped. ``state.py`` puts them together."""
