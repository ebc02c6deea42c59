"""The store: everything that a buffer holds and does, in NumPy. It knows neither torch nor SB3.

Start at ``store.py``. Its class joins the methods of ``adding.py``, ``sampling.py`` and ``assigning.py``, which all
work on the parts that ``base.py`` builds.
"""
