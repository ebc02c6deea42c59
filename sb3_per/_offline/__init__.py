"""Learning from the buffer alone, and judging what was learned."""
