"""Episodes in and out: other buffers, and Minari."""
