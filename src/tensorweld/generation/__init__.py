"""Text generation: a decoder's tokens one by one, and the files that turn them into text."""
