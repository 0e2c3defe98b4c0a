"""zoo beside its peers. Run one from the repository's root as `python -m benchmarks.NAME`."""
