"""The benchmark on real labelled footage, which docs/real.md reports."""
