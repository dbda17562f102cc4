"""Running a function that cannot be one graph: Python does part, and kernels the rest."""
