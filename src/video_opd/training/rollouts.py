"""The answers that a method trains on: sampled from the student, or written from known spans."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import write_answer
from video_opd.inference.generation import Generation, generate
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.objectives.method import Answer, AnswerSource, Method, Objective


@dataclass(frozen=True)
class Rollout:
    """One answer, and how much each objective learns from it."""

    answer: Answer
    completion: Completion
    temperature: float  # at which it is scored
    weights: dict[Objective, float] = field(default_factory=dict)  # without those of weight 0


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
            answers_by_query = _sample_answers(video, supervised, method, seed)
            temperature = method.temperature
            multiplier = 1
        else:
            answers_by_query = []
            for sample in supervised:
                answers_by_query.append([_write_spans(video, sample, source)])
            temperature = 1.0
            # A written answer weighs as much as all of another query's sampled answers together.
            multiplier = method.rollouts if method.is_on_policy else 1

        # Weights are given query by query, since grpo compares a query's answers with each other.
        for generations in answers_by_query:
            rollouts = _to_rollouts(video, generations, temperature)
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
) -> list[list[Generation]]:
    """Return the student's sampled answers to each sample."""
    count = method.rollouts
    repeated_samples = []
    seeds = []
    for sample in samples:
        repeated_samples += [sample] * count
        # Randomness belongs to the sample and the step, so it is the same on any number of ranks.
        sample_seed = f"{seed} {sample.video} {sample.line} {sample.query}"
        for draw in range(count):
            seeds.append(f"{sample_seed} {draw}")

    # All are generated in one batch, and then cut into `count` for each sample.
    generations = generate(video, repeated_samples, "student", method.temperature, seeds)
    answers_by_query = []
    for start in range(0, len(generations), count):
        answers_by_query.append(generations[start : start + count])
    return answers_by_query


def _write_spans(video: LoadedVideo, sample: Sample, source: AnswerSource) -> Generation:
    """Return a label or an earlier answer as the student would write it."""
    spans_by_source = {
        "label": sample.spans,
        "teacher": sample.verdict.spans,
        "pseudo_label": sample.pseudo_label,
    }
    # An empty label becomes the answer "none".
    spans = spans_by_source[source] or ()

    student = video.models.student
    spec = student.prompt_builder.spec
    is_a_set = spec.sets and sample.best_of == 1  # otherwise they are alternative labels
    # A set is written in the order of time, and any other label as its first span alone.
    written_spans = sorted(spans) if is_a_set else spans[:1]
    text = write_answer(spec.answer_format, written_spans)

    # The end token is trained on too, or the student would never learn to stop.
    end_token = student.vocabulary.ends[0]
    tokens = (*student.prompt_builder.answer(text), end_token)
    return Generation(sample, Completion(sample.query, tokens), text)


def _to_rollouts(
    video: LoadedVideo, generations: Sequence[Generation], temperature: float
) -> list[Rollout]:
    """Return the generations as rollouts that have no weights yet."""
    spec = video.models.student.prompt_builder.spec

    rollouts = []
    for generation in generations:
        answer = Answer(generation.text, generation.sample, video.duration, spec)
        rollouts.append(Rollout(answer, generation.completion, temperature))
    return rollouts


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
