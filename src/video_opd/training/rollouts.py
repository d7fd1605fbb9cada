"""The answers that a method trains on: sampled from the student, or written from known spans."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import write_answer
from video_opd.grounding.spans import Span
from video_opd.inference.generation import generate
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.objectives.method import Answer, AnswerSource, Method, Objective
from video_opd.objectives.smoothing import TokenTarget, draw_answers, token_targets


@dataclass(frozen=True)
class Rollout:
    """One answer, and how much each objective learns from it."""

    answer: Answer
    completion: Completion
    temperature: float  # at which it is scored
    weights: dict[Objective, float] = field(default_factory=dict)  # without those of weight 0
    targets: Sequence[TokenTarget] = ()  # one for each token, if the answer's spans are smoothed


@dataclass(frozen=True)
class VideoRollouts:
    """All the answers for one video, and the rewards of those that were rewarded."""

    rollouts: list[Rollout] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)

    @property
    def weighted(self) -> list[Rollout]:
        """Those that need a forward pass. An answer with no weight only counts in the mean."""
        return [rollout for rollout in self.rollouts if rollout.weights]


def collect_rollouts(
    video: LoadedVideo, samples: Sequence[Sample], method: Method, seed: str
) -> VideoRollouts:
    """Return the answers for a video's samples. Objectives with one source share their answers."""
    collected = VideoRollouts()
    for source, objectives in _objectives_by_source(method).items():
        supervised = _supervised_by(objectives, samples)

        if source == "student":
            rollouts_by_query = _sample_answers(video, supervised, method, seed)
            multiplier = 1
        else:
            sigma = max(objective.time_smoothing for objective in objectives)
            rollouts_by_query = []
            for sample in supervised:
                rollouts_by_query.append([_write_spans(video, sample, source, sigma, seed)])
            # A written answer weighs as much as all of another query's sampled answers together.
            multiplier = method.rollouts if method.is_on_policy else 1

        # Weights are given query by query, since grpo compares a query's answers with each other.
        for rollouts in rollouts_by_query:
            rewards = _assign_weights(rollouts, objectives, multiplier)
            collected.rewards.extend(rewards)
            collected.rollouts.extend(rollouts)
    return collected


def _objectives_by_source(method: Method) -> dict[AnswerSource, list[Objective]]:
    by_source: dict[AnswerSource, list[Objective]] = {}
    for objective in method.objectives:
        by_source.setdefault(objective.answers, []).append(objective)
    return by_source


def _supervised_by(objectives: Sequence[Objective], samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that any of these objectives trains on."""
    supervised = []
    for sample in samples:
        is_supervised = any(objective.supervises(sample) for objective in objectives)
        if is_supervised:
            supervised.append(sample)
    return supervised


def _sample_answers(
    video: LoadedVideo, samples: Sequence[Sample], method: Method, seed: str
) -> list[list[Rollout]]:
    """Return the student's sampled answers to each sample."""
    count = method.rollouts
    repeated_samples = []
    seeds = []
    for sample in samples:
        repeated_samples += [sample] * count
        for draw in range(count):
            seeds.append(f"{_sample_seed(seed, sample)} {draw}")

    rollouts = []
    for generation in generate(video, repeated_samples, "student", method.temperature, seeds):
        answer = _answer(video, generation.sample, generation.text)
        rollouts.append(Rollout(answer, generation.completion, method.temperature))

    # All are generated in one batch, and then cut into `count` for each sample.
    return [rollouts[start : start + count] for start in range(0, len(rollouts), count)]


def _write_spans(
    video: LoadedVideo, sample: Sample, source: AnswerSource, sigma: float, seed: str
) -> Rollout:
    """Return a label or an earlier answer as the student would write it, smoothed by `sigma`."""
    student = video.models.student
    spec = student.prompt_builder.spec
    spans = _spans_to_write(sample, source, sets=spec.sets)

    texts = [write_answer(spec.answer_format, spans)]
    if sigma:
        rng = Random(f"{_sample_seed(seed, sample)} smoothing")
        texts = draw_answers(spec.answer_format, spans, sigma, video.duration, rng)

    # The end token is trained on too, or the student would never learn to stop.
    end_token = student.vocabulary.ends[0]
    tokens_by_text = {}
    for text in set(texts):
        tokens_by_text[text] = (*student.prompt_builder.answer(text), end_token)
    answers = [tokens_by_text[text] for text in texts]

    return Rollout(
        _answer(video, sample, texts[0]),
        Completion(sample.query, answers[0]),
        temperature=1.0,
        targets=token_targets(answers) if sigma else (),
    )


def _spans_to_write(sample: Sample, source: AnswerSource, *, sets: bool) -> Sequence[Span]:
    """Return the spans that a source has for the sample. No spans become the answer "none"."""
    spans_by_source = {
        "label": sample.spans,
        "teacher": sample.verdict.spans,
        "pseudo_label": sample.pseudo_label,
    }
    spans = spans_by_source[source] or ()

    is_a_set = sets and sample.best_of == 1  # otherwise they are alternative labels
    # A set is written in the order of time, and any other label as its first span alone.
    return sorted(spans) if is_a_set else spans[:1]


def _sample_seed(seed: str, sample: Sample) -> str:
    # Randomness belongs to the sample and the step, so it is the same on any number of ranks.
    return f"{seed} {sample.video} {sample.line} {sample.query}"


def _answer(video: LoadedVideo, sample: Sample, text: str) -> Answer:
    return Answer(text, sample, video.duration, video.models.student.prompt_builder.spec)


def _assign_weights(
    rollouts: Sequence[Rollout], objectives: Sequence[Objective], multiplier: int
) -> list[float]:
    """Fill in the weights of one query's rollouts, and return their rewards."""
    answers = [rollout.answer for rollout in rollouts]

    rewards = []
    for objective in objectives:
        weighed = objective.weigh(answers)
        rewards += weighed.rewards
        for rollout, weight in zip(rollouts, weighed.weights, strict=True):
            if weight:
                rollout.weights[objective] = multiplier * weight
    return rewards
