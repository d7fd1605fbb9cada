"""`evaluate` has a model answer labelled samples greedily, and scores its answers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from video_opd.backends.vllm import open_model_files
from video_opd.config.model import EvalOptions
from video_opd.config.settings import warn_of_unused
from video_opd.data.failures import FailureTracker
from video_opd.data.filters import apply_row_options
from video_opd.data.readers import DataSource, annotation_files
from video_opd.data.samples import Sample, group_by_video, samples_digest
from video_opd.data.windows import WINDOW_SLACK
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.nodes import (
    require_same_data,
    require_same_settings,
    require_shared_folder,
)
from video_opd.distributed.videos import attach_fingerprints, shared_durations
from video_opd.evaluation.folder import EvalFolder
from video_opd.evaluation.protocol import make_protocol
from video_opd.evaluation.records import EvalProtocol, Scores
from video_opd.evaluation.score import scorable_samples
from video_opd.evaluation.summary import asks_questions, summarize
from video_opd.grounding.choices import CHOICE_PROMPT
from video_opd.inference.grounder import Grounder
from video_opd.inference.model_set import load_model
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.predictor import Predictor, choose_checks
from video_opd.inference.runner import VideoResult, run_over_videos
from video_opd.inference.same_model import require_same_model
from video_opd.models.files import ModelFiles
from video_opd.storage.schemas import SCORES
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalJob:
    """What `evaluate` was asked to do, with its data read."""

    model: str
    data: DataSource
    rows: list[Sample]  # as the data has them
    options: EvalOptions
    out: Path | None = None
    grounder: Grounder | None = None  # which has the model loaded already


def run_evaluation(job: EvalJob) -> Scores:
    """Return the scores, and write them with the predictions if the job has a folder."""
    device = pick_device(job.options.model.runtime.device)
    with world.process_group(device):
        require_same_settings(job.options, out=job.out)
        require_same_data(job.rows)

        folder = EvalFolder(job.out) if job.out else None
        stored_protocol = folder.stored_protocol() if folder else None

        samples = _samples_to_score(job, stored_protocol)
        options = _for_questions(job.options) if asks_questions(samples) else job.options

        # This comes before the model is opened, so that a wrong --videos fails at once.
        askable = [sample for sample in samples if _can_be_asked(sample)]
        failures = FailureTracker(group_by_video(askable))

        # These read the model's configuration and the videos' hashes, and load no weights.
        profile = folder.stored_profile() if folder else None
        files = open_model_files(job.model, options.model, options.served, profile)
        require_same_model(files, options.model.runtime)
        window = _search_window(files, options, samples, stored_protocol)
        protocol = make_protocol(files, job.data, samples, options, window)
        fingerprints = attach_fingerprints(samples)

        # The runner calls this only if an answer is missing, so a finished job loads no weights.
        def make_predictor() -> Predictor:
            return _load_predictor(job, files, options, samples, window)

        with folder.locked() if folder else nullcontext():
            # Without a folder nothing is stored, and a stopped evaluation starts again.
            cache = None
            if folder:
                require_shared_folder(folder.path)
                inputs = [Path(files.name), *annotation_files(job.data)]
                folder.begin(protocol, samples, fingerprints, inputs)
                cache = folder.cache()

            videos = run_over_videos("Evaluating", askable, make_predictor, failures, cache)
            threshold = options.confidence_options.threshold
            # A search's one best span is a guess like that of a single pass, and is scored as one.
            all_occur = not any(sample.absent for sample in samples)
            if threshold is None and files.spec.single_span and all_occur:
                threshold = 0.0
            predictions = list(_in_order(samples, videos, threshold))

            scores = _score(predictions, protocol)
            if folder:
                folder.finish(predictions, scores)
    return scores


def _load_predictor(
    job: EvalJob,
    files: ModelFiles,
    options: EvalOptions,
    samples: Sequence[Sample],
    window: float | None,
) -> Predictor:
    """Return the predictor, on the job's `Grounder` if that has the model with these settings."""
    if job.grounder and _has_same_inputs(job.grounder, files, options):
        models = job.grounder.models
    else:
        models = load_model(files, options.model)

    # With a threshold the checks decide which spans stay, so they must not depend on the labels.
    confidence = options.confidence_options
    has_absent_labels = any(sample.absent for sample in samples)
    may_answer_none = bool(window or confidence.threshold) or files.spec.sets
    may_be_absent = may_answer_none or has_absent_labels

    checks = choose_checks(models, confidence.confidence, may_be_absent=may_be_absent)
    return Predictor(models, checks, searches=bool(window))


def _has_same_inputs(grounder: Grounder, files: ModelFiles, options: EvalOptions) -> bool:
    """Return whether the grounder's model is loaded as this evaluation would load it."""
    if grounder.options.model != options.model:
        return False

    # A resumed evaluation may have other inputs than the same settings give today.
    loaded_files = grounder.models.student.files
    return loaded_files.spec == files.spec


def _samples_to_score(job: EvalJob, stored_protocol: JsonObject | None) -> list[Sample]:
    """Return the samples. An evaluation that began with a sample for each row resumes that way."""
    row_options = job.options.rows
    samples = scorable_samples(apply_row_options(job.rows, row_options), job.data)
    if not stored_protocol or row_options.join_rows is not None:
        return samples
    if samples_digest(samples) == stored_protocol["data_hash"]:
        return samples

    # The protocol does not record --join-rows, but its hash of the samples shows it.
    without_joining = row_options.with_changes(join_rows=False)
    unjoined = apply_row_options(job.rows, without_joining)
    unjoined = [sample for sample in unjoined if sample.scorable]
    if samples_digest(unjoined) == stored_protocol["data_hash"]:
        return unjoined
    return samples


def _can_be_asked(sample: Sample) -> bool:
    """Return whether a model is given the sample. Any other counts as failed."""
    return bool(sample.video and sample.query and (sample.labelled or sample.choice))


def _for_questions(options: EvalOptions) -> EvalOptions:
    """Return the options for multiple-choice questions, which have no spans and no search."""
    unused = options.non_default("window", "confidence", "min_confidence")
    warn_of_unused(unused, "for multiple-choice questions")

    # A model's own prompt asks for a span.
    prompt = options.model.inputs.prompt or CHOICE_PROMPT
    return options.with_changes(window=None, confidence="none", min_confidence=None, prompt=prompt)


def _search_window(
    model: ModelFiles,
    options: EvalOptions,
    samples: Sequence[Sample],
    stored_protocol: JsonObject | None,
) -> float | None:
    """Return the window that was given, or else the model's own if a video is longer than that.

    A model that stores none is scored in a single pass, as the published benchmarks are.
    """
    window_override = options.model.inputs.window
    if window_override is not None:
        return window_override or None  # --window 0 asks for a single pass
    if not model.own_window or asks_questions(samples):
        return None

    # A resumed evaluation keeps its choice, even if its one long video has come or gone since.
    if stored_protocol:
        stored_window = stored_protocol.get("window")
        if stored_window in (None, model.own_window):
            return stored_window

    durations = shared_durations(samples)
    longest = max(durations.values(), default=0.0)
    if longest > WINDOW_SLACK * model.own_window:
        return model.own_window
    return None


def _in_order(
    samples: Sequence[Sample], videos: Iterable[VideoResult[Prediction]], threshold: float | None
) -> Iterator[Prediction]:
    """Yield each sample's prediction as it is scored, or a failure where it has none."""
    # The runner yields by video, and under torchrun with copies of the samples, so keys link them.
    predictions = {}
    errors: dict[str, str] = {}
    for video in videos:
        for prediction in video.results:
            predictions[prediction.sample.key] = prediction
        if video.error:
            for sample in video.samples:
                errors[sample.key] = str(video.error)

    for sample in samples:
        key = sample.key
        if key in predictions:
            prediction = predictions[key].above_threshold(threshold).ranked()

            # The scores by video length need a duration, which many annotation files leave out.
            with_duration = replace(sample, duration=sample.duration or prediction.duration)
            yield replace(prediction, sample=with_duration)
        elif sample.problem:
            yield Prediction(sample, Status.FAILED, error=f"{sample.location}: {sample.problem}")
        else:
            yield Prediction(sample, Status.FAILED, error=errors.get(key))


def _score(predictions: Sequence[Prediction], protocol: EvalProtocol) -> Scores:
    """Return the scores as scores.json holds them, and log their remarks."""
    scores = summarize(predictions)
    scores["protocol"] = protocol
    for remark in scores["remarks"]:
        log.warning("%s", remark)
    return cast(Scores, SCORES.with_version(scores))
