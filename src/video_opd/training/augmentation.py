"""Loading a video for a training step, perhaps shifted so that its events come at other times."""

import logging
import math
from collections.abc import Iterable, Sequence
from random import Random

from video_opd.config.training import BatchOptions
from video_opd.data.samples import Sample, VideoSamples
from video_opd.grounding.spans import Span, overlaps_any
from video_opd.inference.loaded_video import LoadedVideo, decode_video
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.method import Method
from video_opd.processing.time_shift import cyclic_shifts

log = logging.getLogger(__name__)


class SeededSamples(list[Sample]):
    """A video's samples in one step. Videos load ahead of their step, so each brings its seed."""

    def __init__(self, samples: Iterable[Sample], seed: str) -> None:
        super().__init__(samples)
        self.seed = seed


def with_seed(videos: Iterable[VideoSamples], seed: str) -> list[SeededSamples]:
    """Return a step's videos, each with the step's seed."""
    return [SeededSamples(video, seed) for video in videos]


def load_for_step(
    models: ModelSet, method: Method, options: BatchOptions, samples: VideoSamples
) -> LoadedVideo:
    """Decode a video for the models that this step needs, and augment it at random."""
    assert isinstance(samples, SeededSamples)
    # The draws belong to the step and the video, so they are the same on any rank or thread.
    rng = Random(f"{samples.seed} {samples[0].key}")

    for_teachers = _needs_teacher(method, samples)
    video = decode_video(models, samples, for_teachers=for_teachers, train=True)
    video.samples = _samples_on_read_footage(video)
    if method.uses_labels:
        video.samples = _without_impossible_labels(video)
    if rng.random() < options.random_windows:
        video = _shift_at_random(video, rng)
    return video.prepare()


def _samples_on_read_footage(video: LoadedVideo) -> list[Sample]:
    """Return the samples whose answers do not depend on footage that could not be read."""
    frames = video.videos[video.models.student]
    if not frames.unread:
        return list(video.samples)

    # Where reading stopped early, nothing says how much more the file should have held.
    unseen = [*frames.unread, Span(frames.duration, math.inf)]

    samples = []
    for sample in video.samples:
        # With no known event, the answer that is learned may be none.
        may_teach_none = video.models.sets and not sample.target
        is_event_unseen = any(overlaps_any(span, unseen) for span in sample.target)
        if not (may_teach_none or is_event_unseen):
            samples.append(sample)
    return samples


def _without_impossible_labels(video: LoadedVideo) -> list[Sample]:
    """Drop the samples whose label starts after the video's end, which is probably a typo."""
    samples = []
    for sample in video.samples:
        starts_too_late = any(span.start >= video.duration for span in sample.spans)
        if starts_too_late:
            log.warning(
                "Leaving out %s, which starts after its video's end at %.1f s.",
                sample.location,
                video.duration,
                extra={"once": True},  # or every epoch would repeat it
            )
        else:
            samples.append(sample)
    return samples


def _needs_teacher(method: Method, samples: Sequence[Sample]) -> bool:
    """Return whether a teacher has to read the video, to score the student's tokens."""
    for objective in method.objectives:
        if objective.scored_by == "teacher" and objective.supervises_any(samples):
            return True
    return False


def _shift_at_random(video: LoadedVideo, rng: Random) -> LoadedVideo:
    """Return the video shifted in time at random, without the samples whose events that cuts."""
    student = video.models.student
    # A model merges this many frames into one set of tokens, and a shift keeps such groups whole.
    frames_per_group = student.prompt_builder.geometry.temporal_patch_size

    # A shift that would cut every sample's event leaves nothing to train on.
    shifts = []
    for shift in cyclic_shifts(video.videos[student], frames_per_group):
        keeps_an_event = any(shift.holds(sample.target) for sample in video.samples)
        if keeps_an_event:
            shifts.append(shift)
    return video.shifted(rng.choice(shifts)) if shifts else video
