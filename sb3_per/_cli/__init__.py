"""The ``sb3-per`` command."""
