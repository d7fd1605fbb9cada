"""`evaluate`: a model's greedy answers to labelled samples, and their scores."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from video_opd.config.model import ModelOptions
from video_opd.config.settings import warn_of_idle
from video_opd.data.annotations import Files, annotation_files, load_samples, named
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample, by_video, digest
from video_opd.devices import pick_device, pick_dtype
from video_opd.distributed import world
from video_opd.distributed.videos import identify
from video_opd.errors import UserError, VideoError
from video_opd.evaluation.folder import Answers, EvalFolder
from video_opd.evaluation.predictions import Prediction
from video_opd.evaluation.score import scorable
from video_opd.evaluation.summary import asks_questions, summarize
from video_opd.files import claimed
from video_opd.formats import SCORES
from video_opd.grounding.choices import CHOICE_PROMPT
from video_opd.identity import Videos
from video_opd.inference.answering import answer
from video_opd.inference.model_set import ModelSet, load_model
from video_opd.inference.video import LoadedVideo
from video_opd.models.source import ModelSource, weights_hash
from video_opd.outputs import PathLike
from video_opd.version import ANSWERS_AS_IN, VERSION

log = logging.getLogger(__name__)


def evaluate(
    model: PathLike, data: Files, videos: PathLike | None = None, out: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Returns the scores, in percent. With `out`, it also writes them and the predictions there, and a
    second call goes on from where the first stopped."""
    options = ModelOptions(**settings)
    warn_of_idle(options.idle_settings() + options.changed("answer_format"), "in this evaluation")
    with world.joined(pick_device(options.runtime.device)):
        return _evaluate(model, data, videos, Path(out).expanduser() if out else None, options)


def _evaluate(
    model: PathLike, data: Files, videos: PathLike | None, out: Path | None, options: ModelOptions
) -> dict[str, Any]:
    samples = scorable(load_samples(data, videos), data)
    if asks_questions(samples) and options.inputs.prompt is None:  # a model's own prompt asks for a span
        options = options.model_copy(update={"prompt": CHOICE_PROMPT})
    askable = {index: s for index, s in enumerate(samples) if s.video and s.query and (s.spans or s.choice)}
    bad = BadVideos(by_video(askable.values()))
    source = ModelSource(os.fspath(model), options)
    protocol = _protocol(source, data, samples, options)
    found = identify(samples)
    with world.held_once(_folder(out, protocol, found, [source.name, *annotation_files(data)])) as folder:
        answers = world.once(lambda: folder.begin(samples) if folder else {})
        for index in answers:  # or a second call would try the bad videos alone, and stop
            bad.record(samples[index], None)
        if answers:
            log.info("%d of %d answers are already in %s.", len(answers), len(askable), out)

        if waiting := {index: sample for index, sample in askable.items() if index not in answers and sample.path}:
            for new in _answer(load_model(source, options), waiting, bad):
                answers |= new
                if folder:
                    folder.add(new)

        predictions = [_prediction(sample, answers.get(index), bad) for index, sample in enumerate(samples)]
        scores = SCORES.stamped({**summarize(predictions), "protocol": protocol})
        for remark in scores["remarks"]:
            log.warning("%s", remark)
        if folder:
            folder.finish(predictions, scores)
    return scores


@contextmanager
def _folder(
    out: Path | None, protocol: dict[str, Any], videos: Videos, inputs: list[PathLike]
) -> Iterator[EvalFolder | None]:
    if out and (out / "config.json").is_file() and any(out.glob("*.safetensors")):
        raise UserError(f"{out} is a model's folder, which an evaluation's files would change. Give another --out.")
    with claimed(out) if out else nullcontext():
        yield EvalFolder(out, protocol, videos, inputs) if out else None


def _answer(models: ModelSet, samples: dict[int, Sample], bad: BadVideos) -> Iterator[Answers]:
    """Video by video."""
    index_of = {sample.key: index for index, sample in samples.items()}

    def work(group: Group, video: LoadedVideo) -> Answers:
        return {index_of[reply.sample.key]: (reply.text, video.duration) for reply in answer(video, group)}

    for _, answers in models.map_videos("Evaluating", by_video(samples.values()), work, bad):
        if not isinstance(answers, VideoError):
            yield answers


def _prediction(sample: Sample, answered: tuple[str, float | None] | None, bad: BadVideos) -> Prediction:
    if answered is None:
        reason = f"{sample.where}: {sample.problem}" if sample.problem else bad.reasons.get(sample.video)
        return Prediction(sample, "failed", error=reason)
    return Prediction.from_answer(replace(sample, duration=sample.duration or answered[1]), answered[0])


def _protocol(model: ModelSource, data: Files, samples: Sequence[Sample], options: ModelOptions) -> dict[str, Any]:
    """What a score depends on. The same model gives very different figures under other settings."""
    return {
        "model": model.name,
        "model_hash": weights_hash(model.name),
        "data": named(data),
        "data_hash": digest(samples),
        **model.spec.protocol(),
        "dtype": str(pick_dtype(options.runtime.dtype, pick_device(options.runtime.device))).removeprefix("torch."),
        "answers_as_in": ANSWERS_AS_IN,
        "versions": {"video-opd": VERSION} | {name: version(name) for name in ("transformers", "torch", "av")},
    }
