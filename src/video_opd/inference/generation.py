"""Generating answers to samples from a model that has their video."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.data.samples import Sample
from video_opd.engine.session import Completion, Seeds
from video_opd.grounding.answers import without_unfinished_time
from video_opd.grounding.choices import write_question
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import Role


@dataclass(frozen=True)
class Generation:
    """One answer, as tokens that can be scored and as text."""

    sample: Sample
    completion: Completion
    text: str  # as the model wrote it
    is_cut_short: bool = False  # whether it reached the length limit before its end

    @property
    def finished_text(self) -> str:
        """The text to read spans from, which has no time that the model had yet to finish."""
        if self.is_cut_short and not self.sample.choice:
            return without_unfinished_time(self.text)
        return self.text


def generate(
    video: LoadedVideo,
    samples: Sequence[Sample],
    role: Role = "student",
    temperature: float = 0,
    seeds: Seeds = (),
) -> list[Generation]:
    """Return one answer for each sample, greedy at temperature 0 or with a seed of None.

    To get several answers to a sample, repeat it with a different seed each time.
    """
    generations: dict[int, Generation] = {}
    for indices in _indices_by_session(video, samples, role):
        first = samples[indices[0]]
        backend = video.models.backend_for(role, first)
        session = video.teacher_session(first) if role == "teacher" else video.session(backend)

        questions = []
        session_seeds = []
        for index in indices:
            questions.append(question_of(samples[index]))
            if seeds:
                session_seeds.append(seeds[index])

        # One call for all, so that the answers are decoded in the same forward passes.
        completions = session.answer(questions, temperature, session_seeds)

        for index, completion in zip(indices, completions, strict=True):
            text = backend.prompt_builder.text(list(completion.answer))
            is_cut_short = backend.is_cut_short(completion)
            generations[index] = Generation(samples[index], completion, text, is_cut_short)

    # The sessions took the samples out of their order.
    return [generations[index] for index in range(len(samples))]


def question_of(sample: Sample) -> str:
    """Return the text that takes the query's place in the prompt."""
    if sample.choice:
        return write_question(sample.query, sample.choice.options)
    return sample.query


def _indices_by_session(
    video: LoadedVideo, samples: Sequence[Sample], role: Role
) -> list[list[int]]:
    """Group the samples that one session answers: those with the same model and the same hint."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        # A hint changes the frames, so samples with different hints cannot share a pass.
        hint = None
        if role == "teacher" and video.is_hinted(sample):
            hint = sample.target
        groups[video.models.backend_for(role, sample), hint].append(index)
    return list(groups.values())
