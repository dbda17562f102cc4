"""The schedule for nests: loops and branches inside one native function."""
