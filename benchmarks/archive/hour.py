"""`python -m benchmarks.archive.hour DATA OUT` measures `search` on an hour of real footage.

Each stage stores its result in OUT, so the same command resumes after a stop.
"""

import json
import logging
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from benchmarks.archive.splicing import HOUR, WINDOW_SECONDS, Sources, make_hour, make_lessons
from video_opd import Grounder, Index, index, load_samples, train
from video_opd.data.samples import MIN_CONFIDENCE, Sample
from video_opd.grounding.spans import Span
from video_opd.inference.predictor import Predictor, choose_checks
from video_opd.retrieval.hits import Hit
from video_opd.retrieval.index import MAX_TOP
from video_opd.utils.files import JsonObject, read_log, write_json
from video_opd.video.clip_ref import ClipRef
from video_opd.video.clips import cut
from video_opd.video.decoding import duration_of

DTYPE = "bfloat16"
TRAINING: JsonObject = {
    "student": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "method": "sft",
    "prompt": "When is the {query} shown?",
    "answer_format": "{start:.0f}-{end:.0f}",
    "max_new_tokens": 8,
    "sets": True,
    "exhaustive_labels": True,
    "fps": 1,
    "frame_size": 256,
    "lora_rank": 16,
    "learning_rate": 4e-4,
    "batch_size": 1,
    "steps": 600,
    "val_every": 150,
}


def main(
    data: Annotated[Path, typer.Argument(help="Holds videos/clips, videos/labelled and real/.")],
    out: Path,
    only: Annotated[list[str] | None, typer.Option(help="Run only these stages.")] = None,
) -> None:
    """Splice the hour, and measure the index alone, with a model, and against `ground`."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("video_opd").setLevel(logging.INFO)
    torch.set_num_threads(1)

    sources = Sources.find(data)
    if not (out / "actions.jsonl").exists():
        make_hour(sources, out)

    stages: dict[str, Callable[[], JsonObject]] = {
        "index": partial(index_the_hour, out),
        "index-alone": partial(search_the_hour, out),
        "urfall": partial(search_urfall, data / "real" / "urfall", out),
        "train": partial(train_grounder, sources, out),
        "with-model": partial(search_with_model, out),
        "ground-one": partial(time_one_grounding, out),
        "ground-near": partial(ground_near_the_events, out),
    }
    for name in only or stages:
        path = out / "results" / f"{name}.json"
        if not path.exists():
            write_json(path, stages[name]())
        print(name, json.dumps(json.loads(path.read_text())))


def index_the_hour(out: Path) -> JsonObject:
    """Return the dry run's estimate, and what indexing then took."""
    settings = {"index": out / "index", "dtype": DTYPE}
    # With CPU time as the clock, the estimate leaves out other work on the machine too.
    time.perf_counter = time.process_time
    estimate = index(out / HOUR, dry_run=True, **settings)

    started = time.process_time()
    report = index(out / HOUR, **settings)
    return {"estimate": estimate, "report": report, "cpu_seconds": time.process_time() - started}


def search_the_hour(out: Path) -> JsonObject:
    """Return how often the best hit is right, with no training."""
    archive = Index(out / "index")

    results = {}
    for kind in ("subjects", "actions"):
        data = out / f"{kind}.jsonl"
        samples = load_samples(data)
        scenes = [Span(*row["scene"]) for row in read_log(data)]
        best_hits = [archive.search(sample.query, top=1)[0] for sample in samples]

        in_scene = map(_shows, best_hits, [[scene] for scene in scenes])
        results[kind] = _scores(samples, best_hits) | {"in_the_right_clip": sum(in_scene)}
    return results


def search_urfall(folder: Path, out: Path) -> JsonObject:
    """Return the same for UR Fall's unspliced videos, where each query occurs in many."""
    index(folder / "videos", index=out / "urfall-index", dtype=DTYPE)
    archive = Index(out / "urfall-index")
    all_samples = load_samples(folder / "labels.jsonl", folder / "videos")

    results = {}
    for query in sorted({sample.query for sample in all_samples}):
        samples = [sample for sample in all_samples if sample.query == query]
        labels: dict[str, list[Span]] = {}
        for sample in samples:
            labels.setdefault(sample.clip_ref.path.name, []).extend(sample.spans)

        hits = archive.search(query, top=MAX_TOP)
        is_right = [_shows(hit, labels.get(Path(hit.video).name, [])) for hit in hits]

        # A labelled video that has no hit counts as a miss.
        ious = []
        for sample in samples:
            own_spans = [hit.span for hit in hits if hit.video == str(sample.path.absolute())]
            ious.append(sample.iou(own_spans))

        total_seconds = sum(footage.duration for footage in archive.snapshot.footage)
        labelled_seconds = sum(span.length for sample in samples for span in sample.spans)
        results[query] = {
            "best_hit_is_right": is_right[0],
            "right_of_the_best_10": sum(is_right[:10]),
            "share_of_the_footage": labelled_seconds / total_seconds,
            "miou_within_a_video": 100 * fmean(ious),
        }
    return results


def train_grounder(sources: Sources, out: Path) -> JsonObject:
    """Teach SmolVLM2 the subjects, since no model that can ground is small enough for a CPU."""
    for name, count in (("train", 600), ("val", 20)):
        if not (out / f"{name}.jsonl").exists():
            make_lessons(sources, out, name, count)

    data = {"data": out / "train.jsonl", "val_data": out / "val.jsonl"}
    summary = train(TRAINING | data, out=out / "run", dtype=DTYPE, feature_cache=out / "features")
    return {"best": summary["best"]}


def search_with_model(out: Path) -> JsonObject:
    """Return the scores of the best hits of ten, and what a new query costs."""
    samples = load_samples(out / "subjects.jsonl")
    archive = Index(out / "index", out / "run", dtype=DTYPE)
    archive.load()

    best_hits = []
    seconds = []
    for sample in samples:
        started = time.process_time()
        best_hits.append(archive.search(sample.query)[0])
        seconds.append(time.process_time() - started)

    command = ["search", samples[0].query, "--index", out / "index"]
    model_flags = ["--model", out / "run", "--dtype", DTYPE]
    return _scores(samples, best_hits) | {
        "cpu_seconds_a_query": seconds,
        "cpu_seconds_of_the_command": _cpu_seconds_of(*command, *model_flags),
        "cpu_seconds_of_the_command_without_a_model": _cpu_seconds_of(*command),
    }


def time_one_grounding(out: Path) -> JsonObject:
    """Return what one query costs `ground` with its model loaded, from a tenth of the hour."""
    query = load_samples(out / "subjects.jsonl")[0].query
    tenth = Span(0.0, duration_of(ClipRef(out / HOUR)) / 10)
    cut(ClipRef(out / HOUR, tenth), out / "tenth.mp4")

    grounder = Grounder(out / "run", dtype=DTYPE)
    started = time.process_time()
    grounder.ground(out / "tenth.mp4", query)
    return {"cpu_seconds_for_a_tenth": time.process_time() - started}


def ground_near_the_events(out: Path) -> JsonObject:
    """Return the scores of `ground`'s windows around each event, with the best span counting.

    The rest of the hour could add only wrong spans, so `ground` can score no higher than this.
    """
    grounder = Grounder(out / "run", dtype=DTYPE)
    predictor = Predictor(grounder.models, choose_checks(grounder.models, "auto"), searches=True)

    ious = []
    for sample in load_samples(out / "subjects.jsonl"):
        # The clip's windows are those of the whole hour, if its edges lie on their grid.
        (event,) = sample.spans
        start = WINDOW_SECONDS * (event.start // WINDOW_SECONDS - 1)
        end = WINDOW_SECONDS * (event.end // WINDOW_SECONDS + 2)
        (prediction,) = predictor.predict([replace(sample, spans=(), clip=Span(start, end))])

        spans = prediction.above_threshold(MIN_CONFIDENCE).spans
        ious.append(max((sample.iou([span.shifted(start)]) for span in spans), default=0.0))
    return {"miou": 100 * fmean(ious), "ious": ious}


def _scores(samples: Sequence[Sample], best_hits: Sequence[Hit]) -> JsonObject:
    ious = []
    right_count = 0
    for sample, hit in zip(samples, best_hits, strict=True):
        ious.append(sample.iou([hit.span]))
        right_count += _shows(hit, sample.spans)
    return {"queries": len(samples), "right": right_count, "miou": 100 * fmean(ious), "ious": ious}


def _shows(hit: Hit, spans: Sequence[Span]) -> bool:
    """Return whether the hit's best frame, which is its thumbnail, lies in one of the spans."""
    return any(span.start <= hit.best_time <= span.end for span in spans)


def _cpu_seconds_of(*arguments: object) -> float:
    """Return the CPU time of a whole command, with its start-up."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "video_opd", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    typer.run(main)
