"""Counting the steps of a run, and the videos that each of its phases reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.data.samples import Sample, group_by_video
from video_opd.training.batches import Round, found_or_all, plan_round, steps_of_round
from video_opd.training.config import RunConfig
from video_opd.training.preparation import PreparedRun
from video_opd.training.rounds import split_pool
from video_opd.training.vetting.vet import split_labels


@dataclass(frozen=True)
class Workload:
    """How much a run does. A video counts once for each time that it is read."""

    steps: int
    trained_videos: int
    scored_videos: int  # by selection
    checked_videos: int  # by the teacher check
    warm_up_steps: int  # on the labels alone; a teacher is fine-tuned for as many
    max_answers: int  # for one video in one step


def count_work(run: PreparedRun) -> Workload:
    """Return a run's workload. Where that depends on the models' answers, it is the largest."""
    config = run.config
    method = config.resolved_method
    rounds = _plan_rounds(run.samples, config)

    # Every round has the same videos here, so the first tells the most queries about one.
    busiest_video = max(rounds[0].videos, key=len)
    max_answers = len(busiest_video)
    if method.is_on_policy:
        max_answers *= method.rollouts

    # A selection at random measures nothing, and so reads no video.
    video_count = len(group_by_video(run.samples))
    scored_videos = 0
    if config.curriculum.select and config.selection.measures:
        scored_videos = config.curriculum.rounds * video_count

    steps = 0
    trained_videos = 0
    for round_ in rounds:
        steps += round_.steps
        trained_videos += round_.video_passes

    # Only a run that vets its teacher sets labels aside, and warms up on the others.
    vetting_labels = split_labels(run.samples, run.held_out, config)
    return Workload(
        steps=steps,
        trained_videos=trained_videos,
        scored_videos=scored_videos,
        checked_videos=video_count if config.checks_teacher else 0,
        warm_up_steps=vetting_labels.course.steps if vetting_labels else 0,
        max_answers=max_answers,
    )


def _plan_rounds(samples: Sequence[Sample], config: RunConfig) -> list[Round]:
    # If no video is found, they may be on the machine that is planned for, so all samples count.
    trained = found_or_all(samples)
    method = config.resolved_method
    curriculum = config.curriculum

    if curriculum.select:
        pool = split_pool(trained, method)
        selected = _most_expensive_selection(
            pool.candidates, curriculum.select, other_queries=curriculum.other_queries
        )
        trained = selected + pool.always_kept

    rounds = []
    for number in range(1, curriculum.rounds + 1):
        steps = steps_of_round(config.batches.steps, number, curriculum.rounds)
        rounds.append(plan_round(trained, config.batches, method, steps))
    return rounds


def _most_expensive_selection(
    candidates: Sequence[Sample], count: int, *, other_queries: bool
) -> list[Sample]:
    """Return the selection of `count` samples that would give the most work."""
    # That is when the samples are all about different videos, and those have the most queries.
    videos = sorted(group_by_video(candidates), key=len, reverse=True)[:count]
    first_samples = []
    other_samples = []
    for video in videos:
        first_samples.append(video[0])
        other_samples += video[1:]

    if other_queries:
        return first_samples + other_samples

    # With fewer videos than `count`, some videos must give several samples.
    return first_samples + other_samples[: count - len(first_samples)]
