"""This package times video-opd beside ms-swift and the floor. docs/benchmarks.md has the figures.

`driver` starts each contender in a process of its own, and gives it a `Job`. The contenders are
`ours`, `peer` (ms-swift), `stock` (plain transformers) and `vllm_engine`. `tables` turns their
timings into rows, and `counts` counts the work at real size without doing it.
"""
