"""Episodes in and out: other buffers, logs, and Minari."""
