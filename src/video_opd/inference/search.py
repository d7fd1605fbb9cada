"""Searching one long video: running its scan, and making a prediction of each query's spans."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace

from video_opd.data.samples import Sample
from video_opd.inference.checks import Check
from video_opd.inference.model_set import ModelSet
from video_opd.inference.order import event_to_search, is_about_order, with_order_applied
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.single_span_scan import SingleSpanScan
from video_opd.inference.sliding_windows import Scan
from video_opd.inference.window_results import WindowLog, unread_footage
from video_opd.utils.progress import progress
from video_opd.video.decoding import open_clip, warn_of_damage


def search(
    models: ModelSet,
    samples: Sequence[Sample],
    window_seconds: float,
    checks: Collection[Check],
    window_log: WindowLog | None = None,
    *,
    single_span: bool = False,
) -> list[Prediction]:
    """Return every occurrence of each query in one video, or with `single_span` only the best.

    With a log, a stopped search resumes.
    """
    indices_by_scan = defaultdict(list)
    for index, sample in enumerate(samples):
        happens_once = single_span and not is_about_order(sample.query)
        indices_by_scan[SingleSpanScan if happens_once else Scan].append(index)

    predictions: dict[int, Prediction] = {}
    for scan_type, indices in indices_by_scan.items():
        own_samples = [samples[index] for index in indices]
        results = _run_scan(scan_type, models, own_samples, window_seconds, checks, window_log)
        predictions.update(zip(indices, results, strict=True))
    return [predictions[index] for index in range(len(samples))]


def _run_scan(
    scan_type: type[Scan],
    models: ModelSet,
    samples: Sequence[Sample],
    window_seconds: float,
    checks: Collection[Check],
    window_log: WindowLog | None,
) -> list[Prediction]:
    finished = window_log.load(samples) if window_log else []
    events = [replace(sample, query=event_to_search(sample.query)) for sample in samples]

    with closing(open_clip(samples[0].clip_ref)) as reader:
        scan = scan_type(models, events, reader, window_seconds, checks, finished)
        finished_count = len(finished)
        with progress("Searching", len(scan.window_starts), finished_count) as advance:
            for index, result in enumerate(scan.scan_remaining_windows(), finished_count):
                if window_log:
                    window_log.save(samples, index, result)
                advance(samples[0].video)
    warn_of_damage(reader)

    unread = unread_footage(scan.results)
    predictions = []
    for query_index, sample in enumerate(samples):
        occurrences = scan.occurrences_of(query_index)
        prediction = Prediction.from_search(sample, occurrences, reader.duration)
        prediction = prediction.on_footage(unread, reader.remarks)
        prediction = with_order_applied(prediction)

        # A window whose answer could not be read has not denied the event.
        if prediction.status == Status.ABSENT and prediction.confidence:
            readable_share = scan.readable_share(query_index)
            prediction = replace(prediction, confidence=round(readable_share, 3))
        predictions.append(prediction)
    return predictions
