"""Models of the published sizes, as folders without weights, which are all that a dry run reads."""

from unittest import mock

from benchmarks.speed.shapes import SHAPES, save_model
from video_opd.demo.blank import small_tokenizer


def save_real_size(folder, shape_name):
    """Write the configuration and the processor of one of the benchmarks' shapes."""
    # A tokenizer takes no GPU memory, and a full-size one is slow to make.
    with mock.patch("benchmarks.speed.shapes._tokenizer", lambda _: small_tokenizer()):
        save_model(folder, SHAPES[shape_name], seed=0, weights=False)
    return folder
