"""How a buffer serves the model that uses it. SB3 tells a custom buffer nothing, so the buffer finds out."""
