"""These functions turn predictions into scores: overall, with intervals, and subset by subset."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from video_opd.data.samples import Sample
from video_opd.evaluation.ranking import confidence_scores
from video_opd.evaluation.records import MeanScores, Miss, OverallScores, Scores, SubsetScores
from video_opd.evaluation.remarks import remarks
from video_opd.grounding.metrics import Columns, grounding_columns, intervals, means
from video_opd.grounding.sets import set_iou, set_scores
from video_opd.inference.prediction import UNREADABLE_STATUSES, Prediction, Status
from video_opd.utils.errors import UserError

# Each bin's name and its upper end, in seconds. The bins for moments are those of QVHighlights.
_VIDEO_LENGTH_BINS = {
    "up to 30 s": 30,
    "30 s to 2 min": 120,
    "2 to 10 min": 600,
    "over 10 min": math.inf,
}
_MOMENT_LENGTH_BINS = {"up to 10 s": 10, "10 to 30 s": 30, "over 30 s": math.inf}

_EXAMPLES_PER_STATUS = 3
_MAX_DETAIL_LENGTH = 300  # characters


class _Subset(NamedTuple):
    """Some of the samples, such as ("video_length", 0, "up to 30 s")."""

    aspect: str
    rank: int  # its place among the aspect's subsets; those of one rank go by name
    name: str


def asks_questions(samples: Sequence[Sample]) -> bool:
    """Return whether these are multiple-choice questions, and not queries. A mix is an error."""
    has_questions = False
    has_queries = False
    for sample in samples:
        if sample.choice:
            has_questions = True
        if sample.labelled:
            has_queries = True

    if has_questions and has_queries:
        raise UserError(
            "The data mixes multiple-choice questions with queries to ground. Give them separately."
        )
    return has_questions


def are_sets(*files: Sequence[Prediction]) -> bool:
    """Return whether any label or answer calls for the scores of sets."""
    has_sets = False
    for prediction in chain.from_iterable(files):
        sample = prediction.sample

        # DiDeMo's spans are no set, but its labellers' opinions of one moment.
        if sample.best_of != 1:
            return False

        predicted_spans = prediction.scored_spans or prediction.stated_spans
        if sample.absent or len(sample.spans) > 1 or len(predicted_spans) > 1:
            has_sets = True
    return has_sets


def summarize(predictions: Sequence[Prediction], *, sets: bool = False) -> Scores:
    """Return all the scores. Those of sets come with `sets`, or if labels or answers are sets."""
    sets = sets or are_sets(predictions)
    statuses = Counter(prediction.status for prediction in predictions)
    videos = _videos(predictions)

    return {
        "samples": len(predictions),
        "videos": len(set(videos) - {""}),
        "failed": statuses[Status.FAILED],
        "missing": statuses[Status.MISSING],
        **overall(predictions, sets=sets),
        "by": _scores_by_subset(predictions, sets=sets),
        "misses": _example_misses(predictions),
        "remarks": remarks(predictions),
    }


def overall(predictions: Sequence[Prediction], *, sets: bool) -> OverallScores:
    """Return the scores of all the predictions together."""
    unparsed_count = 0
    wrong_none_count = 0
    has_confidences = False
    for prediction in predictions:
        if prediction.confidences:
            has_confidences = True
        if prediction.status in UNREADABLE_STATUSES:
            unparsed_count += 1
        elif prediction.status == Status.ABSENT and prediction.is_miss:
            wrong_none_count += 1

    scores: dict[str, object] = {"unparsed": unparsed_count, "wrong_none": wrong_none_count}
    columns = _columns(predictions, sets=sets)
    videos = _videos(predictions)
    scores.update(_mean_scores(columns, videos))

    if sets:
        pairs = [prediction.set_pair for prediction in predictions]
        scores.update(set_scores(pairs, by_confidence=has_confidences))

    confidence = confidence_scores(predictions)
    if confidence:
        scores["confidence"] = confidence
    return cast(OverallScores, scores)


def difference(
    first: Sequence[Prediction], second: Sequence[Prediction], *, sets: bool
) -> MeanScores:
    """Return the second model's means minus the first's, on the same samples."""
    first_columns = _columns(first, sets=sets)
    second_columns = _columns(second, sets=sets)

    # Subtracting sample by sample pairs the intervals: each resample has the same videos for both.
    changes = {}
    for name in first_columns:
        changes[name] = second_columns[name] - first_columns[name]
    return _mean_scores(changes, _videos(first))


def _columns(predictions: Sequence[Prediction], *, sets: bool) -> Columns:
    """Return each metric's value for each prediction."""
    scores = []
    samples = []
    for prediction in predictions:
        scores.append(prediction.score)
        samples.append(prediction.sample)

    if asks_questions(samples):
        return {"accuracy": np.array(scores)}

    columns = grounding_columns(scores)
    if sets:
        set_ious = []
        for prediction in predictions:
            predicted, labelled = prediction.set_pair
            set_ious.append(set_iou(predicted, labelled))
        columns["set_iou"] = np.array(set_ious)
    return columns


def _videos(predictions: Sequence[Prediction]) -> np.ndarray:
    names = [prediction.sample.video for prediction in predictions]

    # An array of strings would pad every name to the length of the longest.
    return np.array(names, dtype=object)


def _mean_scores(columns: Columns, videos: np.ndarray) -> MeanScores:
    scores = {
        **means(columns),
        "intervals": intervals(columns, videos.tolist()),
    }
    return cast(MeanScores, scores)


def _scores_by_subset(
    predictions: Sequence[Prediction], *, sets: bool
) -> dict[str, dict[str, SubsetScores]]:
    """Return the means of each subset, by its aspect and then by its name."""
    columns = _columns(predictions, sets=sets)
    videos = _videos(predictions)

    # Aspects stand in the order in which they appear, and the subsets of each are sorted.
    scores: dict[str, dict[str, SubsetScores]] = {}
    indices_by_subset = defaultdict(list)
    for index, prediction in enumerate(predictions):
        for subset in _subsets_of(prediction.sample):
            scores.setdefault(subset.aspect, {})
            indices_by_subset[subset].append(index)

    for subset, indices in sorted(indices_by_subset.items()):
        subset_columns = {name: values[indices] for name, values in columns.items()}
        mean_scores = _mean_scores(subset_columns, videos[indices])
        aspect_scores = scores[subset.aspect]
        aspect_scores[subset.name] = {"samples": len(indices), **mean_scores}
    return scores


def _subsets_of(sample: Sample) -> Iterator[_Subset]:
    """Yield each subset that the sample counts in."""
    if sample.choice:
        for aspect, category in sample.choice.categories.items():
            yield _Subset(aspect, 0, category)
        return

    if sample.source:
        yield _Subset("source", 0, sample.source)
    if sample.duration is not None:
        yield _length_bin("video_length", sample.duration, _VIDEO_LENGTH_BINS)

    # A query that occurs several times counts once, by the mean length of its spans.
    if sample.spans:
        total_length = sum(span.length for span in sample.spans)
        mean_length = total_length / len(sample.spans)
        yield _length_bin("moment_length", mean_length, _MOMENT_LENGTH_BINS)


def _length_bin(aspect: str, seconds: float, bins: Mapping[str, float]) -> _Subset:
    names = list(bins)
    upper_ends = list(bins.values())

    # Rounding keeps 16.1 - 6.1, which is a little over 10, in the bin up to 10.
    rank = bisect_left(upper_ends, round(seconds, 6))
    return _Subset(aspect, rank, names[rank])


def _example_misses(predictions: Sequence[Prediction]) -> list[Miss]:
    """Return the first few misses of each status."""
    status_counts: Counter[Status] = Counter()
    examples = []
    for prediction in predictions:
        if not prediction.is_miss:
            continue
        status_counts[prediction.status] += 1
        if status_counts[prediction.status] > _EXAMPLES_PER_STATUS:
            continue

        # Another tool's file can hold anything under these two names.
        detail = str(prediction.error or prediction.text or "")
        example = Miss(
            status=str(prediction.status),
            video=prediction.sample.video,
            query=prediction.sample.query,
            detail=detail[:_MAX_DETAIL_LENGTH],
        )
        examples.append(example)
    return examples
