"""The store: everything that a buffer holds and does, in NumPy. It knows neither torch nor SB3."""
