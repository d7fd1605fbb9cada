"""`evaluate`: a model's greedy answers to labelled samples, and their scores."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from video_opd import ranks
from video_opd.data.annotations import load_samples
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample, by_video, digest
from video_opd.errors import VideoError
from video_opd.evaluation.folder import Answers, EvalFolder
from video_opd.evaluation.grounder import greedy_answers
from video_opd.evaluation.predictions import Prediction
from video_opd.evaluation.score import scorable
from video_opd.evaluation.summary import asks_questions, collapse, summarize
from video_opd.files import FORMAT_VERSION, claimed
from video_opd.grounding.choices import CHOICE_PROMPT, write_question
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.devices import pick_device, pick_dtype
from video_opd.models.engine import Model, load_models, load_video
from video_opd.models.prompter import Prefix
from video_opd.models.spread import each_video
from video_opd.settings import ModelOptions
from video_opd.version import VERSION

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def evaluate(
    model: PathLike, data: PathLike, videos: PathLike | None = None, out: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Returns the scores, in percent. With `out`, it also writes them and the predictions there, and a
    second call goes on from where the first stopped."""
    options = ModelOptions(**settings)
    with ranks.joined(pick_device(options.device)):
        return _evaluate(model, data, videos, Path(out).expanduser() if out else None, options)


def _evaluate(
    model: PathLike, data: PathLike, videos: PathLike | None, out: Path | None, options: ModelOptions
) -> dict[str, Any]:
    samples = scorable(load_samples(data, videos), data)
    if asks_questions(samples) and options.prompt is None:  # a model's own prompt asks for a span
        options = options.model_copy(update={"prompt": CHOICE_PROMPT})
    askable = {index: s for index, s in enumerate(samples) if s.video and s.query and (s.spans or s.choice)}
    bad = BadVideos(by_video(askable.values()))
    checkpoint = Checkpoint(os.fspath(model), options)
    protocol = _protocol(checkpoint, data, samples, options)
    with claimed(out) if out and ranks.leads() else nullcontext():
        folder = EvalFolder(out, protocol) if out and ranks.leads() else None
        answers = ranks.from_lead(lambda: folder.answers() if folder else {})
        for index in answers:  # or a second call would try the bad videos alone, and stop
            bad.record(samples[index], None)
        if answers:
            log.info("%d of %d answers are already in %s.", len(answers), len(askable), out)

        if waiting := {index: sample for index, sample in askable.items() if index not in answers and sample.path}:
            models = load_models([checkpoint], options)
            if folder:
                folder.begin(answers)
            for new in _answer(models, waiting, options.workers, bad):
                answers |= new
                if folder:
                    folder.add(new)

        predictions = [_prediction(sample, answers.get(index), bad) for index, sample in enumerate(samples)]
        scores = {"format_version": FORMAT_VERSION, **summarize(predictions), "protocol": protocol}
        if remark := collapse(predictions):
            log.warning("%s", remark)
        if folder:
            folder.finish(predictions, scores)
    return scores


def _answer(models: Sequence[Model], samples: dict[int, Sample], workers: int, bad: BadVideos) -> Iterator[Answers]:
    """Video by video."""
    groups, index_of = by_video(samples.values()), {id(sample): index for index, sample in samples.items()}

    def work(group: Group, prefixes: list[Prefix]) -> Answers:
        queries = [write_question(s.query, s.choice.options) if s.choice else s.query for s in group]
        texts = greedy_answers(models[0], prefixes[0], queries, group[0].video)
        return {index_of[id(s)]: (text, prefixes[0].duration) for s, text in zip(group, texts, strict=True)}

    def load(group: Group) -> list[Prefix]:
        return load_video(models, group[0].footage)

    for _, answers in each_video("Evaluating", groups, load, work, models[0].prompter, workers, bad):
        if not isinstance(answers, VideoError):
            yield answers


def _prediction(sample: Sample, answered: tuple[str, float | None] | None, bad: BadVideos) -> Prediction:
    if answered is None:
        reason = f"{sample.where}: {sample.problem}" if sample.problem else bad.reasons.get(sample.video)
        return Prediction(sample, "failed", error=reason)
    return Prediction.from_answer(replace(sample, duration=sample.duration or answered[1]), answered[0])


def _protocol(model: Checkpoint, data: PathLike, samples: Sequence[Sample], options: ModelOptions) -> dict[str, Any]:
    """What a score depends on. The same model gives very different figures under other settings."""
    return {
        "model": model.name,
        "model_hash": model.identity(),
        "data": os.fspath(data),
        "data_hash": digest(samples),
        **model.view.protocol(),
        "dtype": str(pick_dtype(options.dtype, pick_device(options.device))).removeprefix("torch."),
        "versions": {"video-opd": VERSION} | {name: version(name) for name in ("transformers", "torch", "av")},
    }
