"""A long encoding of frames shows its progress, and any other pays nothing for that."""

import re
from unittest import mock

import pytest
import torch

from video_opd.models.families import encoding
from video_opd.utils import progress


# The demo's video has 16 frames, which Qwen takes in 8 pairs of 16 patches.
@pytest.mark.parametrize(
    ("family", "batch_limit", "quarter_of_the_video"),
    [("qwen3_vl", "_PATCHES_AT_ONCE", {"cpu": 32}), ("smolvlm", "_FRAMES_AT_ONCE", 4)],
)
def test_a_slow_encoding_reports_each_batch(
    family, batch_limit, quarter_of_the_video, random_model, demo, load, prefix, monkeypatch, capsys
):
    (model,) = load(random_model(family))
    video_prefix = prefix(model, demo.video)
    in_one_batch = model.features(video_prefix)
    monkeypatch.setattr(model.family, batch_limit, quarter_of_the_video)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)

    in_four_batches = model.features(video_prefix)

    counts = re.findall(r"Encoding frames (\S+)", capsys.readouterr().err)
    assert counts == ["1/4", "2/4", "3/4", "4/4"]
    torch.testing.assert_close(in_four_batches, in_one_batch)


@pytest.mark.parametrize(
    ("device", "batch_count"), [("cpu", 1), ("meta", 3)], ids=["one batch", "not on the CPU"]
)
def test_a_quick_encoding_opens_no_progress_bar(device, batch_count):
    batches = [torch.ones(2, device=device)] * batch_count

    with mock.patch.object(encoding, "progress") as open_bar:
        features = encoding.encode_batches(torch.neg, batches)

    assert len(features) == batch_count
    open_bar.assert_not_called()
