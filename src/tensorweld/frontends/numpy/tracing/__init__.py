"""The stand-ins for arrays and numbers, and what they record."""
