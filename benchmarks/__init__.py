"""Benchmarks of eigenaxis against other PCA libraries (peers). Run `python -m benchmarks -h`."""
