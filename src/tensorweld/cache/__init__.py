"""Machine code and plans on disk."""
