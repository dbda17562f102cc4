"""Rewrites from graph to graph, one to a module, and their runner."""
