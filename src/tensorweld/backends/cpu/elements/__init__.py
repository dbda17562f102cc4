"""Element expressions as vector instructions, and the loops around them."""
