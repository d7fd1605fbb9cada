"""A fake model whose answers come from a plain function, and videos that it can read exactly.

    model = ScriptedModel(lambda question: "2-4")
    models = model_set(model)

It takes the place of a `StudentBackend`, or of a teacher, wherever answers are only generated.
"""

from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace

import helpers
import numpy as np

from video_opd.config.inputs import InputSpec
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, group_by_video
from video_opd.engine.session import Completion
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.video.decoding import FramePlan, Video

FPS = 2
_SIZE = (16, 16)
_END_TOKEN = 0  # every other token is a character's code
_RGB_OF_LETTER = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255), ".": (0, 0, 0)}
_CHANNEL_OF_COLOUR = {"red": 0, "green": 1, "blue": 2}


def write_video(path, seconds):
    """Write a video with a colour for each second: "..rr.b" is red from 2 to 4 s, then blue."""

    def draw(index, size):
        return np.full((*size, 3), _RGB_OF_LETTER[seconds[index // FPS]], np.uint8)

    return helpers.steady(path, len(seconds), FPS, size=_SIZE, draw=draw)


def sample_of(path, query, *spans, **fields):
    """Return a sample on a video file, labelled with these (start, end) pairs."""
    label = tuple(Span(*span) for span in spans)
    return Sample(path.name, query, label, path=path, **fields)


@dataclass(frozen=True)
class Question:
    """What a script answers."""

    query: str
    video: Video  # the frames that the model was shown, with their times
    seed: str | None  # None if the greedy answer is wanted


def spans_of_colour(question):
    """Return the spans in which the frames have the colour that the query names."""
    video = question.video
    channel = _CHANNEL_OF_COLOUR[question.query]
    shows_colour = video.frames[..., channel].mean(axis=(1, 2)) > 127
    edges = [*video.times, video.duration]

    spans = []
    for is_shown, run in groupby(range(len(video.times)), lambda index: shows_colour[index]):
        indices = list(run)
        if is_shown:
            spans.append(Span(edges[indices[0]], edges[indices[-1] + 1]))
    return spans


def as_text(spans):
    """Return spans as an answer, such as "2-4, 6-7" or "none"."""
    return ", ".join(f"{start:g}-{end:g}" for start, end in spans) or "none"


def find_colour(question):
    """Answer the query "red", "green" or "blue" perfectly. This is the default script."""
    return as_text(spans_of_colour(question))


def in_turn(*texts):
    """Return a script that gives these answers, one after another."""
    remaining = iter(texts)
    return lambda question: next(remaining)


class ScriptedModel:
    """A backend that answers by a script, and records what it was shown and asked."""

    local_model = None
    api_url = None

    def __init__(self, script=find_colour, name="scripted", **spec_settings):
        """`name` stands for the weights in cache keys. Keywords change the `InputSpec`."""
        spec = InputSpec(**{"fps": FPS, "sets": True} | spec_settings)
        self.script = script
        self.name = name
        self.prompt_builder = _PromptBuilder(spec)
        self.files = SimpleNamespace(own_window=spec.window)
        self.vocabulary = SimpleNamespace(ends=[_END_TOKEN])

        self.videos_read = []  # one for each forward pass over a video or a window
        self.questions = []

    @property
    def greedy_queries(self):
        """The queries that it has answered greedily, in order."""
        return [question.query for question in self.questions if question.seed is None]

    def cache_settings(self):
        return {"script": self.name}

    def is_cut_short(self, completion):
        return completion.answer[-1] != _END_TOKEN

    def prepare(self, video, *, for_scoring, shared):
        return video

    def open_session(self, prepared, *, train, known_features):
        self.videos_read.append(prepared)
        return _Session(self, prepared)


def model_set(student=None, teacher=None, **fields):
    """Return scripted models as a job holds them. They take one video at a time by default."""
    return ModelSet(student or ScriptedModel(), teacher, **{"videos_at_once": 1} | fields)


def failures_of(samples):
    """Return the tracker of bad videos that a job on these samples starts with."""
    return FailureTracker(group_by_video(samples))


class _PromptBuilder:
    """Takes frames at the spec's rate, in groups of two as Qwen does."""

    def __init__(self, spec):
        self.spec = spec
        self.geometry = SimpleNamespace(
            temporal_patch_size=2, reads_times=True, max_frames=lambda spec: spec.max_frames
        )

    def plan(self, duration, size):
        frame_count = min(round(duration * self.spec.fps), self.spec.max_frames)
        times = np.arange(frame_count) * (duration / frame_count)
        return FramePlan(tuple(times.tolist()), _SIZE)

    def video_tokens(self, samples):
        return 1

    def text(self, tokens):
        return "".join(chr(token) for token in tokens if token != _END_TOKEN)


class _Session:
    passes = 1

    def __init__(self, model, video):
        self._model = model
        self._video = video

    def answer(self, queries, temperature=0, seeds=()):
        if not temperature:
            seeds = [None] * len(queries)

        completions = []
        for query, seed in zip(queries, seeds, strict=True):
            question = Question(query, self._video, seed)
            self._model.questions.append(question)
            tokens = [ord(character) for character in self._model.script(question)]
            answer = (*tokens, _END_TOKEN)[: self._model.prompt_builder.spec.max_new_tokens]
            completions.append(Completion(query, answer))
        return completions
