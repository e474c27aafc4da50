"""Benchmarks lamina against its peers. Run `python -m benchmarks.compare --help` from the repository's root."""
