"""This package compares the methods on tiny models. docs/benchmarks.md has the figures.

`task` makes the data and the models, and `runs` trains on them. `__main__`, `no_labels`, `paper`,
`teachers` and `tokens` are the experiments, which can share one folder.
"""
