"""The saved file: its container, and the graphs and plans inside."""
