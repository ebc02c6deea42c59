"""Episodes in and out: other buffers, logs, tables and Minari."""
