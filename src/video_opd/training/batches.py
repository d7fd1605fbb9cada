"""Planning a round: how many steps it has, and which videos each step takes. No torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from random import Random

from video_opd.config.training import BatchOptions
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.objectives.method import Method

Batch = list[VideoSamples]

_PARTS_PER_ROUND = 4  # with a check of the student between them
_NEVER = range(0)


@dataclass(frozen=True)
class Round:
    """The videos of one round, and its steps."""

    videos: list[VideoSamples]
    steps: int
    batch_size: int
    label_share: float = 0.0  # of each batch, if labelled videos are too few to fill it otherwise
    # The steps after which the student answers the queries that the teacher failed.
    student_checks: range = _NEVER
    # The steps after which the student completes the partial labels of the steps to come.
    label_checks: range = _NEVER

    @property
    def samples(self) -> list[Sample]:
        """The samples of all its videos."""
        return list(chain.from_iterable(self.videos))

    @property
    def labelled_videos(self) -> list[VideoSamples]:
        """The videos that have a label."""
        labelled, _ = _split_by_label(self.videos)
        return labelled

    @property
    def video_passes(self) -> int:
        """The number of videos in all of its steps together."""
        # Mixed batches are always full. Otherwise each epoch may end in a short one.
        if self.label_share:
            return self.steps * self.batch_size
        steps_per_epoch = math.ceil(len(self.videos) / self.batch_size)
        epochs, further_steps = divmod(self.steps, steps_per_epoch)
        return epochs * len(self.videos) + further_steps * self.batch_size

    def with_label_checks(self) -> "Round":
        """Return the round with a completion of partial labels before each of its parts."""
        part_length = math.ceil(self.steps / _PARTS_PER_ROUND)
        return replace(self, label_checks=range(0, self.steps, part_length))

    def next_check(self, steps_done: int) -> int:
        """Return the step after which the next check comes, or else the round's last."""
        next_step = self.steps
        for step in (*self.student_checks, *self.label_checks):
            if steps_done < step < next_step:
                next_step = step
        return next_step

    def has_only_unknown_negatives(self) -> bool:
        """Return whether only the completion of unlabelled footage can teach the answer none."""
        has_unknown = False
        for sample in self.samples:
            if _says_none(sample):
                return False
            if sample.partial and not sample.labelled:
                has_unknown = True
        return has_unknown and bool(self.label_checks)

    def batches(self, seed: int, steps_done: int = 0) -> Iterator[Batch]:
        """Yield the videos of each step after `steps_done`."""
        # The order follows from the seed alone, so a resumed run only skips what it has done.
        endless = self._mixed_batches(seed) if self.label_share else self._epoch_batches(seed)
        return islice(endless, steps_done, self.steps)

    def _epoch_batches(self, seed: int) -> Iterator[Batch]:
        """Yield batches for ever. Each epoch has its own order, and may end in a short batch."""
        for order in _shuffles(self.videos, seed):
            for start in range(0, len(order), self.batch_size):
                yield order[start : start + self.batch_size]

    def _mixed_batches(self, seed: int) -> Iterator[Batch]:
        """Yield batches for ever, in which labelled videos repeat as often as their share takes."""
        # Each kind of video has its own endless order, and a batch draws from both.
        labelled_videos, unlabelled_videos = _split_by_label(self.videos)
        unlabelled = chain.from_iterable(_shuffles(unlabelled_videos, seed))
        labelled = chain.from_iterable(_shuffles(labelled_videos, seed))

        batch = []
        labelled_count = 0
        for video_count in count(1):
            # Of the first n videos, ⌈n · share⌉ are labelled. At a share of 1/4, those are the 1st,
            # the 5th, the 9th...
            labelled_due = math.ceil(video_count * self.label_share)
            if labelled_due > labelled_count:
                batch.append(next(labelled))
                labelled_count = labelled_due
            else:
                batch.append(next(unlabelled))

            if len(batch) == self.batch_size:
                yield batch
                batch = []


def plan_round(
    samples: Sequence[Sample], options: BatchOptions, method: Method, steps: int | None = None
) -> Round:
    """Return a round over these samples: of `steps`, or else of the epochs that are asked for."""
    videos = split_by_video(samples, options.queries_per_video)

    # Only a method that mixes labels with a teacher tells the two kinds of video apart.
    labelled_count = 0
    if method.mixes:
        labelled_videos, _ = _split_by_label(videos)
        labelled_count = len(labelled_videos)

    label_share = 0.0
    videos_per_epoch: float = len(videos)
    if 0 < labelled_count < options.label_share * len(videos):
        # An epoch is then one pass over the unlabelled videos, with labelled ones mixed in.
        label_share = options.label_share
        unlabelled_count = len(videos) - labelled_count
        videos_per_epoch = unlabelled_count / (1 - label_share)
    steps_per_epoch = math.ceil(videos_per_epoch / options.batch_size)
    if steps is None:
        steps = options.epochs * steps_per_epoch

    student_checks = _NEVER
    if method.needs_pseudo_labels and any(is_self_taught(sample) for sample in samples):
        # A check asks about every failed query, so there is at most one for each epoch.
        interval = max(steps_per_epoch, math.ceil(steps / _PARTS_PER_ROUND))
        # With no labels, the student's first answers keep it from drifting until the first check.
        first_check = interval if labelled_count else 0
        student_checks = range(first_check, steps, interval)
    return Round(videos, steps, options.batch_size, label_share, student_checks)


def steps_of_round(total_steps: int | None, number: int, round_count: int) -> int | None:
    """Return a round's even share of --steps, if that is given. Rounds count from 1."""
    if total_steps is None:
        return None
    # Earlier rounds take the remainder: 10 steps in 3 rounds are 4, 3 and 3.
    return (total_steps + round_count - number) // round_count


def split_by_video(samples: Sequence[Sample], max_queries: int | None) -> list[VideoSamples]:
    """Group the samples by video. A video with more than `max_queries` counts as several."""
    videos = []
    for group in group_by_video(samples):
        size = max_queries or len(group)
        for start in range(0, len(group), size):
            videos.append(group[start : start + size])
    return videos


def found_or_all(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples whose videos were found, or all of them if none was."""
    found = [sample for sample in samples if sample.path]
    return found or list(samples)


def is_self_taught(sample: Sample) -> bool:
    """Return whether the student's own answer may supervise it. A partial label is completed."""
    return sample.rejected and not sample.partial


def _split_by_label(videos: list[VideoSamples]) -> tuple[list[VideoSamples], list[VideoSamples]]:
    """Return the videos that have a label, and those that have none."""
    labelled = []
    unlabelled = []
    for video in videos:
        if _has_label(video):
            labelled.append(video)
        else:
            unlabelled.append(video)
    return labelled, unlabelled


def _has_label(video: VideoSamples) -> bool:
    return any(sample.labelled for sample in video)


def _says_none(sample: Sample) -> bool:
    """Return whether the sample's label, or its teacher's checked answer, is none."""
    verdict = sample.verdict
    teacher_says_none = verdict.passed and verdict.spans == ()
    return sample.absent or teacher_says_none


def _shuffles(videos: list[VideoSamples], seed: int) -> Iterator[list[VideoSamples]]:
    """Yield the videos in a new order for each epoch, for ever."""
    for epoch in count():
        rng = Random(f"{seed} {epoch}")
        yield rng.sample(videos, len(videos))
