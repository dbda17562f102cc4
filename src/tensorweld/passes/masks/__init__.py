"""Indexing by the positions that `nonzero` finds: as selects, or else by compacting in a kernel."""
