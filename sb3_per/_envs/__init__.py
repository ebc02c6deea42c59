"""What stands between a model and its env: masks, normalisation, nesting, replayable episodes, a placeholder."""
