"""Benchmarks of `index`, `search` and `serve`. docs/benchmarks.md has the figures."""
