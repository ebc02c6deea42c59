"""The one training loop, the feeds that give it steps, and how a model gets into it."""
