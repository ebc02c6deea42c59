"""Our three algorithms, and the parts that they act and learn with."""
