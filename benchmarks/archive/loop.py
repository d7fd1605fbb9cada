"""`python -m benchmarks.archive.loop DATA OUT` plays the loop: search, correct, train, search.

The true labels stand in for the person. The held-out videos join the index only after the
corrections, and only their hits are scored. Each stage stores its result in OUT, and the same
command resumes after a stop.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from benchmarks.archive.loop_scores import HeldOut, compare
from benchmarks.real.datasets import prepare_dataset
from video_opd import Index, index, load_samples, train
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span, iou
from video_opd.retrieval.hits import Hit
from video_opd.review.items import Moment, Status
from video_opd.review.review import Review
from video_opd.utils.files import JsonObject, read_log, write_json

CORRECTIONS = 50
_DATASET = "urfall"
_INDEX_ALONE = "index alone"
_BLIND = "index with blind edges"
_TRAINED_MODEL = "trained model"
_LEARNED = "--labels"
_LEARNED_AND_TRAINED = "--labels and trained model"


@dataclass(frozen=True)
class Setup:
    """The videos, the queries and the model of one loop."""

    reviewed: list[Sample]  # the true labels of the videos whose hits are corrected
    held_out: list[Sample]
    group_of_video: dict[str, str]  # for the held-out ones, by their absolute paths
    queries: Sequence[str]
    training: JsonObject
    runtime: JsonObject


def main(
    data: Annotated[Path, typer.Argument(help="Holds real/urfall/.")],
    out: Path,
) -> None:
    """Play the loop, and print how well each kind of search does on the held-out videos."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("video_opd").setLevel(logging.INFO)
    torch.set_num_threads(1)

    out = out.absolute()
    setup = urfall(data.absolute(), out)
    results = play(setup, out / _DATASET)
    write_json(out / _DATASET / "loop.json", results)
    print(json.dumps(results, indent=2))


def urfall(data: Path, out: Path) -> Setup:
    """Return real footage, with the split of `benchmarks.real` and small frames."""
    dataset = prepare_dataset(data / "real", _DATASET, out)

    # No step is chosen on validation, so those videos are held out as well.
    group_of_video = {}
    for part in ("val", "test"):
        for row in read_log(dataset.file(part)):
            group_of_video[row["video_path"]] = row["group"]

    training = {
        "student": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "method": "sft",
        "fps": 2,
        "frame_size": 256,
        "prompt": "When is this: {query}?",
        "answer_format": "{start}-{end}",
        "max_new_tokens": 10,
        "lora_rank": 16,
        "learning_rate": 4e-4,
        "batch_size": 1,
        "steps": 900,
        "random_windows": 0.75,
        # A query happens once in a video at most, so there are no more occurrences to look for.
        "exhaustive_labels": True,
    }
    return Setup(
        reviewed=dataset.labelled("train"),
        held_out=dataset.labelled("val") + dataset.labelled("test"),
        group_of_video=group_of_video,
        queries=("a person falls", "a person is lying"),
        training=training,
        runtime={"feature_cache": out / "features"},
    )


def play(setup: Setup, out: Path) -> JsonObject:
    """Correct, train and search, and return the scores with what each stage cost."""
    cpu_seconds = {}

    def stage(name: str, work: Callable[[], object]) -> JsonObject:
        path = out / "stages" / f"{name}.json"
        if not path.exists():
            started = time.process_time()
            result = work()
            write_json(path, {"result": result, "cpu_seconds": time.process_time() - started})
        stored = json.loads(path.read_text())
        cpu_seconds[name] = round(stored["cpu_seconds"])
        return stored["result"]

    folder = out / "index"
    review = Review(index=folder)

    def add_to_index(samples: Sequence[Sample]) -> object:
        return index(sorted({sample.path for sample in samples}), index=folder)

    def search(
        name: str, model: object = None, labels: Sequence[Sample] = (), **settings: object
    ) -> list[Hit]:
        def work() -> JsonObject:
            # There may be one hit for each video, as there may be one event.
            archive = Index(folder, model, **settings)
            hits = archive.search(setup.queries, top=len(archive.videos), labels=labels)
            return {"hits": [asdict(hit) for hit in hits if hit.video in setup.group_of_video]}

        return [Hit(**hit) for hit in stage(name, work)["hits"]]

    stage("index reviewed", lambda: add_to_index(setup.reviewed))
    stage("correct", lambda: correct(review, Index(folder), setup))
    stage("index held-out", lambda: add_to_index(setup.held_out))

    corrections = load_samples(review.path)
    hits = {_INDEX_ALONE: search(_INDEX_ALONE)}
    hits[_BLIND] = with_blind_edges(hits[_INDEX_ALONE], review)
    hits[_LEARNED] = search(_LEARNED, labels=corrections)

    run = out / "run"
    stage("train", lambda: train(setup.training | setup.runtime, data=review.path, out=run))
    hits[_TRAINED_MODEL] = search(_TRAINED_MODEL, run, **setup.runtime)
    hits[_LEARNED_AND_TRAINED] = search(_LEARNED_AND_TRAINED, run, corrections, **setup.runtime)

    events = [sample for sample in setup.held_out if sample.query in setup.queries]
    held_out = HeldOut(events, setup.group_of_video)
    return {
        "corrections": asdict(review.counts()),
        "held_out": {"videos": len(setup.group_of_video), "events": len(events)},
        "scores": compare(hits, held_out, rivals=(_INDEX_ALONE, _BLIND, _LEARNED)),
        "cpu_seconds": cpu_seconds,
    }


def correct(review: Review, archive: Index, setup: Setup) -> None:
    """Decide the queries' best hits in turn: accept with the true edges, or else reject."""
    top = math.ceil(CORRECTIONS / len(setup.queries))
    rankings = [archive.search(query, top) for query in setup.queries]
    hits = [hit for hit in chain.from_iterable(zip_longest(*rankings)) if hit]

    for hit in hits[:CORRECTIONS]:
        events = []
        for sample in setup.reviewed:
            if (str(sample.path), sample.query) == (hit.video, hit.query):
                events += [span for span in sample.spans if iou(span, hit.span) > 0]

        moment = Moment(Path(hit.video), hit.query, hit.span)
        version = review.item(moment).version
        if events:
            review.accept(moment, version, max(events, key=lambda span: iou(span, hit.span)))
        else:
            review.reject(moment, version)


def with_blind_edges(hits: Sequence[Hit], review: Review) -> list[Hit]:
    """Return each video's best hit for a query, at the share of it that was accepted on average.

    This learns from the same corrections as the model, and never looks at a video.
    """
    duration_of = {row["video_path"]: row.get("duration") for row in _accepted_rows(review)}
    accepted = [item for item in review.items(limit=CORRECTIONS) if item.status == Status.ACCEPTED]

    blind_hits = {}
    for hit in hits:
        shares = []
        for item in accepted:
            if item.query == hit.query:
                duration = duration_of[str(item.path)]
                shares.append(Span(item.span.start / duration, item.span.end / duration))

        blind_hit = hit
        if shares:
            start = hit.duration * fmean(share.start for share in shares)
            end = hit.duration * fmean(share.end for share in shares)
            blind_hit = replace(hit, start=start, end=end)
        blind_hits.setdefault((hit.video, hit.query), blind_hit)
    return list(blind_hits.values())


def _accepted_rows(review: Review) -> list[JsonObject]:
    return [row for row in read_log(review.path) if row["review_decision"] == "accepted"]


if __name__ == "__main__":
    typer.run(main)
