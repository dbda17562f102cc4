"""Python's loops and branches as regions of the graph."""
