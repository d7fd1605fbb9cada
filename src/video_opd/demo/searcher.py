"""Rebuilding the model that searches and labels: `python -m video_opd.demo.searcher FOLDER`.

It is the demo's teacher, trained further on windows of generated footage. It learns to give every
occurrence of a colour, or none, and to list what it sees. `train` has no labels for such a list,
so this module has a small training loop of its own.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from random import Random

import torch
import typer

from video_opd.config.model import ModelOptions
from video_opd.config.training import OptimizerOptions
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, SECONDS, make_footage, query_for
from video_opd.engine.prefill import load_models, prefill
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import DESCRIBE, NONE, write_answer
from video_opd.grounding.spans import Span
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.objectives.losses import cross_entropy
from video_opd.training.optimizer import Optimizer, learning_rate_at
from video_opd.utils.files import JsonObject, atomic
from video_opd.utils.progress import progress
from video_opd.video.decoding import Video, read_video

_BATCH_SIZE = 8
_FOOTAGE_SECONDS = 120
_FPS = 2  # at which `read_video` takes frames

# How many events a video has, and the most seconds that one lasts. Most videos are crowded.
_DENSITIES = [(27, 2.5), (22, 3.5), (14, 7.0), (7, 14.0)]


@dataclass(frozen=True)
class _Footage:
    """A long video, with the query whose square is on screen in each of its frames."""

    video: Video
    query_by_frame: list[str | None]


@dataclass(frozen=True)
class _Window:
    """A short video, with the query whose square is on screen in the middle of each second."""

    video: Video
    query_by_second: list[str | None]


def build(out: Path, videos: int = 200, steps: int = 4000) -> None:
    """Write the model to OUT."""
    torch.set_num_threads(1)
    rng = Random(0)

    # The frames are small enough to stay in memory, so the files are not kept.
    all_footage = []
    with tempfile.TemporaryDirectory() as folder:
        for index in range(videos):
            all_footage.append(_random_footage(Path(folder), index, rng))

    model = _load_teacher()
    options = OptimizerOptions(learning_rate=1.5e-3, weight_decay=0.05)
    optimizer = Optimizer(model, options)

    with progress("Training", steps) as advance:
        for step in range(1, steps + 1):
            # The gradients of a batch's windows add up, and the optimizer takes their mean.
            loss = 0.0
            for _ in range(_BATCH_SIZE):
                window = _random_window(rng.choice(all_footage), rng)
                loss += _forward_backward(model, window)

            optimizer.step(learning_rate_at(step, steps, options), _BATCH_SIZE)
            advance(f"loss {loss / _BATCH_SIZE:.3f}")

    weights = model.network.state_dict()
    with atomic(out) as scratch:
        model.files.save(scratch, model.network, weights, model.vocabulary.ends)


def _load_teacher() -> Model:
    """Return the demo's teacher, ready to train, with the settings that a searcher stores."""
    options = ModelOptions.from_flat(
        device="cpu",
        sets=True,
        window=SECONDS,
        describe_prompt="What is shown?",
        max_new_tokens=32,
    )
    files = ModelFiles(str(MODELS / "teacher"), options)
    (model,) = load_models([files], options.runtime)

    # A LoRA rank of 0 trains the whole language model.
    make_trainable(model, 0, 0, checkpointing=False)
    return model


def _random_footage(folder: Path, index: int, rng: Random) -> _Footage:
    event_count, max_event_seconds = rng.choice(_DENSITIES)

    # Some videos have few colours, so that those repeat within a window.
    colour_count = rng.choice([2, 3, 6])
    colours = rng.sample(list(COLOURS), colour_count)
    counts = dict.fromkeys(colours, event_count // colour_count)

    name = f"{index}.mp4"
    rows = make_footage(folder, name, _FOOTAGE_SECONDS, counts, seed=0, longest=max_event_seconds)
    video = read_video(folder / name)

    query_by_frame = []
    for time in video.times:
        query_by_frame.append(_query_on_screen(rows, time))
    return _Footage(video, query_by_frame)


def _query_on_screen(rows: Sequence[JsonObject], time: float) -> str | None:
    for row in rows:
        for start, end in row["spans"]:
            if start <= time < end:
                return row["query"]
    return None


def _random_window(footage: _Footage, rng: Random) -> _Window:
    # One window in six may be short, as the last one of a search is.
    short_seconds = rng.randint(2, SECONDS)
    seconds = rng.choice([SECONDS] * 5 + [short_seconds])
    frame_count = _FPS * seconds

    # Some windows skip frames, which gives them events of one second, and more repeats.
    stride = rng.choice([1, 1, 2, 3, 4])
    frames_spanned = frame_count * stride
    first = rng.randrange(len(footage.query_by_frame) - frames_spanned)
    taken = slice(first, first + frames_spanned, stride)

    times = [index / _FPS for index in range(frame_count)]
    frames = footage.video.frames[taken].copy()
    video = Video(frames, times, float(seconds))

    # Frames 1, 3, 5... are at 0.5 s, 1.5 s, 2.5 s...
    return _Window(video, footage.query_by_frame[taken][1::_FPS])


def _forward_backward(model: Model, window: _Window) -> float:
    """Add the gradient of the right answers about one window, and return their loss."""
    end_token = model.vocabulary.ends[0]
    prompt_builder = model.prompt_builder
    answers = _right_answers(window, prompt_builder.spec.answer_format)

    completions = []
    for query, text in answers.items():
        tokens = (*prompt_builder.answer(text), end_token)
        completions.append(Completion(query, tokens))

    # The session scores the completions a chunk at a time. `log_probs` is (tokens, vocabulary).
    def chunk_loss(chunk: slice, log_probs: torch.Tensor) -> torch.Tensor:
        token_ids: list[int] = []
        for completion in completions[chunk]:
            token_ids += completion.answer
        return cross_entropy(log_probs, torch.tensor(token_ids)).sum()

    session = prefill(model, model.prepare(window.video), train=True)
    return session.backward(chunk_loss, completions).item()


def _right_answers(window: _Window, answer_format: str) -> dict[str, str]:
    """Return the answer to each colour's query, and to the request to describe the window."""
    answers = {}
    for colour in COLOURS:
        query = query_for(colour)
        answers[query] = write_answer(answer_format, _spans_of(query, window.query_by_second))

    # A description names each square once, in the order in which they first appear.
    shown_queries = []
    for query_on_screen in window.query_by_second:
        if query_on_screen and query_on_screen not in shown_queries:
            shown_queries.append(query_on_screen)
    answers[DESCRIBE] = "\n".join(shown_queries) or NONE
    return answers


def _spans_of(query: str, query_by_second: Sequence[str | None]) -> list[Span]:
    """Return a span for each run of seconds in which the query's square is on screen."""
    spans = []
    start = 0
    for shown_query, seconds in groupby(query_by_second):
        end = start + len(list(seconds))
        if shown_query == query:
            spans.append(Span(start, end))
        start = end
    return spans


if __name__ == "__main__":
    typer.run(build)
