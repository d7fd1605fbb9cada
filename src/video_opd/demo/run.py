"""The demo: the ordinary `train` and `evaluate`, on generated videos and two small models."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from video_opd.api import evaluate, train
from video_opd.demo.videos import make_videos
from video_opd.training.model_card import add_scores
from video_opd.utils.errors import UserError
from video_opd.utils.files import write_jsonl, write_text

log = logging.getLogger(__name__)

MODELS = Path(__file__).parent / "models"

_MARKER_FILE = ".video-opd-demo"
_SUBFOLDERS = ("videos", "teacher", "student", "run", "eval")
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
    _claim_folder(out)
    _write_data(out, seed, train_videos, test_videos)

    # Only the bytes are copied, since an installed package's files may be read-only.
    for role in ("teacher", "student"):
        shutil.copytree(MODELS / role, out / role, copy_function=shutil.copyfile)
    log.info(
        "Both models are tiny Qwen3-VLs. The teacher was trained on true spans. The student sees "
        "the video too, but was trained on sloppy labels. Distillation uses no labels."
    )

    trained_model = out / "run" / "model"
    with _one_thread(), _quiet_loading():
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


def _claim_folder(out: Path) -> None:
    """Clear the folder if it holds an earlier demo, and raise if it holds anything else."""
    if (out / _MARKER_FILE).is_file():
        for name in _SUBFOLDERS:
            shutil.rmtree(out / name, ignore_errors=True)
    elif out.exists():
        is_empty_folder = out.is_dir() and not any(out.iterdir())
        if not is_empty_folder:
            raise UserError(f"{out} holds something other than a demo. Give another --out.")

    write_text(out / _MARKER_FILE, ["The next demo in this folder replaces its contents.\n"])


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


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """Leave out the log lines about loading. These models load at once, and several times."""
    logger = logging.getLogger("video_opd.models.model")
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
