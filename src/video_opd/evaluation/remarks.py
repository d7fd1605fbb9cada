"""Remarks on predictions whose scores would mislead, such as one span for every query."""

from collections import Counter
from collections.abc import Sequence

from video_opd.data.samples import BY_GUESS, BY_MODEL
from video_opd.inference.prediction import Prediction
from video_opd.utils.errors import quote_names

_MIN_DISTINCT_LABELS = 3  # with fewer, one span for all may simply be right
_MAX_REMARKS_OF_PREDICTIONS = 3


def remarks(predictions: Sequence[Prediction]) -> list[str]:
    """Return the signs that a score does not mean what it seems to."""
    answered = [prediction for prediction in predictions if prediction.scored_spans]
    candidates = [
        _remark_on_constant_span(answered),
        _remark_on_fractions(answered),
        _remark_on_late_spans(answered),
        _remark_on_always_none(predictions),
        _remark_on_unread_footage(predictions),
        *_remarks_of_predictions(predictions),
        _remark_on_labeller(predictions, BY_MODEL, "a model's"),
        _remark_on_labeller(predictions, BY_GUESS, "guesses that a query is absent"),
    ]
    return [remark for remark in candidates if remark]


def _remark_on_constant_span(answered: Sequence[Prediction]) -> str | None:
    # A model that has learnt only the answer's form still scores, since any span meets some labels.
    first_spans = set()
    labels = set()
    for prediction in answered:
        first_spans.add(prediction.spans[0])
        labels.add(prediction.sample.spans)
    if len(first_spans) != 1 or len(labels) < _MIN_DISTINCT_LABELS:
        return None

    start, end = answered[0].spans[0]
    return (
        f"All {len(answered)} spans are {start:g} - {end:g} s, "
        "so this score owes nothing to the video or the query."
    )


def _remark_on_fractions(answered: Sequence[Prediction]) -> str | None:
    """Remark if every answer ends within the first second, and most labels do not."""
    later_label_count = 0
    for prediction in answered:
        if prediction.spans[0].end > 1:
            return None
        label = prediction.sample.spans
        if label and label[0].end > 1:
            later_label_count += 1

    if 2 * later_label_count <= len(answered):
        return None
    return (
        "All spans lie under 1 s, like fractions of the video's length. "
        "Times are scored as seconds."
    )


def _remark_on_late_spans(answered: Sequence[Prediction]) -> str | None:
    """Remark if most answers end well after their video does."""
    timed_count = 0
    late_count = 0
    for prediction in answered:
        duration = prediction.sample.duration
        if not duration:
            continue
        timed_count += 1

        # A model that answers in seconds may overshoot too, by about a tenth and a second.
        if prediction.spans[0].end > 1.1 * duration + 1:
            late_count += 1

    if 2 * late_count <= timed_count:
        return None
    return (
        f"{late_count} of {timed_count} spans lie past the video's end, "
        "like frames, milliseconds or percent. Times are scored as seconds."
    )


def _remark_on_always_none(predictions: Sequence[Prediction]) -> str | None:
    # Always answering none scores 1 on each absent query, and 0 on the others.
    absent_count = sum(prediction.sample.absent for prediction in predictions)
    if not absent_count:
        return None

    total_score = sum(prediction.score for prediction in predictions)
    if total_score > absent_count:
        return None

    always_none_score = 100 * absent_count / len(predictions)
    return (
        f"{absent_count} queries are absent, "
        f"so always answering none would score {always_none_score:.1f}, which is no less."
    )


def _remark_on_unread_footage(predictions: Sequence[Prediction]) -> str | None:
    videos = set()
    for prediction in predictions:
        if prediction.unread:
            videos.add(prediction.sample.video)

    if not videos:
        return None
    return (
        f"Only a part could be read of {quote_names(videos)}, "
        "so a miss there may be the file's fault and not the model's."
    )


def _remarks_of_predictions(predictions: Sequence[Prediction]) -> list[str]:
    """Return the commonest of the predictions' own remarks, such as that a rate is a guess."""
    counts: Counter[str] = Counter()
    for prediction in predictions:
        counts.update(prediction.remarks)

    sentences = []
    for remark, count in counts.most_common(_MAX_REMARKS_OF_PREDICTIONS):
        sentences.append(f"For {count} of the {len(predictions)} predictions: {remark}")
    return sentences


def _remark_on_labeller(
    predictions: Sequence[Prediction], labeller_prefix: str, description: str
) -> str | None:
    """Remark if some labels were made by this kind of labeller, which is no person."""
    count = 0
    for prediction in predictions:
        if prediction.sample.labelled_by.startswith(labeller_prefix):
            count += 1

    if not count:
        return None
    return f"{count} of the {len(predictions)} labels are {description}, and may be wrong."
