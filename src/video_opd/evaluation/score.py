"""`score`: prediction files against their labels, and against each other."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from video_opd.data.filters import duplicate_rows, merge_rows
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    describe_data,
    read_each_file,
)
from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of, video_id
from video_opd.evaluation.formats import PredictionFile, read_predictions
from video_opd.evaluation.summary import are_sets, difference, summarize
from video_opd.inference.prediction import Prediction, Status
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_NUMBERED_FORMATS = ("moment-detr", "timechat")


def score(
    paths: Sequence[Path],
    data: DataSource | None = None,
    join_rows: bool | None = None,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """One file's scores; or for two, `first`, `second` and their `difference`."""
    files = [read_predictions(path, columns) for path in paths]
    for path, file in zip(paths, files, strict=True):
        if file.faults and not (
            data and file.predictions
        ):  # with the data, the samples that they leave out count as missing
            raise UserError(
                f"{path}, {file.faults[0]}. Mend it; with --data, a few such count as misses."
            )
        if file.faults:
            log.warning(
                "%d records of %s cannot be read, such as %s.",
                len(file.faults),
                path,
                file.faults[0],
            )
    samples = (
        [s for part in read_each_file(data, ReaderOptions(columns)) for s in part.samples]
        if data
        else _own_samples(paths, files)
    )
    if join_rows:
        samples, files = merge_rows(samples), list(map(_with_joined_rows, files))
    elif join_rows is None and data and _are_occurrences(samples, files):
        samples = merge_rows(samples)
        # Each row of our own format is a whole answer already.
        files = [file if file.format == "video-opd" else _with_joined_rows(file) for file in files]
    if data:
        scorable(samples, data)
    matched = [_matched(path, file, samples) for path, file in zip(paths, files, strict=True)]
    sets = are_sets(*matched)
    results = [
        {"format": file.format, **summarize(each, sets)}
        for file, each in zip(files, matched, strict=True)
    ]
    for path, file, each, result in zip(paths, files, matched, results, strict=True):
        if not file.labelled and all(tuple(p.spans) == p.sample.spans != () for p in each):
            result["remarks"].append("Every prediction is exactly its label. Are these the labels?")
        for remark in result["remarks"]:
            log.warning("%s: %s", path, remark)
    if len(results) == 1:
        return results[0]
    return {
        "first": results[0],
        "second": results[1],
        "difference": difference(matched[0], matched[1], sets=sets),
    }


def scorable(samples: Sequence[Sample], files: DataSource) -> list[Sample]:
    data = describe_data(files)
    kept = [sample for sample in samples if sample.scorable]
    if not any(sample.labelled or sample.choice for sample in kept):
        raise UserError(
            f"{data} has no labels to score against. Add start and end, or see `video-opd check`."
        )
    if len(kept) < len(samples):
        log.warning(
            "Leaving out %d samples of %s that have no label.", len(samples) - len(kept), data
        )
    return kept


def _are_occurrences(samples: Sequence[Sample], files: Sequence[PredictionFile]) -> bool:
    """Return whether rows of one video and query are joined by default."""
    if any(sample.published for sample in samples):
        return False
    # These formats name a sample by its number, which joining would change.
    return not any(file.format in _NUMBERED_FORMATS for file in files)


def _with_joined_rows(file: PredictionFile) -> PredictionFile:
    return file._replace(predictions=_joined(file.predictions))


def _joined(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Rows of one video and query as one set, such as a table with a row for each span."""
    of, alike = (
        {id(p.sample): p for p in predictions},
        duplicate_rows(p.sample for p in predictions),
    )
    whole = []
    for rows in alike:
        parts = [of.pop(id(sample)) for sample in rows]
        spans = list(dict.fromkeys(span for part in parts for span in part.spans))
        (sample,) = merge_rows(rows)
        whole.append(
            Prediction.from_spans(sample, spans) if spans else replace(parts[-1], sample=sample)
        )
    return [*of.values(), *whole]


def _own_samples(paths: Sequence[Path], files: Sequence[PredictionFile]) -> list[Sample]:
    """Every sample that either file has a label for, so that what one lacks counts against it."""
    samples: list[Sample] = []
    for file in files:
        if file.labelled:
            known = set(_match(file, samples))
            samples += [
                prediction.sample for prediction in file.predictions if prediction not in known
            ]
    if not samples:
        raise UserError(f"{paths[0]} holds no labels. Give the annotation file with --data.")
    return samples


def _matched(path: Path, file: PredictionFile, samples: Sequence[Sample]) -> list[Prediction]:
    found = _match(file, samples)
    used = set(found) - {None}
    if not used:
        raise UserError(
            f"No prediction in {path} is for one of these samples. Is --data the right file and split?"
        )
    if spare := len(file.predictions) - len(used):
        harm = "%d predictions in %s are repeats or for none of the samples, and do not count."
        log.warning(
            harm + " For a row a span, give --join-rows." * (file.format == "table"), spare, path
        )
    return [_about(sample, p) for sample, p in zip(samples, found, strict=True) if sample.scorable]


def _about(sample: Sample, prediction: Prediction | None) -> Prediction:
    if prediction is None:
        return Prediction(sample, Status.MISSING)
    if sample.choice and not prediction.sample.choice:  # only now are the options known
        return Prediction.from_text(sample, prediction.text or "")
    if sample.duration is None and prediction.sample.duration:
        sample = replace(sample, duration=prediction.sample.duration)
    return replace(prediction, sample=sample)


def _match(file: PredictionFile, samples: Sequence[Sample]) -> list[Prediction | None]:
    """The prediction for each sample: by number where the format has one, else by video and query."""
    if file.format in _NUMBERED_FORMATS:
        by_id = {prediction.sample.id: prediction for prediction in file.predictions}
        ids = [
            str(index) if file.format == "timechat" else sample.id
            for index, sample in enumerate(samples)
        ]
        found = [by_id.get(number) for number in ids]
        pairs = [
            (p.sample, sample)
            for p, sample in zip(found, samples, strict=True)
            if p and sample.query
        ]
        if pairs and all(
            _words(a.query) in ("", _words(b.query)) and _id(a) in ("", _id(b)) for a, b in pairs
        ):
            return found
    found, taken = [None] * len(samples), set[Prediction]()
    for key in (key for key in _KEYS if not all(found)):
        waiting = _Waiting(
            (prediction for prediction in file.predictions if prediction not in taken), key
        )
        for index in reversed(
            range(len(samples))
        ):  # from the end, so that a retry counts and not the first try
            sample = samples[index]
            if not found[index] and (prediction := waiting.latest(sample)):
                found[index] = prediction
                taken.add(prediction)
                # TimeLens's format has one entry for samples that are alike in video, query and label.
                if not (file.format == "timelens" and prediction.sample.spans == sample.spans[:1]):
                    waiting.used.add(prediction)
    return found


class _Waiting:
    """Predictions by a key. What one tells of its sample must not be contradicted: its clip, and its video's folders
    as far as both name any. They are filed by those too, so that none is looked at twice."""

    def __init__(self, predictions: Iterable[Prediction], key: Callable[[Sample], object]) -> None:
        self._key, self.used = key, set[Prediction]()
        self._queues: dict[object, list[tuple[int, Prediction]]] = defaultdict(list)
        for entry in enumerate(predictions):
            describe_data = entry[1].sample
            its, folders = (
                (key(describe_data), describe_data.clip),
                tuple(folders_of(describe_data.video)),
            )
            for depth in range(len(folders) + 1):
                self._queues[its, folders[:depth], depth == len(folders)].append(entry)

    def latest(self, sample: Sample) -> Prediction | None:
        key, folders, heads = self._key(sample), tuple(folders_of(sample.video)), []
        fitting = [
            (folders, False),
            *((folders[:depth], True) for depth in range(len(folders) + 1)),
        ]
        for queue in (
            self._queues.get(((key, clip), *fit), [])
            for clip in {None, sample.clip}
            for fit in fitting
        ):
            while queue and queue[-1][1] in self.used:
                queue.pop()
            heads += queue[-1:]
        return max(heads, key=lambda entry: entry[0])[1] if heads else None


_KEYS: list[Callable[[Sample], object]] = [  # from the surest to the loosest
    lambda s: (s.video, s.query, s.clip, s.id, s.spans, s.choice and s.choice.options),
    lambda s: (s.video, s.query, s.clip, s.id),
    lambda s: (_id(s), _words(s.query), s.spans[:1]) if s.spans else (s.video, s.query),
    lambda s: (s.video, s.query),
    lambda s: (_id(s), _words(s.query)),
]


def _id(sample: Sample) -> str:
    return video_id(sample.video).removeprefix("v_")


def _words(query: str) -> str:
    """Tools differ in what they do to case, spaces and full stops."""
    return re.sub(r"\W+", "", query.lower())
