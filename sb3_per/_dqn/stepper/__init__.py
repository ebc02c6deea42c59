"""How a learner runs: in plain torch, or by recordings and shortcuts that give the same numbers, to rounding."""
