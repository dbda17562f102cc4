"""Sizes, dtypes and the graph: what every other stage speaks."""
