"""A pretrained model learns to ground real footage by distillation. docs/results.md has the result.

    python recipes/splices.py CLIPS OUT

CLIPS is a folder of videos of one subject each, named for it (puppy_eating.mp4). They are spliced into
videos with known spans. SmolVLM2-256M learns those spans with `sft` and becomes the teacher; the untouched
model then learns from that teacher with `opd`, on new splices and with no labels. A stage that has
finished is not run again.
"""

import json
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np
import typer

from video_opd import evaluate, load_samples, read_video, train
from video_opd.data.finder import VIDEO_SUFFIXES
from video_opd.files import atomic, write_json, write_jsonl
from video_opd.grounding.spans import Span

SECONDS = 6  # a frame each, since a frame costs 64 tokens
CLIPS_IN_A_SPLICE = 3
# Where in each clip frames are taken. The test's come from a later part, which is never trained on.
SHARES = {"train": (0.05, 0.2, 0.35, 0.5), "test": (0.75, 0.9)}
VIEW = {"prompt": "In which seconds is the {query} shown? Answer as start-end.", "fps": 1, "max_new_tokens": 6}
TRAINING = {"lora_rank": 16, "learning_rate": 4e-4, "batch_size": 1}


def main(
    clips: Path,
    out: Path,
    model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    steps: int = 400,
    student_steps: int = 200,
    test_videos: int = 40,
) -> None:
    if not (out / "test.jsonl").exists():
        frames = take_frames(clips)
        write_jsonl(out / "teach.jsonl", splice(out, "teach", frames["train"], steps))
        unlabelled = ({"video": r["video"], "query": r["query"]} for r in splice(out, "distil", frames["train"], steps))
        write_jsonl(out / "distil.jsonl", unlabelled)
        write_jsonl(out / "test.jsonl", splice(out, "test", frames["test"], test_videos))

    shared: dict[str, Any] = {**VIEW, "feature_cache": out / "features"}
    stages: dict[str, dict[str, Any]] = {
        "teacher": {"method": "sft", "data": out / "teach.jsonl", "answer_format": "{start:.0f}-{end:.0f}"},
        "student": {"method": "opd", "data": out / "distil.jsonl", "teacher": out / "teacher", "steps": student_steps},
    }
    result = {}
    for name, settings in stages.items():
        train(student=model, out=out / name, **settings, **TRAINING, **shared)
        result[name] = evaluate(out / name, out / "test.jsonl", out=out / "eval" / name, **shared)
    result["start"] = evaluate(model, out / "test.jsonl", out=out / "eval" / "start", **shared)

    samples = load_samples(out / "test.jsonl")
    spans = [Span(start, end) for end in range(SECONDS + 1) for start in range(end)]
    blind = max(100 * sum(sample.iou([span]) for sample in samples) / len(samples) for span in spans)
    miou = {name: scores["miou"] for name, scores in result.items()} | {"best answer that ignores the video": blind}
    gap = miou["teacher"] - miou["start"]
    summary = {"miou": miou, "gap_closed": 100 * (miou["student"] - miou["start"]) / gap if gap > 0 else None}
    write_json(out / "result.json", summary)
    print(json.dumps(summary, indent=2))


def take_frames(clips: Path) -> dict[str, dict[str, list[np.ndarray]]]:
    """For training and for the test, a few frames of each subject, at the model's own 512 pixels."""
    files = [file for file in sorted(clips.iterdir()) if file.suffix.lower() in VIDEO_SUFFIXES]
    if len(files) < CLIPS_IN_A_SPLICE:
        raise typer.BadParameter(f"{clips} needs at least {CLIPS_IN_A_SPLICE} videos.")
    frames: dict[str, dict[str, list[np.ndarray]]] = {split: {} for split in SHARES}
    for file in files:
        duration = read_video(file, fps=1e-6).duration
        for split, shares in SHARES.items():
            stills = (read_video(file, fps=1e-6, clip=(share * duration, duration)).frames[0] for share in shares)
            square = [av.VideoFrame.from_ndarray(still, "rgb24").reformat(512, 512).to_ndarray() for still in stills]
            frames[split][file.stem.replace("_", " ")] = square
    return frames


def splice(out: Path, name: str, frames: dict[str, list[np.ndarray]], count: int) -> list[dict[str, Any]]:
    """The files are lossless, so the feature cache knows each frame again and encodes it only once."""
    rng, rows = Random(name), []
    for index in range(count):
        video = f"videos/{name}-{index:04}.mkv"
        cuts = [0, *sorted(rng.sample(range(1, SECONDS), CLIPS_IN_A_SPLICE - 1)), SECONDS]
        events = list(zip(rng.sample(sorted(frames), CLIPS_IN_A_SPLICE), pairwise(cuts), strict=True))
        with atomic(out / video) as scratch, av.open(str(scratch), "w", format="matroska") as file:
            options = {"qp": "0", "preset": "ultrafast"}
            stream = file.add_stream("libx264rgb", 1, options, width=512, height=512, pix_fmt="rgb24")
            assert isinstance(stream, av.VideoStream)
            for subject, (start, end) in events:
                for still in rng.choices(frames[subject], k=end - start):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(still, "rgb24")))
            file.mux(stream.encode())
        rows += [{"video": video, "query": subject, "start": start, "end": end} for subject, (start, end) in events]
    return rows


if __name__ == "__main__":
    typer.run(main)
