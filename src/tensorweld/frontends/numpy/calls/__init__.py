"""From a call's arguments to the compilation that serves them."""
