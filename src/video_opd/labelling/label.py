"""`label`: training data from unlabelled videos, and a second opinion on existing labels."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from video_opd.backends.vllm import open_model_files
from video_opd.config.inputs import InputSpec
from video_opd.data.failures import FailureTracker
from video_opd.data.filters import is_unsure
from video_opd.data.samples import BY_MODEL, MIN_CONFIDENCE, Sample, group_by_video
from video_opd.data.windows import tile_windows
from video_opd.data.writers.exports import unread_footage
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.nodes import (
    require_same_data,
    require_same_settings,
    require_shared_folder,
)
from video_opd.distributed.rank0 import on_rank0, rank0_context
from video_opd.distributed.videos import shared_durations
from video_opd.grounding.prompts import DESCRIBE
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction
from video_opd.inference.predictor import search_window
from video_opd.inference.same_model import require_same_model
from video_opd.labelling.label_outputs import Label, LabelFiles, LabelReport
from video_opd.labelling.label_request import LabelRequest
from video_opd.labelling.prediction_job import PredictionJob
from video_opd.storage.journal import Journal
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def run_labelling(model: str, request: LabelRequest) -> LabelReport:
    """Write a model's labels, least sure first, and return what became of the samples."""
    options = request.options
    files = open_model_files(model, options.model, options.served)
    journal = Journal(request.out)

    device = pick_device(options.model.runtime.device)
    with world.process_group(device):
        samples = request.samples
        require_same_settings(options, out=request.out)
        require_same_data(samples)
        require_same_model(files, options.model.runtime)

        # A model describes only what it sees in one pass, so long videos are cut into windows.
        if request.describes:
            samples = windows_to_describe(samples, files.spec)
        failures = FailureTracker(group_by_video(samples))
        outputs = LabelFiles(request.out, samples)

        # Taking the lock refuses an output that is an input or the user's own, before any work.
        with rank0_context(journal.locked(outputs.paths, request.input_files)):
            require_shared_folder(request.out.parent)

            # The job keeps every span, so that an unsure answer is not taken for "none".
            without_threshold = options.with_changes(min_confidence=0)
            job = PredictionJob(files, without_threshold, failures, journal)
            if request.describes:
                predictions = _describe_and_find(job, samples, model)
            else:
                predictions = job.predict(samples)

            labelled_by = BY_MODEL + files.short_name
            threshold = options.confidence_options.threshold
            labels = []
            for prediction in predictions:
                answer = _without_noise(prediction, threshold)
                labels.append(Label.of(answer, labelled_by, sets=files.spec.sets))

            texts = outputs.texts(labels, request.faulty)
            on_rank0(journal.write)(texts)

            report = _report(labels, request.faulty, outputs, failures)
            on_rank0(_warn_of_gaps)(report)
    return report


def windows_to_describe(videos: Sequence[Sample], spec: InputSpec) -> list[Sample]:
    """Return samples that ask for a description of each video, or of each window of a long one."""
    duration_of_clip = shared_durations(videos)

    samples = []
    for video in videos:
        # An unreadable video has no duration. It stays as one sample, which fails in its turn.
        duration = duration_of_clip.get(video.clip_id, 0.0)
        windows = tile_windows(duration, search_window(spec, duration))
        if len(windows) > 1:
            for window in windows:
                samples.append(replace(video, query=DESCRIBE, clip=window))
        else:
            samples.append(replace(video, query=DESCRIBE))
    return samples


def _describe_and_find(
    job: PredictionJob, samples: Sequence[Sample], model: str
) -> list[Prediction]:
    """Return a prediction for each query that the model writes, or raise if it writes none."""
    predictions = job.describe_and_predict(samples)
    if not predictions:
        raise UserError(
            f"{model} wrote no query for any video. "
            "Give --queries or --data, or a --describe-prompt that it follows."
        )

    # A model that does not find what it has just described is wrong one way or the other.
    for index, prediction in enumerate(predictions):
        if not prediction.spans:
            predictions[index] = replace(prediction, confidence=0.0)
    return predictions


def _without_noise(prediction: Prediction, threshold: float | None) -> Prediction:
    """Return a search's result without its weak spans. If all are weak, the best one stays."""
    if not (prediction.searched and prediction.spans):
        return prediction

    sure = prediction.above_threshold(threshold)
    if sure.spans:
        return sure

    # With its low confidence, the guess is kept out of training and comes first in a review.
    best = max(prediction.scored_spans, key=lambda span: span.confidence or 0.0)
    return replace(prediction, scored_spans=[best], confidence=best.confidence)


def _report(
    labels: Sequence[Label], faulty: Sequence[Sample], outputs: LabelFiles, failures: FailureTracker
) -> LabelReport:
    """Return how many labels were written, and which of the existing ones the model doubts."""
    videos = {label.sample.path or label.sample.video_name for label in labels}
    faulty_left_out = sum(not outputs.holds(sample) for sample in faulty)

    report = LabelReport(
        out=outputs.display_name,
        videos=len(videos),
        samples=0,
        labelled=0,
        absent=0,
        unsure=0,
        faulty=len(faulty),
        left_out=faulty_left_out,
        contradicted=[],
        bad_videos=failures.reasons,
    )
    if outputs.setup:
        report["setup"] = str(outputs.setup)

    unread = _unread_by_video(labels)
    if unread:
        report["unread"] = unread

    for label in labels:
        if label.is_contradicted:
            report["contradicted"].append(label.to_contradiction())

        # The counts describe the output, so a label that its format cannot hold is in none.
        if not outputs.holds(label.sample):
            report["left_out"] += 1
            continue
        report["samples"] += 1
        if label.is_new:
            report["labelled"] += 1
        if label.is_new and label.sample.absent:
            report["absent"] += 1
        if is_unsure(label.sample, MIN_CONFIDENCE):
            report["unsure"] += 1
    return report


def _unread_by_video(labels: Sequence[Label]) -> dict[str, list[Span]]:
    samples_by_video = defaultdict(list)
    for label in labels:
        sample = label.sample
        if sample.unread:
            samples_by_video[sample.video_name].append(sample)
    return {video: unread_footage(samples) for video, samples in samples_by_video.items()}


def _warn_of_gaps(report: LabelReport) -> None:
    """Log what the output lacks, or holds without a label."""
    if report["faulty"]:
        log.warning(
            "%d rows of --data are faulty, and were not put to the model. "
            "`video-opd check` lists them.",
            report["faulty"],
        )
    if report["left_out"]:
        log.warning(
            "A timeline cannot hold the %d samples that are faulty or have no video. "
            "A .csv file can.",
            report["left_out"],
        )
