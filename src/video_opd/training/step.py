"""What a method does with one video: get its objectives' answers, and learn from their losses."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from video_opd.data.samples import Sample
from video_opd.distributed.devices import to_device
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import write_answer
from video_opd.inference.generation import Reply, answer
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.objectives.method import Answer, Method, Objective, Scored
from video_opd.training.stats import StepStats


class Rollout(NamedTuple):
    sample: Sample
    branch: Completion
    temperature: float
    factors: dict[Objective, float]  # for the loss of each objective that learns from it


def learn(
    video: LoadedVideo,
    samples: Sequence[Sample],
    method: Method,
    seed: str,
    stats: StepStats | None = None,
) -> Counter[Any]:
    """Returns sums over the video's answers, the loss among them. If it was loaded to train, this backpropagates."""
    stats = stats or StepStats(video.models.trainable_student.device)
    sums: Counter[Any] = Counter()
    if not any(map(method.teaches, samples)):
        return sums
    stats.lap("videos")
    rollouts = [
        rollout for rollout in _rollouts(video, samples, method, seed, sums) if rollout.factors
    ]
    stats.lap("student")
    if method.needs("teacher's scores"):
        for rollout in (
            r for r in rollouts if any(objective.scored_by == "teacher" for objective in r.factors)
        ):
            if not video.is_hinted(rollout.sample):
                video.teacher(rollout.sample).expect(rollout.branch)
        stats.lap("teacher")

    def loss(some: slice, student: Tensor) -> Tensor:
        used = (
            each
            for each in method.objectives
            if any(each in rollout.factors for rollout in rollouts[some])
        )
        return torch.stack(
            [_loss(video, objective, rollouts[some], student, stats) for objective in used]
        ).sum()

    total = video.student.backward if video.trains else video.student.total
    summed = total(loss, [r.branch for r in rollouts], [r.temperature for r in rollouts])
    stats.lap("learning")
    sums.update({"loss": summed.item(), "trained": len(rollouts)})
    return sums


def _rollouts(
    video: LoadedVideo, samples: Sequence[Sample], method: Method, seed: str, sums: Counter[Any]
) -> list[Rollout]:
    """Objectives whose answers come from the same place share them."""
    student, rollouts = video.student, []
    for source in dict.fromkeys(objective.answers for objective in method.objectives):
        objectives = [objective for objective in method.objectives if objective.answers == source]
        taught = [
            sample
            for sample in samples
            if any(objective.teaches(sample) for objective in objectives)
        ]
        if source == "student":
            count, temperature, replies = (
                method.rollouts,
                method.temperature,
                _sampled(video, taught, method, seed),
            )
        else:
            count, temperature, replies = (
                1,
                1.0,
                [_written(video, sample, source) for sample in taught],
            )
        for group in (replies[at : at + count] for at in range(0, len(replies), count)):
            new = [Rollout(reply.sample, reply.branch, temperature, {}) for reply in group]
            answers = [
                Answer(reply.text, reply.sample, video.duration, student.prompt_builder.spec)
                for reply in group
            ]
            weight = (
                method.rollouts // count if method.needs("student answers") else 1
            )  # each query weighs the same
            for objective in objectives:
                factors, rewards = objective.factors(answers)
                sums.update({"reward": sum(rewards), "rewarded": len(rewards)})
                for rollout, factor in zip(new, factors, strict=True):
                    rollout.factors.update({objective: weight * factor} if factor else {})
            rollouts += new
    cut = sum(rollout.branch.answer[-1] not in student.vocabulary.ends for rollout in rollouts)
    sums.update(
        answers=len(rollouts), answer_tokens=sum(len(r.branch.answer) for r in rollouts), cut=cut
    )
    return rollouts


def _sampled(
    video: LoadedVideo, samples: Sequence[Sample], method: Method, seed: str
) -> list[Reply]:
    asked = [(sample, index) for sample in samples for index in range(method.rollouts)]
    # Randomness belongs to the sample and the step, so it is the same however the work is divided.
    seeds = [f"{seed} {s.video} {s.line} {s.query} {index}" for s, index in asked]
    return answer(video, [sample for sample, _ in asked], "student", method.temperature, seeds)


def _written(video: LoadedVideo, sample: Sample, source: str) -> Reply:
    """The label or an earlier answer, as the student would write it: in the order of time, or only its first span."""
    prompt_builder, end = video.student.prompt_builder, video.student.vocabulary.ends[0]
    spans = {"label": sample.spans, "teacher": sample.guess, "own": sample.own}[source] or ()
    as_set = prompt_builder.spec.sets and sample.best_of == 1
    text = write_answer(prompt_builder.spec.answer_format, sorted(spans) if as_set else spans[:1])
    return Reply(sample, Completion(sample.query, (*prompt_builder.answer(text), end)), text)


def _loss(
    video: LoadedVideo,
    objective: Objective,
    rollouts: Sequence[Rollout],
    student: Tensor,
    stats: StepStats,
) -> Tensor:
    """`student` has a row for each token of `rollouts`, of which the objective may take only some."""
    device, taken = (
        student.device,
        [rollout for rollout in rollouts if objective in rollout.factors],
    )
    if len(taken) < len(rollouts):
        owners = (rollout for rollout in rollouts for _ in rollout.branch.answer)
        student = student[
            to_device([row for row, r in enumerate(owners) if objective in r.factors], device)
        ]
    tokens = to_device([token for rollout in taken for token in rollout.branch.answer], device)
    scored = Scored(
        tokens, student, _target(video, objective, taken) if objective.scored_by else torch.empty(0)
    )
    if objective.scored_by == "teacher":
        stats.note_objection(
            [(rollout.sample, rollout.branch) for rollout in taken],
            scored,
            video.student.prompt_builder,
        )
    factors = to_device(
        [rollout.factors[objective] for rollout in taken for _ in rollout.branch.answer], device
    )
    return (objective.loss(scored) * factors).sum()


def _target(video: LoadedVideo, objective: Objective, rollouts: Sequence[Rollout]) -> Tensor:
    models, parts = video.models, []
    reference = models.reference if objective.scored_by == "reference" else None
    for session, its in groupby(
        rollouts, lambda r: video.session(reference) if reference else video.teacher(r.sample)
    ):
        score = session.log_probs if objective.whole_vocabulary else session.token_log_probs
        parts.append(
            to_device(
                score([r.branch for r in its], rollouts[0].temperature),
                models.trainable_student.device,
            )
        )
    return torch.cat(parts) if len(parts) > 1 else parts[0]
