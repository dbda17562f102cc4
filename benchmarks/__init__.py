"""Times tensorweld beside its peers: `python -m benchmarks --help`."""
