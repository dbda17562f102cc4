"""Runs compiled programs: the plan, its memory, the thread pool, the cache and saved files."""
