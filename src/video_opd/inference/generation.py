"""Putting samples to a model that has their video."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from video_opd.data.samples import Sample
from video_opd.engine.session import Completion, Seeds
from video_opd.grounding.choices import write_question
from video_opd.inference.loaded_video import LoadedVideo

Role = Literal["student", "teacher"]


class Reply(NamedTuple):
    sample: Sample
    branch: Completion
    text: str


def answer(
    video: LoadedVideo,
    samples: Sequence[Sample],
    by: Role = "student",
    temperature: float = 0,
    seeds: Seeds = (),
) -> list[Reply]:
    """A reply for each entry, greedy at temperature 0. Repeat a sample, each time with another seed, for more."""
    asked: dict[object, list[int]] = defaultdict(list)
    for place, sample in enumerate(samples):
        hint = sample.target if video.is_hinted(sample) else None
        asked[(video.models.teacher_of(sample), hint) if by == "teacher" else None].append(place)
    replies = {}
    for places in asked.values():
        session = video.teacher(samples[places[0]]) if by == "teacher" else video.student
        queries = [_question(samples[place]) for place in places]
        branches = session.answer(
            queries, temperature, [seeds[place] for place in places] if seeds else ()
        )
        for place, branch in zip(places, branches, strict=True):
            replies[place] = Reply(
                samples[place], branch, session.prompt_builder.text(list(branch.answer))
            )
    return [replies[place] for place in range(len(samples))]


def _question(sample: Sample) -> str:
    return write_question(sample.query, sample.choice.options) if sample.choice else sample.query
