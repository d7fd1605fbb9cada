"""`evaluate`: a model's greedy answers to labelled samples, and their scores."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from video_opd.data.annotations import load_samples
from video_opd.data.loading import BadVideos, load_ahead
from video_opd.data.samples import by_video
from video_opd.errors import UserError, VideoError
from video_opd.evaluation.grounder import greedy_answers
from video_opd.files import FORMAT_VERSION, write_json, write_jsonl
from video_opd.grounding.answers import parse_spans
from video_opd.grounding.metrics import summarize
from video_opd.grounding.spans import best_iou
from video_opd.models.engine import load_models, load_video
from video_opd.progress import progress
from video_opd.settings import ModelOptions

PathLike = str | os.PathLike[str]


def evaluate(
    model: PathLike,
    data: PathLike,
    videos: PathLike | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Returns the scores, in percent. With `out`, also writes scores.json and predictions.jsonl there."""
    options = ModelOptions(**settings)
    samples = [sample for sample in load_samples(data, videos) if sample.spans]
    if not samples:
        raise UserError(f"{data} has no labels to score against. Add start and end, or use ground.")
    if out and (Path(out) / "predictions.jsonl").exists():
        raise UserError(f"{out} already holds predictions, and nothing is overwritten. Give another --out.")
    groups = by_video(samples)
    bad = BadVideos(groups)
    models = load_models([os.fspath(model)], options)
    rows: list[dict[str, Any]] = []
    with progress("Evaluating", len(groups)) as advance:
        for group, prefixes in load_ahead(groups, partial(load_video, models), options.workers, bad):
            if isinstance(prefixes, VideoError):
                answers = [""] * len(group)
            else:
                answers = greedy_answers(models[0], prefixes[0], [s.query for s in group], group[0].video)
            for sample, answer in zip(group, answers, strict=True):
                spans = parse_spans(answer)
                row = {"video": sample.video, "query": sample.query, "answer": answer, "spans": spans}
                rows.append(row | {"labels": sample.spans, "iou": best_iou(spans, sample.spans)})
            advance("")
    scores = {
        "format_version": FORMAT_VERSION,
        "samples": len(rows),
        "unparsed": sum(not row["spans"] for row in rows),
        **summarize([row["iou"] for row in rows]),
        "protocol": {"model": os.fspath(model), **models[0].prompter.view.model_dump()},
    }
    if out:
        write_jsonl(Path(out) / "predictions.jsonl", rows)
        write_json(Path(out) / "scores.json", scores)
    return scores
