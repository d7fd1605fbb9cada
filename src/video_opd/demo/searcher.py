"""Rebuilds the model that searches and labels: `python -m video_opd.demo.searcher FOLDER`.

The demo's teacher goes on learning, on windows of generated footage: every occurrence of a colour, or none, and a list
of what it sees. `train` has no labels for that list, so this has a small loop of its own.
"""

import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer

from video_opd import read_video
from video_opd.config.model import ModelOptions
from video_opd.config.training import OptimizerOptions
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, SECONDS, make_footage
from video_opd.engine.prefill import load_models, prefill
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import DESCRIBE, NONE, write_answer
from video_opd.grounding.spans import Span
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.objectives.losses import cross_entropy
from video_opd.training.optimizer import Optimizer, learning_rate_at
from video_opd.utils.files import atomic
from video_opd.utils.progress import progress
from video_opd.video.decoding import Video

_SETTINGS: dict[str, Any] = {
    "device": "cpu",
    "sets": True,
    "window": SECONDS,
    "describe_prompt": "What is shown?",
    "max_new_tokens": 32,
}
_BATCH = 8

Shown = list[str | None]  # the query whose square is on screen, for each frame


def build(out: Path, videos: int = 200, steps: int = 4000) -> None:
    """Writes the model to OUT."""
    torch.set_num_threads(1)
    rng, options = Random(0), ModelOptions.from_flat(**_SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        footage = [_footage(Path(folder), index, rng) for index in range(videos)]
    (model,) = load_models([ModelFiles(str(MODELS / "teacher"), options)], options.runtime)
    make_trainable(model, 0, 0, checkpointing=False)
    settings = OptimizerOptions.model_validate({"learning_rate": 1.5e-3, "weight_decay": 0.05})
    optimizer = Optimizer(model, settings)
    with progress("Training", steps) as advance:
        for step in range(1, steps + 1):
            loss = sum(_learn(model, *_window(*rng.choice(footage), rng)) for _ in range(_BATCH))
            optimizer.step(learning_rate_at(step, steps, settings), _BATCH)
            advance(f"loss {loss / _BATCH:.3f}")
    with atomic(out) as scratch:
        model.files.save(scratch, model.network, model.network.state_dict(), model.vocabulary.ends)


def _footage(folder: Path, index: int, rng: Random) -> tuple[Video, Shown]:
    """Two minutes. Most are crowded with short events, and some have few colours, so that those repeat."""
    events, longest = rng.choice([(27, 2.5), (22, 3.5), (14, 7.0), (7, 14.0)])
    colours = rng.sample(list(COLOURS), rng.choice([2, 3, 6]))
    counts = dict.fromkeys(colours, events // len(colours))
    rows = make_footage(folder, f"{index}.mp4", 120, counts, seed=0, longest=longest)
    video = read_video(folder / f"{index}.mp4")
    events_at = (
        (r["query"] for r in rows for start, end in r["spans"] if start <= t < end)
        for t in video.times
    )
    return video, [next(its, None) for its in events_at]


def _window(video: Video, shown: Shown, rng: Random) -> tuple[Video, Shown]:
    """With what each second shows at its middle. Some skip frames, for events of one second and for more repeats."""
    count, skip = (
        2 * rng.choice([SECONDS] * 5 + [rng.randint(2, SECONDS)]),
        rng.choice([1, 1, 2, 3, 4]),
    )
    first = rng.randrange(len(shown) - count * skip)
    taken = slice(first, first + count * skip, skip)
    return Video(
        video.frames[taken].copy(), [index / 2 for index in range(count)], count / 2
    ), shown[taken][1::2]


def _learn(model: Model, video: Video, seconds: Shown) -> float:
    answer_format = model.prompt_builder.spec.answer_format
    answers = {
        f"the {c} square": write_answer(answer_format, _runs(seconds, f"the {c} square"))
        for c in COLOURS
    }
    answers[DESCRIBE] = "\n".join(dict.fromkeys(filter(None, seconds))) or NONE
    branches = [
        Completion(q, (*model.prompt_builder.answer(text), model.vocabulary.ends[0]))
        for q, text in answers.items()
    ]

    def loss(some: slice, log_probs: torch.Tensor) -> torch.Tensor:
        return cross_entropy(
            log_probs, torch.tensor([token for b in branches[some] for token in b.answer])
        ).sum()

    return prefill(model, model.prepare(video), train=True).backward(loss, branches).item()


def _runs(seconds: Sequence[str | None], query: str) -> list[Span]:
    runs = (
        [second for second, _ in run]
        for its, run in groupby(enumerate(seconds), lambda s: s[1])
        if its == query
    )
    return [Span(run[0], run[-1] + 1) for run in runs]


if __name__ == "__main__":
    typer.run(build)
