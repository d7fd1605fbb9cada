"""Which footage a served teacher is sent, and what is checked and said before any of it leaves."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from random import Random

from video_opd.backends.chat import ChatBackend
from video_opd.backends.protocols import Backend
from video_opd.config.values import is_url
from video_opd.data.samples import Sample, group_by_video, normalize_query
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.inference.model_set import ModelSet
from video_opd.utils.errors import VideoError
from video_opd.video.decoding import FramePlan, open_clip

log = logging.getLogger(__name__)

# A served teacher is vetted on a few labels, and on fewer still if it has little to teach.
_MAX_VETTING_LABELS = 16
_VETTING_LABELS_PER_TAUGHT_SAMPLE = 4
# The check needs three labels of a query to overrule the teacher on it.
_LABELS_PER_QUERY = 3
_MAX_AUDITED_QUERIES = 8


@dataclass
class ServedLabels:
    """The only labelled samples that served teachers see, where they teach the unlabelled ones."""

    vetting: list[Sample] = field(default_factory=list)  # to compare a teacher with the student
    audit: list[Sample] = field(default_factory=list)  # to catch a query that it mistakes


def is_served(models: ModelSet, sample: Sample) -> bool:
    """Return whether asking the sample's teacher sends its footage to a server."""
    return models.has_teacher(sample) and is_url(models.teacher_of(sample).name)


def choose_served_labels(
    models: ModelSet, samples: Sequence[Sample], held_out: Sequence[Sample]
) -> ServedLabels:
    """Return the labels that measure the served teachers. One with nothing to teach gets none.

    `held_out` are the labelled samples that the student is not trained on before it is compared.
    """
    chosen = ServedLabels()
    for teacher in models.teachers:
        own_samples = _sendable(teacher, models, samples)
        taught = [sample for sample in own_samples if not sample.labelled]

        vetting = _vetting_labels(_sendable(teacher, models, held_out), taught)
        chosen.vetting += vetting
        chosen.audit += _audit_labels(own_samples, taught, vetting)
    return chosen


def prepare_servers(models: ModelSet, samples: Sequence[Sample]) -> None:
    """Check that each chat API can take these samples' videos, and say what each server gets."""
    samples_by_key = {sample.key: sample for sample in samples}
    distinct_samples = list(samples_by_key.values())

    for teacher in models.teachers:
        own_samples = _sendable(teacher, models, distinct_samples)
        if not own_samples:
            continue

        if isinstance(teacher, ChatBackend):
            plans = _frame_plans(teacher, own_samples)
            if plans:
                teacher.meter.probe(plans)

        labelled = [sample for sample in own_samples if sample.labelled]
        video_count = len(_video_names(own_samples))
        labelled_video_count = len(_video_names(labelled))
        log.info(
            "Sending frames of up to %s videos to %s, for %s queries. "
            "%s of those queries have labels, in %s videos.",
            f"{video_count:,}",
            teacher.name,
            f"{len(own_samples):,}",
            f"{len(labelled):,}",
            f"{labelled_video_count:,}",
        )


def _sendable(teacher: Backend, models: ModelSet, samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that this teacher could be asked about, or none if it is no server."""
    sendable = []
    for sample in samples:
        is_askable = sample.path and not sample.problem and is_served(models, sample)
        if is_askable and models.teacher_of(sample) == teacher:
            sendable.append(sample)
    return sendable


def _vetting_labels(held_out: list[Sample], taught: Sequence[Sample]) -> list[Sample]:
    """Return a few of the held-out labels, with those of the taught queries first."""
    taught_queries = _count_queries(taught)

    # The seed is fixed, so that every rank and every call takes the same labels.
    shuffled = Random(0).sample(held_out, len(held_out))
    shuffled.sort(key=lambda sample: normalize_query(sample.query) not in taught_queries)

    events = []
    absences = []
    for sample in shuffled:
        if sample.spans:
            events.append(sample)
        else:
            absences.append(sample)

    # An absent query cannot show how well a teacher places events, so those take half at most.
    limit = min(_MAX_VETTING_LABELS, _VETTING_LABELS_PER_TAUGHT_SAMPLE * len(taught))
    absences = absences[: limit // 2]
    events = events[: limit - len(absences)]
    return events + absences


def _audit_labels(
    samples: Sequence[Sample], taught: Sequence[Sample], vetting: Sequence[Sample]
) -> list[Sample]:
    """Return enough of people's labels to overrule the teacher on its most frequent queries."""
    labels_by_query = defaultdict(list)
    for sample in samples:
        if sample.labelled and not sample.by_model:
            labels_by_query[normalize_query(sample.query)].append(sample)

    # The cheapest label is one that vetting asks about. Next is one whose video is sent anyway.
    vetted_keys = {sample.key for sample in vetting}
    sent_videos = _video_names(taught) | _video_names(vetting)

    def cost(sample: Sample) -> tuple[bool, bool]:
        return sample.key not in vetted_keys, sample.video_name not in sent_videos

    audit = []
    for query, _ in _count_queries(taught).most_common():
        labels = labels_by_query[query]
        if len(labels) >= _LABELS_PER_QUERY:
            audit += sorted(labels, key=cost)[:_LABELS_PER_QUERY]
    return audit[: _MAX_AUDITED_QUERIES * _LABELS_PER_QUERY]


def _count_queries(samples: Sequence[Sample]) -> Counter[str]:
    """Return how many of the samples ask each query, in its normalized form."""
    return Counter(normalize_query(sample.query) for sample in samples)


def _frame_plans(teacher: Backend, samples: Sequence[Sample]) -> list[FramePlan]:
    """Return the frames that the teacher takes of each video that can be opened."""
    plans = []
    for duration, size in _durations_and_sizes(samples):
        plans.append(teacher.prompt_builder.plan(duration, size))
    return plans


@on_rank0_and_broadcast
def _durations_and_sizes(samples: Sequence[Sample]) -> list[tuple[float, tuple[int, int]]]:
    """Return the duration and the frame size of each video that can be opened."""
    measures = []
    for video_samples in group_by_video(samples):
        # A bad video is reported when its turn comes.
        with suppress(VideoError), closing(open_clip(video_samples[0].clip_ref)) as clip:
            measures.append((clip.duration, clip.size))
    return measures


def _video_names(samples: Sequence[Sample]) -> set[str]:
    return {sample.video_name for sample in samples}
