"""The demo: the ordinary `train` and `evaluate`, on generated videos and two small models."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from video_opd.api import evaluate, train
from video_opd.demo.videos import make_videos
from video_opd.training.model_card import add_scores
from video_opd.utils.errors import UserError
from video_opd.utils.files import write_jsonl, write_text

log = logging.getLogger(__name__)

MODELS = Path(__file__).parent / "models"
_MARKER = ".video-opd-demo"
_NAMES = {
    "teacher": "the teacher",
    "before": "the student as it starts",
    "after": "the new student",
}
_CONTENTS = ("videos", "teacher", "student", "run", "eval")


def run_demo(
    out: Path, seed: int = 0, steps: int = 60, train_videos: int = 240, test_videos: int = 60
) -> dict[str, float]:
    """Returns the mIoU on held-out videos of the teacher, and of the student before and after."""
    _clear(out)
    log.info(
        "Generating %d videos, in which coloured squares take turns, in %s.",
        train_videos + test_videos,
        out,
    )
    write_jsonl(out / "train.jsonl", rows := make_videos(out, "train", train_videos, seed))
    write_jsonl(
        out / "queries.jsonl", ({"video": row["video"], "query": row["query"]} for row in rows)
    )
    write_jsonl(out / "test.jsonl", make_videos(out, "test", test_videos, seed))
    for role in ("teacher", "student"):
        shutil.copytree(MODELS / role, out / role, copy_function=shutil.copyfile)
    log.info(
        "Both models are tiny Qwen3-VLs. The teacher learned from true spans. The student sees the video "
        "too, but learned from sloppy labels. Distillation uses no labels."
    )

    def miou(name: str, model: Path) -> float:
        log.info("Scoring %s on the held-out videos.", _NAMES[name])
        return evaluate(model, out / "test.jsonl", out=out / "eval" / name, device="cpu")["miou"]

    threads = torch.get_num_threads()
    torch.set_num_threads(
        1
    )  # models this small gain nothing from more, and the decoder needs a core
    loading = logging.getLogger("video_opd.models.model")  # these load at once, and several times
    level = loading.level
    loading.setLevel(logging.WARNING)
    try:
        scores = {
            "teacher": miou("teacher", out / "teacher"),
            "before": miou("before", out / "student"),
        }
        pair: dict[str, Any] = {"student": out / "student", "teacher": out / "teacher"}
        train(
            **pair,
            data=out / "queries.jsonl",
            out=out / "run",
            steps=steps,
            seed=seed,
            device="cpu",
        )
        scores["after"] = miou("after", out / "run" / "model")
        where = f"{test_videos} generated videos that it was not trained on"
        add_scores(
            out / "run" / "model", where, {"miou": scores["before"]}, {"miou": scores["after"]}
        )
    finally:
        torch.set_num_threads(threads)
        loading.setLevel(level)
    return scores


def _clear(out: Path) -> None:
    """An earlier demo is replaced. Any other folder that holds files is refused."""
    if (out / _MARKER).is_file():
        for name in _CONTENTS:
            shutil.rmtree(out / name, ignore_errors=True)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} holds something other than a demo. Give another --out.")
    write_text(out / _MARKER, ["The next demo in this folder replaces its contents.\n"])
