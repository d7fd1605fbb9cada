"""From predictions to scores: overall, with intervals, and part by part."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from video_opd.data.samples import BY_GUESS, BY_MODEL, Sample
from video_opd.evaluation.ranking import ranking
from video_opd.grounding.metrics import Columns, grounding_columns, intervals, means
from video_opd.grounding.sets import set_iou, set_scores
from video_opd.inference.prediction import UNREADABLE_STATUSES, Prediction
from video_opd.utils.errors import UserError

_LENGTHS = {  # each bin's upper end, in seconds; the moments' are QVHighlights'
    "video_length": {
        "up to 30 s": 30,
        "30 s to 2 min": 120,
        "2 to 10 min": 600,
        "over 10 min": np.inf,
    },
    "moment_length": {"up to 10 s": 10, "10 to 30 s": 30, "over 30 s": np.inf},
}
_EXAMPLES = 3  # of each kind of miss


def asks_questions(samples: Sequence[Sample]) -> bool:
    """Whether these are multiple-choice questions, and not queries to ground."""
    questions = any(sample.choice for sample in samples)
    if questions and any(sample.labelled for sample in samples):
        raise UserError(
            "The data mixes multiple-choice questions with queries to ground. Give them separately."
        )
    return questions


def summarize(predictions: Sequence[Prediction], sets: bool = False) -> dict[str, Any]:
    """The scores for sets come where labels or answers are sets, or with `sets`."""
    sets = sets or are_sets(predictions)
    columns, videos = _columns(predictions, sets), _videos(predictions)
    statuses = Counter(prediction.status for prediction in predictions)
    parts: dict[str, dict[tuple[int, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, prediction in enumerate(predictions):
        for aspect, rank, label in _parts_of(prediction.sample):
            parts[aspect][rank, label].append(index)
    return {
        "samples": len(predictions),
        "videos": len(set(videos) - {""}),
        "failed": statuses["failed"],
        "missing": statuses["missing"],
        **overall(predictions, sets=sets),
        "by": {
            aspect: {
                label: {
                    "samples": len(rows),
                    **_scores({n: c[rows] for n, c in columns.items()}, videos[rows]),
                }
                for (_, label), rows in sorted(part.items())
            }
            for aspect, part in parts.items()
        },
        "misses": _examples(predictions),
        "remarks": remarks(predictions),
    }


def remarks(predictions: Sequence[Prediction]) -> list[str]:
    """Signs that a score does not mean what it seems to."""
    answered, found = [prediction for prediction in predictions if prediction.spans], []
    # A model that has learned only the answer's form still scores, since any span overlaps some labels.
    if len({p.spans[0] for p in answered}) == 1 and len({p.sample.spans for p in answered}) >= 3:
        span = "{:g} - {:g} s".format(*answered[0].spans[0])
        found.append(
            f"All {len(answered)} spans are {span}, so this score owes nothing to the video or the query."
        )
    later_labels = sum(label.end > 1 for p in answered for label in p.sample.spans[:1])
    if all(p.spans[0].end <= 1 for p in answered) and 2 * later_labels > len(answered):
        found.append(
            "All spans lie under 1 s, like fractions of the video's length. Times are scored as seconds."
        )
    timed = [(p.spans[0].end, p.sample.duration) for p in answered if p.sample.duration]
    if 2 * (late := sum(end > 1.1 * duration + 1 for end, duration in timed)) > len(timed):
        kinds = "like frames, milliseconds or percent"
        found.append(
            f"{late} of {len(timed)} spans lie past the video's end, {kinds}. Times are scored as seconds."
        )
    if (absent := sum(p.sample.absent for p in predictions)) and sum(
        p.score for p in predictions
    ) <= absent:
        share = 100 * absent / len(predictions)
        found.append(
            f"{absent} queries are absent, so always answering none would score {share:.1f}, which is no less."
        )
    for origin, what in ((BY_MODEL, "a model's"), (BY_GUESS, "guesses that a query is absent")):
        if count := sum(
            prediction.sample.labelled_by.startswith(origin) for prediction in predictions
        ):
            found.append(f"{count} of the {len(predictions)} labels are {what}, and may be wrong.")
    return found


def overall(predictions: Sequence[Prediction], sets: bool) -> dict[str, Any]:
    scores = _scores(_columns(predictions, sets), _videos(predictions))
    more = (
        set_scores(
            [p.set_pair for p in predictions], by_confidence=any(p.confidences for p in predictions)
        )
        if sets
        else {}
    )
    more |= {"confidence": ranked} if (ranked := ranking(predictions)) else {}
    misses = {
        "unparsed": sum(prediction.status in UNREADABLE_STATUSES for prediction in predictions),
        "wrong_none": sum(
            prediction.is_miss and prediction.status == "absent" for prediction in predictions
        ),
    }
    return {**misses, **scores, **more}


def difference(
    first: Sequence[Prediction], second: Sequence[Prediction], sets: bool
) -> dict[str, Any]:
    """Second minus first, on the same samples. Each resample draws the same videos for both."""
    before, after = _columns(first, sets), _columns(second, sets)
    return _scores({name: after[name] - before[name] for name in before}, _videos(first))


def are_sets(*files: Sequence[Prediction]) -> bool:
    """DiDeMo's windows are no set, but its labellers' opinions of one moment."""
    every = [prediction for file in files for prediction in file]
    found = any(
        p.sample.absent or max(len(p.spans or p.stated_spans), len(p.sample.spans)) > 1
        for p in every
    )
    return found and all(p.sample.best_of == 1 for p in every)


def _columns(predictions: Sequence[Prediction], sets: bool) -> Columns:
    scores = [prediction.score for prediction in predictions]
    if asks_questions([prediction.sample for prediction in predictions]):
        return {"accuracy": np.array(scores)}
    return grounding_columns(scores) | (
        {"set_iou": np.array([set_iou(*p.set_pair) for p in predictions])} if sets else {}
    )


def _videos(predictions: Sequence[Prediction]) -> np.ndarray:
    return np.array([prediction.sample.video for prediction in predictions], dtype=object)


def _scores(columns: Columns, videos: np.ndarray) -> dict[str, Any]:
    return {**means(columns), "intervals": intervals(columns, videos.tolist())}


def _parts_of(sample: Sample) -> Iterator[tuple[str, int, str]]:
    """(aspect, rank, label) for each part that the sample counts in."""
    if sample.choice:
        yield from ((aspect, 0, label) for aspect, label in sample.choice.categories.items())
        return
    if sample.source:
        yield "source", 0, sample.source
    windows = [span.end - span.start for span in sample.spans]
    lengths = {
        "video_length": sample.duration,
        "moment_length": sum(windows) / len(windows) if windows else None,
    }
    for aspect, length in lengths.items():
        if length is not None:
            rank = bisect_left(list(_LENGTHS[aspect].values()), round(length, 6))
            yield aspect, rank, list(_LENGTHS[aspect])[rank]


def _examples(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    seen: Counter[str] = Counter()
    examples = []
    for p in (p for p in predictions if p.is_miss):
        seen[p.status] += 1
        if seen[p.status] <= _EXAMPLES:
            detail = str(p.error or p.text or "")[:300]
            examples.append(
                {
                    "status": p.status,
                    "video": p.sample.video,
                    "query": p.sample.query,
                    "detail": detail,
                }
            )
    return examples
