"""A batch that does not fit in memory is halved, and only a single video's failure ends a job."""

import pytest
import torch

from video_opd import evaluate
from video_opd.engine import shared
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.utils.errors import UserError

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def limit_memory(monkeypatch, max_videos, error=ERRORS[0]):
    """Make decoding raise for any batch of more videos or windows than this."""
    decode = shared.decode

    def limited_decode(requests, *arguments):
        if len(requests) > max_videos:
            raise error
        return decode(requests, *arguments)

    monkeypatch.setattr(shared, "decode", limited_decode)


def predictions(model, data, out, **settings):
    evaluate(model, data, out=out, **settings)
    return (out / "predictions.jsonl").read_text()


@pytest.mark.parametrize("error", ERRORS, ids=["torch", "the driver", "cuBLAS"])
def test_a_batch_of_videos_is_halved_until_it_fits(error, demo, monkeypatch, caplog, tmp_path):
    expected = predictions(demo.teacher, demo.test, tmp_path / "a", videos_at_once=1)
    limit_memory(monkeypatch, 1, error)

    assert predictions(demo.teacher, demo.test, tmp_path / "b", videos_at_once=4) == expected
    assert caplog.text.count("Memory ran out") == 2


def test_a_batch_of_windows_is_halved_until_it_fits(footage, monkeypatch, tmp_path):
    expected = predictions(footage.model, footage.data, tmp_path / "a", videos_at_once=1)
    limit_memory(monkeypatch, 2)

    assert predictions(footage.model, footage.data, tmp_path / "b", videos_at_once=4) == expected


def test_a_single_video_that_does_not_fit_is_named_with_the_remedy(demo, monkeypatch):
    limit_memory(monkeypatch, 0)

    with pytest.raises(UserError, match=r"test-0000\.mp4\. Lower --video-tokens"):
        evaluate(demo.teacher, demo.test, videos_at_once=4)


def test_a_loading_thread_that_runs_out_of_memory_gets_a_remedy(demo, monkeypatch):
    def out_of_memory(*_):
        raise ERRORS[1]

    monkeypatch.setattr(PromptBuilder, "prefix", out_of_memory)

    with pytest.raises(UserError, match="Lower --workers"):
        evaluate(demo.teacher, demo.test, workers=2)
