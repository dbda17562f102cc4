"""Compiled graphs, one kind for each device."""
