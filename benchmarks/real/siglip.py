"""The baseline that an engineer would try first: a small head on frozen SigLIP 2 features."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import SiglipVisionModel

from benchmarks.real.baselines import Predict, tuned
from benchmarks.real.datasets import Dataset, read_frames
from benchmarks.real.results import Result
from video_opd.data.samples import Sample, group_by_video
from video_opd.grounding.spans import Span
from video_opd.utils.files import atomic

ENCODER = "google/siglip2-base-patch16-224"
_FPS = 4
_SIDE = 224
_WIDTH = 64


class BoundaryHead(nn.Module):
    """Temporal convolutions that score each frame as the start and as the end of each query."""

    def __init__(self, feature_width: int, queries: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Dropout(dropout),
            nn.Conv1d(feature_width, _WIDTH, 1),
            nn.GELU(),
            nn.Conv1d(_WIDTH, _WIDTH, 5, padding=2),
            nn.GELU(),
            nn.Conv1d(_WIDTH, 2 * queries, 5, padding=2),
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return log-probabilities over the frames, as queries × 2 × frames."""
        # Less the video's mean, the features tell of the pose and not of the scene.
        centred = features - features.mean(dim=0)
        scores = self.layers((centred / centred.std()).T)
        return scores.log_softmax(dim=-1).unflatten(0, (-1, 2))


def siglip_head(dataset: Dataset, part: str) -> Result:
    """Score the head. Its time includes encoding the videos that it is trained on."""
    features, seconds_per_video = _encode_videos(dataset)
    grid: dict[str, Sequence[Any]] = {
        "learning_rate": (3e-4, 1e-3),
        "dropout": (0.2, 0.5),
        "epochs": (15, 60),
    }
    result = tuned(dataset, part, partial(_fit_head, features=features), grid)

    encoding_seconds = seconds_per_video * len(group_by_video(dataset.labelled(part)))
    return replace(result, cpu_seconds=result.cpu_seconds + encoding_seconds)


def _encode_videos(dataset: Dataset) -> tuple[dict[str, Tensor], float]:
    """Return each video's features by its file name, and the mean CPU time that one took."""
    path = dataset.folder / "siglip.safetensors"
    if not path.exists():
        encoder = SiglipVisionModel.from_pretrained(ENCODER, dtype=torch.bfloat16)
        started = time.process_time()
        encoded = {
            video.name: _encode(encoder, video) for video in sorted(dataset.videos.glob("*.mp4"))
        }
        encoded["seconds"] = torch.tensor((time.process_time() - started) / len(encoded))
        with atomic(path) as scratch:
            save_file(encoded, scratch)

    features = load_file(path)
    return features, features.pop("seconds").item()


@torch.no_grad()
def _encode(encoder: Any, video: Path) -> Tensor:
    frames = torch.from_numpy(read_frames(video, _FPS, (_SIDE, _SIDE)))
    pixels = frames.permute(0, 3, 1, 2) / 127.5 - 1
    return encoder(pixels.to(encoder.dtype)).pooler_output.float().contiguous()


def _fit_head(
    train: list[Sample],
    features: dict[str, Tensor],
    learning_rate: float,
    dropout: float,
    epochs: int,
) -> Predict:
    torch.manual_seed(0)
    queries = sorted({sample.query for sample in train})
    feature_width = features[train[0].clip_ref.path.name].shape[1]
    head = BoundaryHead(feature_width, len(queries), dropout)
    optimizer = torch.optim.AdamW(head.parameters(), learning_rate, weight_decay=0.05)

    videos = group_by_video(train)
    for epoch in range(epochs):
        for samples in Random(epoch).sample(videos, len(videos)):
            log_probs = head(features[samples[0].clip_ref.path.name])
            losses = [
                _boundary_loss(log_probs[queries.index(sample.query)], sample.spans[0])
                for sample in samples
            ]
            torch.stack(losses).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    head.eval()

    @torch.no_grad()
    def predict(sample: Sample) -> Span:
        log_probs = head(features[sample.clip_ref.path.name])
        return _likeliest_span(log_probs[queries.index(sample.query)])

    return predict


def _boundary_loss(log_probs: Tensor, label: Span) -> Tensor:
    """Return the cross-entropy of the start and the end."""
    # The target shares each boundary between its two nearest frames.
    frames = torch.arange(log_probs.shape[1])
    boundaries = (torch.tensor(label) * _FPS).clamp(max=len(frames) - 1)
    targets = (1 - (frames - boundaries[:, None]).abs()).clamp(min=0)
    return -(targets * log_probs).sum()


def _likeliest_span(log_probs: Tensor) -> Span:
    """Return the best start and later end, each refined to the mean of the frames beside it."""
    frames = torch.arange(log_probs.shape[1])
    joint = log_probs[0, :, None] + log_probs[1, None, :]  # (start frames, end frames)
    joint = joint.masked_fill(frames[:, None] >= frames, -torch.inf)
    peaks = torch.tensor(divmod(int(joint.argmax()), len(frames)))

    is_far = (frames - peaks[:, None]).abs() > 1
    weights = log_probs.masked_fill(is_far, -torch.inf).softmax(dim=-1)
    start, end = ((weights * frames).sum(dim=-1) / _FPS).tolist()
    return Span(start, end)
