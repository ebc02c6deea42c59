"""What a model and its buffer tell each other, and checkpoints of both."""
