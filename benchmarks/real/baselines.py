"""Baselines with no pretrained model: a blind guess and a pixel regression."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from benchmarks.real.datasets import Dataset, read_frames
from benchmarks.real.results import Result, ious
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span, iou
from video_opd.video.decoding import duration_of

Predict = Callable[[Sample], Span]
Fit = Callable[..., Predict]  # takes the training samples, and then its settings

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])


def tuned(dataset: Dataset, part: str, fit: Fit, grid: dict[str, Sequence[Any]]) -> Result:
    """Fit with every combination of settings, and test the one that is best on validation."""
    train = dataset.labelled(part)
    val = dataset.labelled("val")
    test = dataset.labelled("test")

    trials = []
    for values in product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        started = time.process_time()
        predict = fit(train, **settings)
        seconds = time.process_time() - started

        val_miou = 100 * fmean(ious(val, [predict(sample) for sample in val]))
        trials.append((val_miou, seconds, settings, predict))

    val_miou, seconds, settings, predict = max(trials, key=lambda trial: trial[0])
    test_ious = ious(test, [predict(sample) for sample in test])
    return Result(test_ious, val_miou, seconds, settings, notes={"trials": len(trials)})


def blind_guess(dataset: Dataset, part: str) -> Result:
    """Score one fixed span for each query, as a share of the video's length."""
    return tuned(dataset, part, _fit_blind, {})


def pixel_regression(dataset: Dataset, part: str) -> Result:
    """Score a kernel ridge regression that predicts whether each frame is in the span.

    Its inputs are the frame's 16×12 grey pixels, and how they change.
    """
    grid: dict[str, Sequence[Any]] = {
        "fps": (4, 8),
        "gamma": (0.3, 1.0),
        "alpha": (0.1, 1.0),
        "threshold": (0.3, 0.4, 0.5),
    }
    return tuned(dataset, part, _fit_pixels, grid)


def _fit_blind(train: list[Sample]) -> Predict:
    # Each candidate starts and ends at a multiple of a fortieth of the video.
    edges = np.linspace(0, 1, 41)
    candidates = [Span(start, end) for start, end in product(edges, edges) if start < end]

    best_shares = {}
    for query in {sample.query for sample in train}:
        labels = [_as_shares(sample) for sample in train if sample.query == query]
        totals = [_total_iou(candidate, labels) for candidate in candidates]
        best_shares[query] = candidates[int(np.argmax(totals))]

    def predict(sample: Sample) -> Span:
        duration = duration_of(sample.clip_ref)
        start, end = best_shares[sample.query]
        return Span(start * duration, end * duration)

    return predict


def _total_iou(candidate: Span, labels: list[Span]) -> float:
    return sum(iou(candidate, label) for label in labels)


def _as_shares(sample: Sample) -> Span:
    duration = duration_of(sample.clip_ref)
    start, end = sample.spans[0]
    return Span(start / duration, end / duration)


def _fit_pixels(
    train: list[Sample], fps: int, gamma: float, alpha: float, threshold: float
) -> Predict:
    regressions = {}
    for query in {sample.query for sample in train}:
        samples = [sample for sample in train if sample.query == query]
        features = np.concatenate(
            [_pixel_features(sample.clip_ref.path, fps) for sample in samples]
        )
        targets = np.concatenate([_frames_inside(sample, fps) for sample in samples])

        # The kernel's width is relative to the spread of the features.
        scaled_gamma = gamma / features.var(axis=0).sum()
        regression = KernelRidge(alpha, kernel="rbf", gamma=scaled_gamma)
        regressions[query] = regression.fit(features, targets)

    def predict(sample: Sample) -> Span:
        scores = regressions[sample.query].predict(_pixel_features(sample.clip_ref.path, fps))
        first, last = _best_run(scores - threshold)

        # A boundary is halfway between a frame inside the span and the next one outside it.
        return Span(max(0.0, (first - 0.5) / fps), (last + 0.5) / fps)

    return predict


@cache
def _pixel_features(path: Path, fps: int) -> np.ndarray:
    """Return each frame's difference from the video's mean and from both its neighbours."""
    frames = read_frames(path, fps, (16, 12))
    grey = (frames @ _GREY_WEIGHTS).reshape(len(frames), -1)
    change = np.abs(np.diff(grey, axis=0, prepend=grey[:1], append=grey[-1:]))

    parts = [grey - grey.mean(axis=0), change[:-1], change[1:]]
    return np.concatenate([part / (part.std() + 1e-6) for part in parts], axis=1).astype(np.float32)


def _frames_inside(sample: Sample, fps: int) -> np.ndarray:
    times = np.arange(len(_pixel_features(sample.clip_ref.path, fps))) / fps
    start, end = sample.spans[0]
    return ((start <= times) & (times <= end)).astype(np.float32)


def _best_run(scores: np.ndarray) -> tuple[int, int]:
    """Return the first and last index of the consecutive scores with the largest sum."""
    # sums[first, last] is the sum of scores[first : last + 1].
    totals = np.concatenate([[0.0], np.cumsum(scores)])
    sums = totals[None, 1:] - totals[:-1, None]
    sums[np.tril_indices(len(scores), k=-1)] = -np.inf
    first, last = np.unravel_index(np.argmax(sums), sums.shape)
    return int(first), int(last)
