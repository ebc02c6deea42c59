"""The parts of a gradient step. They are made from a model's attributes whenever they are needed, and never saved."""
