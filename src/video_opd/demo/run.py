"""The demo: the ordinary `train` and `evaluate`, on generated videos and two small models."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from video_opd.api import evaluate, train
from video_opd.demo.folder import demo_folder
from video_opd.demo.videos import make_videos
from video_opd.training.model_card import add_scores
from video_opd.utils.files import atomic, write_jsonl
from video_opd.utils.logs import logging_only

log = logging.getLogger(__name__)

MODELS = Path(__file__).parent / "models"

_ROLE_TITLES = {
    "teacher": "the teacher",
    "before": "the student as it starts",
    "after": "the new student",
}


def run_demo(
    out: Path, seed: int = 0, steps: int = 60, train_videos: int = 240, test_videos: int = 60
) -> dict[str, float]:
    """Run the demo in `out`, and return each model's mIoU on held-out videos.

    The keys are `teacher`, and for the student `before` and `after`.
    """
    with demo_folder(out):
        _write_data(out, seed, train_videos, test_videos)
        _copy_models(out)
        return _distil_and_score(out, seed, steps, test_videos)


def _copy_models(out: Path) -> None:
    for role in ("teacher", "student"):
        for file in (MODELS / role).iterdir():
            # Only the bytes are copied, since an installed package's files may be read-only.
            with atomic(out / role / file.name) as scratch:
                shutil.copyfile(file, scratch)


def _distil_and_score(out: Path, seed: int, steps: int, test_videos: int) -> dict[str, float]:
    log.info(
        "Both models are tiny Qwen3-VLs. The teacher was trained on true spans. The student sees "
        "the video too, but was trained on sloppy labels. Distillation uses no labels."
    )

    trained_model = out / "run" / "model"

    # These models load at once, and several times, so their loading is not worth a log line.
    with _one_thread(), logging_only(logging.WARNING, "video_opd.engine"):
        teacher_miou = _score(out, "teacher", out / "teacher")
        miou_before = _score(out, "before", out / "student")
        train(
            student=out / "student",
            teacher=out / "teacher",
            data=out / "queries.jsonl",
            out=out / "run",
            steps=steps,
            seed=seed,
            device="cpu",
        )
        miou_after = _score(out, "after", trained_model)

    # The run had no validation data, so its model card has no scores yet.
    test_data = f"{test_videos} generated videos that it was not trained on"
    add_scores(trained_model, test_data, {"miou": miou_before}, {"miou": miou_after})
    return {"teacher": teacher_miou, "before": miou_before, "after": miou_after}


def _write_data(out: Path, seed: int, train_videos: int, test_videos: int) -> None:
    log.info(
        "Generating %d videos, in which coloured squares take turns, in %s.",
        train_videos + test_videos,
        out,
    )
    train_rows = make_videos(out, "train", train_videos, seed)
    write_jsonl(out / "train.jsonl", train_rows)

    # The student is distilled on these rows, which have no spans.
    queries = []
    for row in train_rows:
        queries.append({"video": row["video"], "query": row["query"]})
    write_jsonl(out / "queries.jsonl", queries)

    write_jsonl(out / "test.jsonl", make_videos(out, "test", test_videos, seed))


def _score(out: Path, role: str, model: Path) -> float:
    """Evaluate a model on the held-out videos, and return its mIoU."""
    log.info("Scoring %s on the held-out videos.", _ROLE_TITLES[role])

    # The report tells the models apart by the names of these folders.
    scores = evaluate(model, out / "test.jsonl", out=out / "eval" / role, device="cpu")
    return scores["miou"]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keep torch to one thread. These models gain nothing from more, and decoding needs a core."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
