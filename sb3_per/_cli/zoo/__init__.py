"""All that reaches into RL Zoo: ``train``, ``enjoy``, and the notes that the Zoo keeps of a run."""
