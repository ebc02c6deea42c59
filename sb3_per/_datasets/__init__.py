"""``add_from``: the contents of other buffers and of datasets."""
