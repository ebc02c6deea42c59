"""How a learner runs its networks: in plain torch, or by shortcuts that give the same numbers."""
