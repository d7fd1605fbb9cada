"""The benchmark on real labelled footage, which docs/benchmarks.md reports."""
