"""A function's syntax tree: finding it, and rewriting it. Nothing here knows of arrays."""
