"""`score` compares files of predictions with their labels, and with each other."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from video_opd.data.filters import duplicate_rows, merge_rows
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    describe_data,
    read_each_file,
)
from video_opd.data.samples import Sample
from video_opd.evaluation.formats import PredictionFile, read_predictions
from video_opd.evaluation.matching import NUMBERED_FORMATS, match_predictions
from video_opd.evaluation.records import ScoreComparison, Scores
from video_opd.evaluation.summary import are_sets, difference, summarize
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def score(
    paths: Sequence[Path],
    data: DataSource | None = None,
    *,
    join_rows: bool | None = None,
    columns: ColumnNames = None,
) -> Scores | ScoreComparison:
    """Return one file's scores; or for two, `first`, `second` and their `difference`.

    The labels are those of `data`, or else those that the files hold themselves.
    """
    files = [read_predictions(path, columns) for path in paths]
    for path, file in zip(paths, files, strict=True):
        _report_faults(path, file, has_data=bool(data))

    samples = _samples_of_data(data, columns) if data else _samples_of_files(paths, files)
    should_join = join_rows
    if join_rows is None and data:
        should_join = _joins_by_default(samples, files)
    if should_join:
        samples = merge_rows(samples)
        files = _with_joined_rows(files, is_asked_for=bool(join_rows))

    # This only raises or warns. Unlabelled samples stay until they are matched, since they count
    # in the numbering and may have predictions of their own.
    if data:
        scorable_samples(samples, data)

    predictions_by_file = []
    for path, file in zip(paths, files, strict=True):
        predictions_by_file.append(_prediction_for_each_sample(path, file, samples))

    # If either file calls for the scores of sets, both get them, so that they can be compared.
    sets = are_sets(*predictions_by_file)
    scores = []
    for path, file, predictions in zip(paths, files, predictions_by_file, strict=True):
        scores.append(_score_file(path, file, predictions, sets=sets))

    if len(scores) == 1:
        return scores[0]

    first_predictions = predictions_by_file[0]
    second_predictions = predictions_by_file[1]
    change = difference(first_predictions, second_predictions, sets=sets)
    return ScoreComparison(first=scores[0], second=scores[1], difference=change)


def scorable_samples(samples: Sequence[Sample], files: DataSource) -> list[Sample]:
    """Return the samples that count in a score. Warn of the others, and raise if there is none."""
    data_name = describe_data(files)

    kept = []
    has_labels = False
    for sample in samples:
        if not sample.scorable:
            continue
        kept.append(sample)
        if sample.labelled or sample.choice:
            has_labels = True

    # Samples with a broken label are kept too, but those alone are nothing to score against.
    if not has_labels:
        raise UserError(
            f"{data_name} has no labels to score against. "
            "Add start and end, or see `video-opd check`."
        )

    left_out_count = len(samples) - len(kept)
    if left_out_count:
        log.warning("Leaving out %d samples of %s that have no label.", left_out_count, data_name)
    return kept


def _report_faults(path: Path, file: PredictionFile, *, has_data: bool) -> None:
    """Warn of a file's unreadable records, or raise if they would go unnoticed in the score."""
    if not file.faults:
        return

    # Only the data can tell which samples those records were for, and count them as missing.
    if not (has_data and file.predictions):
        raise UserError(
            f"{path}, {file.faults[0]}. Fix it; with --data, a few such count as misses."
        )
    log.warning(
        "%d records of %s cannot be read, such as %s.", len(file.faults), path, file.faults[0]
    )


def _samples_of_data(data: DataSource, columns: ColumnNames) -> list[Sample]:
    samples: list[Sample] = []
    for annotations in read_each_file(data, ReaderOptions(columns)):
        samples += annotations.samples
    return samples


def _samples_of_files(paths: Sequence[Path], files: Sequence[PredictionFile]) -> list[Sample]:
    """Return the samples of every file with labels, so that what one lacks counts against it."""
    samples: list[Sample] = []
    for file in files:
        if not file.labelled:
            continue

        # A prediction that matches an earlier file's sample brings no new one.
        matched = set(match_predictions(file, samples))
        for prediction in file.predictions:
            if prediction not in matched:
                samples.append(prediction.sample)

    if not samples:
        raise UserError(f"{paths[0]} holds no labels. Give the annotation file with --data.")
    return samples


def _joins_by_default(samples: Sequence[Sample], files: Sequence[PredictionFile]) -> bool:
    """Return whether the rows of one video and query are joined when the user does not say."""
    if any(sample.published for sample in samples):
        return False

    # Joining would change the numbers by which these formats name their samples.
    return not any(file.format in NUMBERED_FORMATS for file in files)


def _with_joined_rows(
    files: Sequence[PredictionFile], *, is_asked_for: bool
) -> list[PredictionFile]:
    """Return the files with their rows joined as the samples' are."""
    joined_files = []
    for file in files:
        # Each row of our own format is a whole answer already.
        if is_asked_for or file.format != "video-opd":
            file = replace(file, predictions=_join_predictions(file.predictions))
        joined_files.append(file)
    return joined_files


def _join_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Make one set of the predictions for a video and query, as in a table with a row per span."""
    # Samples cannot be hashed, so their predictions are kept by their identity.
    unjoined = {id(prediction.sample): prediction for prediction in predictions}

    joined = []
    for rows in duplicate_rows(prediction.sample for prediction in predictions):
        (sample,) = merge_rows(rows)
        last_prediction = unjoined[id(rows[-1])]

        spans: list[Span] = []
        for row in rows:
            spans += unjoined.pop(id(row)).spans

        if spans:
            distinct_spans = list(dict.fromkeys(spans))
            joined.append(Prediction.from_spans(sample, distinct_spans))
        else:
            # The last row tells whether the answer was "none" or could not be read.
            joined.append(replace(last_prediction, sample=sample))
    return [*unjoined.values(), *joined]


def _prediction_for_each_sample(
    path: Path, file: PredictionFile, samples: Sequence[Sample]
) -> list[Prediction]:
    """Return a prediction for each sample that counts, and warn of the file's other predictions."""
    matches = match_predictions(file, samples)

    # One prediction can serve several samples, so they are counted as a set.
    matched_count = len(set(matches) - {None})
    if not matched_count:
        raise UserError(
            f"No prediction in {path} is for one of these samples. "
            "Is --data the right file and split?"
        )

    unmatched_count = len(file.predictions) - matched_count
    if unmatched_count:
        message = "%d predictions in %s are repeats or for none of the samples, and do not count."
        if file.format == "table":
            message += " For a row a span, give --join-rows."
        log.warning(message, unmatched_count, path)

    predictions = []
    for sample, prediction in zip(samples, matches, strict=True):
        if sample.scorable:
            predictions.append(_with_sample(prediction, sample))
    return predictions


def _with_sample(prediction: Prediction | None, sample: Sample) -> Prediction:
    """Return a file's prediction as one about the labelled sample that it was matched with."""
    if prediction is None:
        return Prediction(sample, Status.MISSING)

    # The file did not hold the options, so its answer was read as a span and is read again.
    if sample.choice and not prediction.sample.choice:
        return Prediction.from_text(sample, prediction.text or "")

    if sample.duration is None and prediction.sample.duration:
        sample = replace(sample, duration=prediction.sample.duration)
    return replace(prediction, sample=sample)


def _score_file(
    path: Path, file: PredictionFile, predictions: Sequence[Prediction], *, sets: bool
) -> Scores:
    """Return one file's scores, and log their remarks."""
    scores = summarize(predictions, sets=sets)

    # An annotation file looks just like a table of predictions, and would score 100.
    if not file.labelled and _all_equal_their_labels(predictions):
        scores["remarks"].append("Every prediction is exactly its label. Are these the labels?")

    for remark in scores["remarks"]:
        log.warning("%s: %s", path, remark)
    return cast(Scores, {"format": file.format, **scores})


def _all_equal_their_labels(predictions: Sequence[Prediction]) -> bool:
    for prediction in predictions:
        label = prediction.sample.spans
        if not label or tuple(prediction.spans) != label:
            return False
    return True
