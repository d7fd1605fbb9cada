"""A pretrained model learns to ground real footage, with no labels and with a few.

    python recipes/splices.py CLIPS OUT [STAGE...]

CLIPS is a folder of videos that each show one subject, and are named for it (puppy_eating.mp4).
They are spliced into videos with known spans. SmolVLM2-256M learns those spans with `sft`, and
becomes the teacher. The stages are:

    student  The untouched model learns from the teacher with `opd`, on new splices with no labels.
    mixed    It learns from the teacher and a tenth of the labels.
    tenth    It learns from those labels alone.
    check    The teacher check is compared with the labels of held-out splices.
    search   The teacher searches splices ten times as long as those that it was trained on.

A stage that has finished is not run again. docs/benchmarks.md has the results of `student` and
`search`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from random import Random
from typing import Annotated, Any

import av
import numpy as np
import typer

from video_opd import evaluate, load_samples, read_video, score, train
from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import group_by_video
from video_opd.data.video_lookup import VIDEO_SUFFIXES
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import load_model_set
from video_opd.models.files import ModelFiles
from video_opd.utils.files import JsonObject, atomic, write_json, write_jsonl

Settings = dict[str, Any]  # keywords of `train` or `evaluate`
Stills = dict[str, list[np.ndarray]]  # a few frames of each subject

STAGES = ("student", "mixed", "tenth", "check", "search")

SECONDS = 6  # of a splice, with only one frame each, since a frame costs 64 tokens
SUBJECTS_PER_SPLICE = 3
FRAME_SIDE = 512  # the model's own
# Frames are taken at these shares of each clip. The test's part is later, and is never trained on.
TRAINING_POSITIONS = (0.05, 0.2, 0.35, 0.5)
TEST_POSITIONS = (0.75, 0.9)

INPUTS: Settings = {
    "prompt": "In which seconds is the {query} shown? Answer as start-end.",
    "fps": 1,
    "max_new_tokens": 6,
}
TRAINING: Settings = {"lora_rank": 16, "learning_rate": 4e-4, "batch_size": 1}
ANSWER_FORMAT = "{start:.0f}-{end:.0f}"
FAST_DTYPE = "bfloat16"  # three times as fast, on a CPU that has it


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
    """Run the stages, and write their scores to OUT/result.json."""
    # This file is written last, so it shows that the data is whole.
    if not (out / "check.jsonl").exists():
        make_data(clips, out, steps, student_steps // 2, test_videos)

    # Every stage needs the teacher.
    stages = ["teacher", *(stages or STAGES)]
    shared: Settings = INPUTS | {"feature_cache": out / "features", "dtype": dtype}

    summary: JsonObject = {}
    for name, settings in training_runs(out, student_steps, few_steps).items():
        if name in stages:
            run_settings = shared | settings
            train(student=model, out=out / name, **run_settings, **TRAINING)
            # A model is tested in the precision that it was trained in.
            test_settings = shared | {"dtype": run_settings["dtype"]}
            summary[name] = score_on_test(out / name, out, name, test_settings)

    if "student" in stages:
        summary["start"] = score_on_test(model, out, "start", shared)
    summary["best answer that ignores the video"] = best_blind_miou(out / "test.jsonl")

    if "mixed" in stages and "tenth" in stages:
        comparison: Mapping[str, Any] = score(out / "eval" / "tenth", out / "eval" / "mixed")
        # Both were tested on the same samples, so the interval is that of paired differences.
        summary["mixed - tenth"] = miou_with_interval(comparison["difference"])
    if "check" in stages:
        summary["check"] = measure_teacher_check(out, model, shared)
    if "search" in stages:
        summary["search"] = search_long_splices(clips, out, shared, min(5, test_videos))

    write_json(out / "result.json", summary)
    print(json.dumps(summary, indent=2))


def training_runs(out: Path, student_steps: int, few_steps: int) -> dict[str, Settings]:
    """Return the settings of each stage that trains, with the teacher's first."""
    teacher = out / "teacher"
    few_labels = {
        "data": out / "few.jsonl",
        "steps": few_steps,
        "random_windows": 0.75,
        "answer_format": ANSWER_FORMAT,
        "dtype": FAST_DTYPE,
    }
    return {
        "teacher": {"method": "sft", "data": out / "teach.jsonl", "answer_format": ANSWER_FORMAT},
        "student": {
            "method": "opd",
            "teacher": teacher,
            "data": out / "distil.jsonl",
            "steps": student_steps,
        },
        "mixed": {"method": "mixed", "teacher": teacher, "self_teaching": False, **few_labels},
        "tenth": {"method": "sft", **few_labels},
    }


def score_on_test(model: Path | str, out: Path, name: str, settings: Settings) -> list[Any]:
    """Evaluate a model into OUT/eval/NAME, and return its mIoU with the interval."""
    folder = out / "eval" / name
    scores = evaluate(model, out / "test.jsonl", out=folder, confidence="none", **settings)
    return miou_with_interval(scores)


def miou_with_interval(scores: Mapping[str, Any]) -> list[Any]:
    """Return the mIoU and its 95% interval, as in [77.8, [72.4, 83.0]]."""
    return [scores["miou"], scores["intervals"]["miou"]]


def best_blind_miou(data: Path) -> float:
    """Return the highest mIoU that one span, given as the answer to everything, can reach."""
    samples = load_samples(data)

    mious = []
    # These are all the spans of whole seconds.
    for start, end in combinations(range(SECONDS + 1), 2):
        total_iou = sum(sample.iou([Span(start, end)]) for sample in samples)
        mious.append(100 * total_iou / len(samples))
    return max(mious)


def measure_teacher_check(out: Path, model: str, shared: Settings) -> JsonObject:
    """Return how well the check, which sees no label, predicts where the teacher is wrong."""
    samples = load_samples(out / "check.jsonl")
    # The check's answers are cached by the videos' fingerprints.
    attach_fingerprints(samples)

    options = ModelOptions.from_flat(**shared | {"dtype": FAST_DTYPE})
    teachers = TeacherOptions(teacher=str(out / "teacher"))
    models = load_model_set(ModelFiles(model, options), teachers, options, samples)

    results = {}
    # The teacher answers once. The second threshold judges its cached answers again.
    for min_iou in (0.5, 0.7):
        config = CheckConfig(kind="both", threshold=0.6, label_threshold=min_iou)
        failures = FailureTracker(group_by_video(samples))
        checked = check_teacher(models, samples, config, out / "video-opd-scores", failures)

        metrics = checked.report["on_labels"]
        assert metrics
        result: JsonObject = dict(metrics)
        # There is no area unless some answers are right and some are wrong.
        if metrics["auc"] is not None:
            right_count = metrics["samples"] - metrics["wrong"]
            result["margin"] = roc_margin(metrics["auc"], right_count, metrics["wrong"])
        results[f"wrong under {min_iou}"] = result
    return results


def roc_margin(area: float, right_count: int, wrong_count: int) -> float:
    """Return half the width of the 95% interval of an area under the ROC curve."""
    # This is Hanley and McNeil's (1982) standard error, with their Q1 and Q2.
    q1 = area / (2 - area)
    q2 = 2 * area**2 / (1 + area)
    spread = (right_count - 1) * (q1 - area**2) + (wrong_count - 1) * (q2 - area**2)
    variance = (area * (1 - area) + spread) / (right_count * wrong_count)
    return 1.96 * math.sqrt(variance)


def search_long_splices(clips: Path, out: Path, shared: Settings, video_count: int) -> JsonObject:
    """Return the teacher's scores on long splices, in a single pass and in a search."""
    data = out / "long.jsonl"
    if not data.exists():
        # Each subject comes once, so that a single pass, which names one span, could be right too.
        stills = take_stills(clips, TEST_POSITIONS)
        write_jsonl(data, splice(out, "long", stills, video_count, 10 * SECONDS, len(stills)))

    # A window of 0 puts the whole video into a single pass.
    modes: dict[str, Settings] = {
        "one look": {"window": 0, "confidence": "none"},
        "search": {"window": SECONDS, "confidence": "auto"},
    }
    results = {}
    for name, mode in modes.items():
        scores = evaluate(out / "teacher", data, out=out / "eval" / name, **shared, **mode)
        results[name] = {key: scores.get(key) for key in ("miou", "intervals", "set_iou", "events")}
    return results


def make_data(clips: Path, out: Path, videos: int, few_videos: int, test_videos: int) -> None:
    """Write the splices and the samples of every stage but the search."""
    training_stills = take_stills(clips, TRAINING_POSITIONS)
    test_stills = take_stills(clips, TEST_POSITIONS)
    write_jsonl(out / "teach.jsonl", splice(out, "teach", training_stills, videos))

    student_rows = splice(out, "distil", training_stills, videos)
    write_jsonl(out / "distil.jsonl", [unlabelled(row) for row in student_rows])

    # These are the student's first videos, and every tenth of them keeps its labels.
    few_rows = []
    for row_index, row in enumerate(student_rows[: SUBJECTS_PER_SPLICE * few_videos]):
        video_index = row_index // SUBJECTS_PER_SPLICE
        few_rows.append(row if video_index % 10 == 0 else unlabelled(row))
    write_jsonl(out / "few.jsonl", few_rows)

    write_jsonl(out / "test.jsonl", splice(out, "test", test_stills, test_videos))
    write_jsonl(out / "check.jsonl", splice(out, "check", test_stills, 2 * test_videos))


def unlabelled(row: JsonObject) -> JsonObject:
    """Return a sample without its span."""
    return {"video": row["video"], "query": row["query"]}


def take_stills(clips: Path, positions: Sequence[float]) -> Stills:
    """Return each subject's square frames, from these shares of its clip's length."""
    paths = [path for path in sorted(clips.iterdir()) if path.suffix.lower() in VIDEO_SUFFIXES]
    if len(paths) < SUBJECTS_PER_SPLICE:
        raise typer.BadParameter(f"{clips} needs at least {SUBJECTS_PER_SPLICE} videos.")

    # At so low a rate, only the first frame of a video or a clip is decoded.
    one_frame_fps = 1e-6

    stills = {}
    for path in paths:
        duration = read_video(path, fps=one_frame_fps).duration

        frames = []
        for position in positions:
            rest_of_clip = read_video(path, fps=one_frame_fps, clip=(position * duration, duration))
            frame = av.VideoFrame.from_ndarray(rest_of_clip.frames[0], "rgb24")
            frames.append(frame.reformat(FRAME_SIDE, FRAME_SIDE).to_ndarray())
        stills[path.stem.replace("_", " ")] = frames
    return stills


def splice(
    out: Path,
    name: str,
    stills: Stills,
    video_count: int,
    seconds: int = SECONDS,
    subject_count: int = SUBJECTS_PER_SPLICE,
) -> list[JsonObject]:
    """Write videos that show random subjects in turn, and return a sample for each showing."""
    rng = Random(name)

    rows = []
    for index in range(video_count):
        video = f"videos/{name}-{index:04}.mkv"
        # The cuts are at whole seconds, and no subject comes twice.
        cuts = sorted(rng.sample(range(1, seconds), subject_count - 1))
        subjects = rng.sample(sorted(stills), subject_count)

        frames = []
        for subject, (start, end) in zip(subjects, pairwise([0, *cuts, seconds]), strict=True):
            frames += rng.choices(stills[subject], k=end - start)
            rows.append({"video": video, "query": subject, "start": start, "end": end})
        write_lossless_video(out / video, frames)
    return rows


def write_lossless_video(path: Path, frames: Sequence[np.ndarray]) -> None:
    """Write one frame a second. The feature cache then knows each still, and encodes it once."""
    with atomic(path) as scratch, av.open(str(scratch), "w", format="matroska") as output:
        # H.264 loses nothing with a quantiser of 0, as long as the pixels stay in RGB.
        options = {"qp": "0", "preset": "ultrafast"}
        stream = output.add_stream(
            "libx264rgb", 1, options, width=FRAME_SIDE, height=FRAME_SIDE, pix_fmt="rgb24"
        )
        assert isinstance(stream, av.VideoStream)

        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())


if __name__ == "__main__":
    typer.run(main)
