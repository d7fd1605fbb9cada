"""`evaluate`: a model's greedy answers to labelled samples, and their scores."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from video_opd.backends.vllm import ServedFiles, open_model_files
from video_opd.config.settings import InMemory, model_name, warn_of_unused
from video_opd.data.filters import WINDOW_SLACK, apply_row_options
from video_opd.data.loading import FailureTracker, measure_durations
from video_opd.data.readers import DataSource, annotation_files, describe_data, load_samples
from video_opd.data.samples import Sample, group_by_video, samples_digest
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device, pick_dtype
from video_opd.distributed.videos import attach_fingerprints
from video_opd.evaluation.config import EvalOptions
from video_opd.evaluation.folder import Answers, EvalFolder, has_legacy_inputs, stored_protocol
from video_opd.evaluation.predictions import Prediction
from video_opd.evaluation.score import scorable
from video_opd.evaluation.summary import asks_questions, summarize
from video_opd.grounding.choices import CHOICE_PROMPT
from video_opd.inference.grounder import Grounder
from video_opd.inference.model_set import load_model
from video_opd.inference.predictor import Finder, Found
from video_opd.models.files import ModelFiles
from video_opd.storage.overwrite import PathLike
from video_opd.storage.schemas import SCORES
from video_opd.storage.signatures import Fingerprints
from video_opd.utils.errors import UserError, VideoError
from video_opd.utils.files import lock_dir
from video_opd.version import ANSWERS_AS_IN, VERSION

log = logging.getLogger(__name__)


def evaluate(
    model: Any,
    data: DataSource,
    videos: PathLike | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Returns the scores, in percent. With `out`, it also writes them and the predictions there, and a
    second call goes on from where the first stopped. A `Grounder` as the model brings its settings."""
    loaded = model if isinstance(model, Grounder) else None
    options = EvalOptions(**(loaded._settings if loaded else {}) | settings)
    warn_of_unused(options.unused_settings(), "in this evaluation")
    data = InMemory.of(data) if InMemory.holds(data) else data
    with world.process_group(pick_device(options.model.runtime.device)):
        return _evaluate(
            model_name(model),
            loaded,
            data,
            videos,
            Path(out).expanduser() if out else None,
            options,
        )


def _evaluate(
    model: str,
    loaded: Grounder | None,
    data: DataSource,
    videos: PathLike | None,
    out: Path | None,
    options: EvalOptions,
) -> dict[str, Any]:
    stored = world.run_on_rank0_and_broadcast(stored_protocol, out) if out else {}
    samples = _samples(data, videos, options, stored)
    if asks_questions(samples):
        warn_of_unused(
            options.changed("window confidence min_confidence"), "for multiple-choice questions"
        )
        changes = {"window": None, "confidence": "none", "min_confidence": None}
        # A model's own prompt asks for a span.
        options = options.model_copy(
            update=changes | {"prompt": options.model.inputs.prompt or CHOICE_PROMPT}
        )
    askable = {
        index: s
        for index, s in enumerate(samples)
        if s.video and s.query and (s.labelled or s.choice)
    }
    bad = FailureTracker(group_by_video(askable.values()))
    source = open_model_files(model, options.model, options.served)
    is_open = not source.spec.legacy_inputs and not options.changed(
        "legacy_inputs min_frame_tokens"
    )
    if is_open and has_legacy_inputs(stored, source.hash):
        options = options.model_copy(update={"legacy_inputs": True})
        source = open_model_files(model, options.model, options.served)
    window = _search_window(source, options, samples, stored)
    protocol = _protocol(source, data, samples, options, window)
    found = attach_fingerprints(samples)
    with world.rank0_context(
        _folder(out, protocol, found, [source.name, *annotation_files(data)])
    ) as folder:
        answers = world.run_on_rank0_and_broadcast(lambda: folder.begin(samples) if folder else {})
        for index in answers:  # or a second call would try the bad videos alone, and stop
            bad.record(samples[index], None)
        if answers:
            log.info("%d of %d answers are already in %s.", len(answers), len(askable), out)

        if waiting := {
            index: sample
            for index, sample in askable.items()
            if index not in answers and sample.path
        }:
            is_loaded = loaded and loaded._options.model == options.model
            models = loaded._models if loaded and is_loaded else load_model(source, options.model)
            may_be_absent = bool(window) or any(sample.absent for sample in samples)
            finder = Finder(models, options.sureness.confidence, bool(window), may_be_absent)
            for new in _answer(finder, options, waiting, bad):
                answers |= new
                if folder:
                    folder.add(new)

        predictions = [
            _prediction(sample, answers.get(index), bad) for index, sample in enumerate(samples)
        ]
        scores = SCORES.with_version({**summarize(predictions), "protocol": protocol})
        for remark in scores["remarks"]:
            log.warning("%s", remark)
        if folder:
            folder.finish(predictions, scores)
    return scores


def _samples(
    data: DataSource, videos: PathLike | None, options: EvalOptions, stored: dict[str, Any]
) -> list[Sample]:
    """Return the samples to score. An evaluation that began with a sample for each row resumes so."""
    rows = load_samples(data, videos, options.rows.columns)
    samples = scorable(apply_row_options(rows, options.rows), data)
    if (
        not stored
        or options.rows.join_rows is not None
        or samples_digest(samples) == stored["data_hash"]
    ):
        return samples

    apart = apply_row_options(rows, options.rows.model_copy(update={"join_rows": False}))
    apart = [sample for sample in apart if sample.scorable]
    return apart if samples_digest(apart) == stored["data_hash"] else samples


@contextmanager
def _folder(
    out: Path | None, protocol: dict[str, Any], videos: Fingerprints, inputs: list[PathLike]
) -> Iterator[EvalFolder | None]:
    if out and (out / "config.json").is_file() and any(out.glob("*.safetensors")):
        raise UserError(
            f"{out} is a model's folder, which an evaluation's files would change. Give another --out."
        )
    with lock_dir(out) if out else nullcontext():
        yield EvalFolder(out, protocol, videos, inputs) if out else None


def _answer(
    finder: Finder, options: EvalOptions, samples: dict[int, Sample], bad: FailureTracker
) -> Iterator[Answers]:
    """Yield the answers, video by video."""
    index_of, sureness = {sample.key: index for index, sample in samples.items()}, options.sureness
    for group, found in finder.map_videos(
        "Evaluating", group_by_video(samples.values()), finder.find, bad
    ):
        if not isinstance(found, VideoError):
            kept = (each.kept(sureness.least).surest_first() for each in found)
            yield {index_of[sample.key]: each for sample, each in zip(group, kept, strict=True)}


def _prediction(sample: Sample, found: Found | None, bad: FailureTracker) -> Prediction:
    if found is None:
        reason = (
            f"{sample.where}: {sample.problem}" if sample.problem else bad.reasons.get(sample.video)
        )
        return Prediction(sample, "failed", error=reason)
    sample = replace(sample, duration=sample.duration or found.duration)
    if sample.choice:
        return Prediction.from_answer(sample, found.answer)
    answer, status, spans, confidences, confidence, *_ = found
    return Prediction(sample, status, answer, spans, confidences=confidences, confidence=confidence)


def _search_window(
    model: ModelFiles, options: EvalOptions, samples: Sequence[Sample], stored: dict[str, Any]
) -> float | None:
    """Return the window that was given, or else the model's own if a video is longer than that.

    A model that stores none is scored in a single pass, as the published benchmarks are.
    """
    given = options.model.inputs.window
    if given is not None:
        return given or None
    if not model.own_window or asks_questions(samples):
        return None
    if stored and stored.get("window") in (
        None,
        model.own_window,
    ):  # a resumed evaluation keeps its own
        return stored.get("window")

    longest = max(
        world.run_on_rank0_and_broadcast(measure_durations, samples).values(), default=0.0
    )
    return model.own_window if longest > WINDOW_SLACK * model.own_window else None


def _protocol(
    model: ModelFiles,
    data: DataSource,
    samples: Sequence[Sample],
    options: EvalOptions,
    window: float | None,
) -> dict[str, Any]:
    """What a score depends on. The same model gives very different figures under other settings."""
    dtype = pick_dtype(options.model.runtime.dtype, pick_device(options.model.runtime.device))
    return {
        "model": model.name,
        "model_hash": model.hash,
        "data": describe_data(data),
        "data_hash": samples_digest(samples),
        **model.spec.cache_settings(),
        "window": window,
        **options.sureness.model_dump(),
        "dtype": "served" if isinstance(model, ServedFiles) else str(dtype).removeprefix("torch."),
        "answers_as_in": ANSWERS_AS_IN,
        "versions": {"video-opd": VERSION}
        | {name: version(name) for name in ("transformers", "torch", "av")},
    }
