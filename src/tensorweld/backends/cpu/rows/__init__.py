"""The schedule for maps, reductions, scans, sorts and scatters."""
