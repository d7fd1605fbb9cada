"""Comparing a set of fast paths with the plain path, on a miniature of a model.

A trial does all that a job would: it reads two videos together, answers queries, scores answers and
backpropagates a loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from video_opd.config.model import RuntimeOptions
from video_opd.distributed.sharding import layers_of
from video_opd.engine.plain import PlainSession
from video_opd.engine.session import Completion, LocalSession, LossRequest, torch_modes
from video_opd.engine.shared import SharedSession
from video_opd.models.fast_paths import FastPath, FastPathStatus, report_of
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.miniature import MiniatureFiles
from video_opd.models.model import Model, Placement
from video_opd.models.tuning import make_trainable
from video_opd.utils.batching import run_batched
from video_opd.video.decoding import Video

_QUERIES = ["a door opens", "someone in a red coat walks up the stairs"]
_ANSWERS = ["1.5 - 4", "20"]
_FRAME_COUNTS = (4, 2)
_FRAME_SIZE = (96, 64)

# The relative errors that rounding explains. On a GPU, fp32 convolutions have only TF32's digits.
_BF16_TOLERANCE = 0.1
_FP32_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


@dataclass(frozen=True)
class _Outcome:
    """What one path made of the trial's videos."""

    sessions: list[LocalSession]
    answers: list[list[Completion]]  # greedy, by video
    log_probs: Tensor
    gradient: Tensor


class Trial:
    """Runs the plain path once, and then any fast paths against it."""

    def __init__(self, files: ModelFiles, options: RuntimeOptions) -> None:
        self._files = MiniatureFiles(files)
        self._options = options
        self._videos = [_noise(files, count) for count in _FRAME_COUNTS]

        # With several end tokens pooled, the likeliest token would not be the greedy one.
        vocabulary = shared_vocabulary(files)
        self._vocabulary = replace(vocabulary, ends=vocabulary.ends[:1])

        self._completions = []
        for query, answer in zip(_QUERIES, _ANSWERS, strict=True):
            tokens = tuple(files.prompt_builder.answer(answer))
            # A second answer to each query makes completions share their question.
            self._completions.append(Completion(query, tokens))
            self._completions.append(Completion(query, tokens[::-1]))

        plain_model = self._load([])
        self._expected = self._run(plain_model)
        self._tolerance = _FP32_TOLERANCE[plain_model.device.type]
        if plain_model.dtype == torch.bfloat16:
            self._tolerance = _BF16_TOLERANCE

    def disagreement(self, paths: list[FastPath]) -> str | None:
        """Return how these fast paths differ from the plain one, or None if they agree."""
        outcome = self._run(self._load(paths))
        errors = {
            "log-probabilities": _relative_error(outcome.log_probs, self._expected.log_probs),
            "gradients": _relative_error(outcome.gradient, self._expected.gradient),
            "answers": self._shortfall(outcome.answers),
        }
        for name, error in errors.items():
            # An error that is NaN fails this comparison too.
            if not error <= self._tolerance:
                return f"its {name} differ from the plain path's by {error:.2g}"
        return None

    def _load(self, paths: list[FastPath]) -> Model:
        """Return a trainable miniature with these fast paths. With none, it takes the plain one."""
        engine = "auto" if paths else "plain"
        options = self._options.model_copy(update={"engine": engine})
        report = report_of(paths, FastPathStatus(status="ok", reason=""))
        with torch_modes(gradient=False):
            model = Model(self._files, Placement(), self._vocabulary, options, None, report)
            make_trainable(model, lora_rank=0, lora_alpha=0, checkpointing=True)

        # The embedding's gradient would be far the largest tensor here, and shows nothing more.
        model.network.get_input_embeddings().requires_grad_(requires_grad=False)
        return model

    def _run(self, model: Model) -> _Outcome:
        tasks = [partial(self._read_and_answer, model, video) for video in self._videos]
        sessions, answers = zip(*run_batched(tasks, len(tasks)), strict=True)

        log_probs = []
        requests = []
        for session in sessions:
            # The banned tokens' scores are so far below the rest that they would swamp the error.
            scores = session.log_probs(self._completions).clamp(min=-100)
            # What all the answers' tokens have in common would hide what differs.
            log_probs.append(scores - scores.mean(dim=0))
            requests.append(LossRequest(session, self._loss, self._completions))
        LocalSession.backward_together(requests)

        gradients = []
        for layer in layers_of(model.network):
            for weight in layer.parameters():
                gradients.append(weight.grad.flatten().float())
        return _Outcome(
            sessions=list(sessions),
            answers=list(answers),
            log_probs=torch.cat(log_probs),
            gradient=torch.cat(gradients),
        )

    def _read_and_answer(self, model: Model, video: Video) -> tuple[LocalSession, list[Completion]]:
        prefix = model.prepare(video)
        if not model.family:
            # The plain path judges the others' answers, and needs none of its own.
            return PlainSession(model, prefix, train=True), []

        session = SharedSession(model, prefix, model.features(prefix), train=True)
        answers = session.answer(_QUERIES)
        session.expect(self._completions)
        return session, answers

    def _loss(self, part: slice, log_probs: Tensor) -> Tensor:
        """Return the cross-entropy of the trial's answers."""
        tokens: list[int] = []
        for completion in self._completions[part]:
            tokens += completion.answer
        rows = range(len(tokens))
        return -log_probs[rows, tokens].sum()

    def _shortfall(self, answers_by_video: Sequence[list[Completion]]) -> float:
        """Return how much less likely the plain path finds the greedy tokens than its own best."""
        # Comparing the tokens themselves would fail wherever rounding decides a near tie.
        shortfalls = []
        for session, answers in zip(self._expected.sessions, answers_by_video, strict=True):
            best = session.log_probs(answers).max(dim=1).values
            shortfalls.append(best - session.token_log_probs(answers))
        return torch.cat(shortfalls).mean().item()


def _noise(files: ModelFiles, frame_count: int) -> Video:
    """Return a short video of random pixels, in the frames that the model would ask for."""
    duration = frame_count / files.spec.fps
    plan = files.prompt_builder.geometry.plan(files.spec, duration, _FRAME_SIZE)

    width, height = plan.size
    shape = (len(plan.times), height, width, 3)
    rng = np.random.default_rng(frame_count)
    frames = rng.integers(256, size=shape, dtype=np.uint8)
    return Video(frames, list(plan.times), duration)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()
