"""A pretrained model learns to ground real footage, with no labels and with a few. docs/results.md has the results.

    python recipes/splices.py CLIPS OUT [STAGE...]

CLIPS is a folder of videos of one subject each, named for it (puppy_eating.mp4). They are spliced into
videos with known spans. SmolVLM2-256M learns those spans with `sft` and becomes the teacher. The untouched
model then learns on new splices: `student` from that teacher with `opd` and no labels, `mixed` from the teacher and a
tenth of the labels, and `tenth` from those labels alone. `check` holds the teacher check to held-out splices,
and `search` has the teacher search splices ten times as long as it has seen.
A stage that has finished is not run again.
"""

import json
import math
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Annotated, Any

import av
import numpy as np
import typer

from video_opd import evaluate, load_samples, read_video, train
from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.verdicts import Rule
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import group_by_video
from video_opd.data.video_lookup import VIDEO_SUFFIXES
from video_opd.distributed.videos import attach_fingerprints
from video_opd.evaluation.score import score
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import load_model_set
from video_opd.utils.files import atomic, write_json, write_jsonl

SECONDS = 6  # a frame each, since a frame costs 64 tokens
CLIPS_IN_A_SPLICE = 3
# Where in each clip frames are taken. The test's come from a later part, which is never trained on.
SHARES = {"train": (0.05, 0.2, 0.35, 0.5), "test": (0.75, 0.9)}
VIEW = {
    "prompt": "In which seconds is the {query} shown? Answer as start-end.",
    "fps": 1,
    "max_new_tokens": 6,
}
TRAINING = {"lora_rank": 16, "learning_rate": 4e-4, "batch_size": 1}
FORMAT = {"answer_format": "{start:.0f}-{end:.0f}"}
QUICK = {"dtype": "bfloat16"}  # three times as fast on a CPU that has it


def main(
    clips: Path,
    out: Path,
    stages: Annotated[
        list[str] | None,
        typer.Argument(help="student, mixed, tenth, check or search. Default: all."),
    ] = None,
    model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    steps: int = 400,
    student_steps: int = 200,
    few_steps: int = 600,
    test_videos: int = 40,
    dtype: str = "auto",
) -> None:
    if not (out / "check.jsonl").exists():
        make_data(clips, out, steps, student_steps // 2, test_videos)
    shared: dict[str, Any] = {**VIEW, "feature_cache": out / "features", "dtype": dtype}
    taught = {"teacher": out / "teacher", "steps": student_steps}
    few = {"data": out / "few.jsonl", "steps": few_steps, "random_windows": 0.75, **FORMAT, **QUICK}
    runs: dict[str, dict[str, Any]] = {
        "teacher": {"method": "sft", "data": out / "teach.jsonl", **FORMAT},
        "student": {"method": "opd", "data": out / "distil.jsonl", **taught},
        "mixed": {"method": "mixed", "self_teaching": False, **taught, **few},
        "tenth": {"method": "sft", **few},
    }
    stages, result = ["teacher", *(stages or [*runs, "check", "search"])], {}
    for name in (name for name in runs if name in stages):
        train(student=model, out=out / name, **shared | runs[name], **TRAINING)
        precision = {"dtype": runs[name].get("dtype", dtype), "confidence": "none"}
        result[name] = evaluate(
            out / name, out / "test.jsonl", out=out / "eval" / name, **shared | precision
        )
    if "student" in stages:
        result["start"] = evaluate(
            model, out / "test.jsonl", out=out / "eval" / "start", confidence="none", **shared
        )

    samples = load_samples(out / "test.jsonl")
    spans = [Span(start, end) for end in range(SECONDS + 1) for start in range(end)]
    blind = max(
        100 * sum(sample.iou([span]) for sample in samples) / len(samples) for span in spans
    )
    summary: dict[str, Any] = {
        name: [its["miou"], its["intervals"]["miou"]] for name, its in result.items()
    }
    summary["best answer that ignores the video"] = blind
    if {"mixed", "tenth"} <= result.keys():
        change = score([out / "eval" / "tenth", out / "eval" / "mixed"])["difference"]
        summary["mixed - tenth"] = [change["miou"], change["intervals"]["miou"]]
    if "check" in stages:
        summary["check"] = {
            f"wrong under {iou}": hold_the_check(out, model, shared, iou) for iou in (0.5, 0.7)
        }
    if "search" in stages:
        summary["search"] = search(clips, out, shared, min(5, test_videos))
    write_json(out / "result.json", summary)
    print(json.dumps(summary, indent=2))


def hold_the_check(out: Path, model: str, shared: dict[str, Any], iou: float) -> dict[str, Any]:
    """How well the check foretells the teacher's errors. The interval is Hanley and McNeil's."""
    samples, options = load_samples(out / "check.jsonl"), ModelOptions.from_flat(**shared | QUICK)
    attach_fingerprints(samples)
    models = load_model_set(model, TeacherOptions(teacher=str(out / "teacher")), options, samples)
    checked = check_teacher(
        models,
        samples,
        Rule("both", 0.6, iou),
        out / "video-opd-scores",
        FailureTracker(group_by_video(samples)),
    )
    found = checked.report["on_labels"]
    if (area := found["auc"]) is not None:
        right, wrong = found["samples"] - found["wrong"], found["wrong"]
        spread = (right - 1) * (area / (2 - area) - area**2) + (wrong - 1) * (
            2 * area**2 / (1 + area) - area**2
        )
        found["margin"] = 1.96 * math.sqrt((area * (1 - area) + spread) / (right * wrong))
    return found


def search(clips: Path, out: Path, shared: dict[str, Any], videos: int) -> dict[str, Any]:
    """Each subject comes once, so that one look, which names one span, could be right too."""
    if not (data := out / "long.jsonl").exists():
        frames = take_frames(clips)["test"]
        write_jsonl(data, splice(out, "long", frames, videos, 10 * SECONDS, len(frames)))
    found = {}
    for name, window in {"one look": 0, "search": SECONDS}.items():
        how = {"window": window, "confidence": "auto" if window else "none"}
        scores = evaluate(out / "teacher", data, out=out / "eval" / name, **shared, **how)
        found[name] = {key: scores.get(key) for key in ("miou", "intervals", "set_iou", "events")}
    return found


def make_data(clips: Path, out: Path, videos: int, few_videos: int, test_videos: int) -> None:
    def bare(row: dict[str, Any]) -> dict[str, Any]:
        return {"video": row["video"], "query": row["query"]}

    frames = take_frames(clips)
    write_jsonl(out / "teach.jsonl", splice(out, "teach", frames["train"], videos))
    write_jsonl(
        out / "distil.jsonl", map(bare, rows := splice(out, "distil", frames["train"], videos))
    )
    few = enumerate(rows[: CLIPS_IN_A_SPLICE * few_videos])
    write_jsonl(
        out / "few.jsonl", (bare(row) if at // CLIPS_IN_A_SPLICE % 10 else row for at, row in few)
    )
    write_jsonl(out / "test.jsonl", splice(out, "test", frames["test"], test_videos))
    write_jsonl(out / "check.jsonl", splice(out, "check", frames["test"], 2 * test_videos))


def take_frames(clips: Path) -> dict[str, dict[str, list[np.ndarray]]]:
    """For training and for the test, a few frames of each subject, at the model's own 512 pixels."""
    files = [file for file in sorted(clips.iterdir()) if file.suffix.lower() in VIDEO_SUFFIXES]
    if len(files) < CLIPS_IN_A_SPLICE:
        raise typer.BadParameter(f"{clips} needs at least {CLIPS_IN_A_SPLICE} videos.")
    frames: dict[str, dict[str, list[np.ndarray]]] = {split: {} for split in SHARES}
    for file in files:
        duration = read_video(file, fps=1e-6).duration
        for split, shares in SHARES.items():
            stills = (
                read_video(file, fps=1e-6, clip=(share * duration, duration)).frames[0]
                for share in shares
            )
            square = [
                av.VideoFrame.from_ndarray(still, "rgb24").reformat(512, 512).to_ndarray()
                for still in stills
            ]
            frames[split][file.stem.replace("_", " ")] = square
    return frames


def splice(
    out: Path,
    name: str,
    frames: dict[str, list[np.ndarray]],
    count: int,
    seconds: int = SECONDS,
    clips: int = CLIPS_IN_A_SPLICE,
) -> list[dict[str, Any]]:
    """The files are lossless, so the feature cache knows each frame again and encodes it only once."""
    rng, rows = Random(name), []
    for index in range(count):
        video = f"videos/{name}-{index:04}.mkv"
        cuts = [0, *sorted(rng.sample(range(1, seconds), clips - 1)), seconds]
        events = list(zip(rng.sample(sorted(frames), clips), pairwise(cuts), strict=True))
        with atomic(out / video) as scratch, av.open(str(scratch), "w", format="matroska") as file:
            options = {"qp": "0", "preset": "ultrafast"}
            stream = file.add_stream(
                "libx264rgb", 1, options, width=512, height=512, pix_fmt="rgb24"
            )
            assert isinstance(stream, av.VideoStream)
            for subject, (start, end) in events:
                for still in rng.choices(frames[subject], k=end - start):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(still, "rgb24")))
            file.mux(stream.encode())
        rows += [
            {"video": video, "query": subject, "start": start, "end": end}
            for subject, (start, end) in events
        ]
    return rows


if __name__ == "__main__":
    typer.run(main)
