"""Aligning the vision features with the labels, in closed form, before the first step.

What tells one phase of an action from the next is a tiny part of a frame's features, beside what
tells one scene from another. Gradient descent is slow to find it, and a ridge regression finds it
at once. The regression predicts three cues for each frequent query: that its event starts at a
frame, goes on, or ends there. Each cue is then added to the visual tokens, along a direction of its
own, where the language model soon learns to read it.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from random import Random

import torch
from torch import Tensor

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video, normalize_query
from video_opd.data.windows import events_of
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.grounding.spans import Span
from video_opd.inference.loaded_video import LoadedVideo, load_video
from video_opd.inference.model_set import ModelSet
from video_opd.inference.runner import run_over_videos
from video_opd.models.feature_adapter import RANK
from video_opd.models.model import Model

log = logging.getLogger(__name__)

_CUES_PER_QUERY = 3
_MAX_QUERIES = RANK // _CUES_PER_QUERY
_MIN_VIDEOS_PER_QUERY = 3  # with fewer, a regression would learn only to recognise the videos
_MAX_CLIPS = 1000

# These were chosen on GolfDB's validation videos.
_RIDGE = 3e-4  # as a share of the frames' total variance
_TOKEN_PENALTY = 0.2  # on how much a cue differs between the tokens of one frame
_CUE_STRENGTH = 0.55  # the length of all cues together, as a share of a token's

_SAMPLED_TOKENS = 8  # of each frame, to estimate that difference


@dataclass(frozen=True)
class ClipFeatures:
    """What the regression needs of one clip. A frame is a group, in a model that merges frames."""

    means: Tensor  # frames × width, of each frame's tokens
    deviations: Tensor  # tokens × width, of some tokens from their frame's mean
    times: Tensor  # frames
    duration: float
    is_whole: bool = True  # whether all its footage could be read


@dataclass(frozen=True)
class FeatureWork:
    """The `VideoWork` that encodes a clip. The language model does not run."""

    models: ModelSet

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' clip."""
        return load_video(self.models, samples, for_teachers=False)

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[ClipFeatures]:
        """Return the clip's features, once for each sample."""
        model = self.models.trainable_student
        assert model.family
        assert model.feature_adapter

        features = model.features(video.prepared[self.models.student])
        frame_count = len(features)
        embeddings = model.family.levels(features)[0]
        tokens = model.feature_adapter.inputs(embeddings).cpu().unflatten(0, (frame_count, -1))

        means = tokens.mean(dim=1)
        generator = torch.Generator().manual_seed(samples[0].line)
        sampled = torch.randperm(tokens.shape[1], generator=generator)[:_SAMPLED_TOKENS]
        deviations = tokens[:, sampled] - means[:, None]

        footage = video.videos[self.models.student]
        frame_times = torch.tensor(footage.times)
        group_size = model.prompt_builder.geometry.temporal_patch_size
        times = torch.stack([group.mean() for group in frame_times.split(group_size)])

        is_whole = not footage.unread
        clip = ClipFeatures(means, deviations.flatten(0, 1), times, video.duration, is_whole)
        return [clip] * len(samples)


class CueRegression:
    """The sums of a ridge regression from a frame's mean token to each query's cues.

    It has no intercept, since a projector may have no bias to keep one in.
    """

    def __init__(self, queries: Sequence[str], width: int) -> None:
        self._query_indices = {query: index for index, query in enumerate(queries)}

        # Over all frames.
        self._frame_count = 0.0
        self._feature_sum = torch.zeros(width, dtype=torch.float64)
        self._gram = torch.zeros(width, width, dtype=torch.float64)
        self._token_gram = torch.zeros(width, width, dtype=torch.float64)

        # For each query, over the frames of the clips that are labelled for it.
        shape = (len(queries), _CUES_PER_QUERY)
        self._labelled_counts = torch.zeros(len(queries), dtype=torch.float64)
        self._labelled_sums = torch.zeros(len(queries), width, dtype=torch.float64)
        self._cue_sums = torch.zeros(shape, dtype=torch.float64)
        self._products = torch.zeros(*shape, width, dtype=torch.float64)

    def add(self, clip: ClipFeatures, samples: Sequence[Sample], weight: float = 1.0) -> None:
        """Add one clip's frames, with the cues that its samples' labels give."""
        means = clip.means.double()
        deviations = clip.deviations.double()
        frame_count = weight * len(means)
        weighted_means = weight * means

        self._frame_count += frame_count
        self._feature_sum += weighted_means.sum(dim=0)
        self._gram += weighted_means.T @ means
        self._token_gram += deviations.T @ deviations * (frame_count / len(deviations))

        for sample in samples:
            index = self._query_indices[normalize_query(sample.query)]
            cues = frame_cues(events_of(sample), clip.times, clip.duration).double()
            self._labelled_counts[index] += frame_count
            self._labelled_sums[index] += weighted_means.sum(dim=0)
            self._cue_sums[index] += weight * cues.sum(dim=1)
            self._products[index] += cues @ weighted_means

    @property
    def token_length(self) -> float:
        """The root mean square of the tokens' lengths."""
        squares = self._gram.trace() + self._token_gram.trace()
        return float(squares / self._frame_count) ** 0.5

    def solve(self) -> Tensor:
        """Return each cue's weights, for a mean square of 1. A cue that says nothing gets zeros."""
        # Σ (cue − its mean) · features, as cues × width
        mean_cues = self._cue_sums / self._labelled_counts.clamp(min=1)[:, None]
        centred = self._products - mean_cues[:, :, None] * self._labelled_sums[:, None, :]
        covariances = centred.flatten(0, 1)
        # A cue that never varies, such as the start of an event that fills its clip, says nothing.
        is_varying = (mean_cues > 0) & (mean_cues < 1)
        covariances[~is_varying.flatten()] = 0

        # weights = covariances · (XᵀX + token penalty · DᵀD + ridge · I)⁻¹, where X holds the
        # frames' means and D the tokens' deviations from them. The language model reads single
        # tokens, so a cue should not show only in their mean.
        variance = self._gram.trace() - self._feature_sum.square().sum() / self._frame_count
        identity = torch.eye(len(self._gram), dtype=torch.float64)
        penalised = self._gram + _TOKEN_PENALTY * self._token_gram + _RIDGE * variance * identity
        weights = covariances @ torch.linalg.pinv(penalised, hermitian=True)

        mean_squares = ((weights @ self._gram) * weights).sum(dim=1) / self._frame_count
        is_predicted = mean_squares > 0
        weights[is_predicted] /= mean_squares[is_predicted, None].sqrt()
        return weights.float()


def frame_cues(events: Sequence[Span], times: Tensor, duration: float) -> Tensor:
    """Return how far each frame is at a start, inside an event and at an end, as 3 × frames."""
    step = duration / len(times)
    at_start = torch.zeros_like(times)
    inside = torch.zeros_like(times)
    at_end = torch.zeros_like(times)

    # A frame stands for half a step on either side of its time.
    frame_starts = (times - step / 2).clamp(min=0)
    frame_ends = (times + step / 2).clamp(max=duration)

    for event in events:
        overlap = frame_ends.clamp(max=event.end) - frame_starts.clamp(min=event.start)
        inside += overlap.clamp(min=0) / (frame_ends - frame_starts)

        # A boundary is shared by its two nearest frames. At a clip's edge it may be only a cut.
        if event.start > 0:
            at_start += (1 - (times - event.start).abs() / step).clamp(min=0)
        if event.end < duration - step / 2:
            at_end += (1 - (times - event.end).abs() / step).clamp(min=0)
    return torch.stack([at_start, inside, at_end]).clamp(max=1)


def frequent_queries(samples: Sequence[Sample]) -> list[str]:
    """Return the queries whose events are labelled in enough videos, the most frequent first."""
    videos_by_query = defaultdict(set)
    for sample in samples:
        if sample.spans:
            videos_by_query[normalize_query(sample.query)].add(sample.video_name)

    counts = {query: len(videos) for query, videos in videos_by_query.items()}
    frequent = [query for query, count in counts.items() if count >= _MIN_VIDEOS_PER_QUERY]
    return sorted(frequent, key=counts.__getitem__, reverse=True)[:_MAX_QUERIES]


def awaits_alignment(model: Model) -> bool:
    """Return whether the model has a feature adapter that has not been fitted."""
    return model.feature_adapter is not None and not model.feature_adapter.is_fitted


def align_features(
    models: ModelSet, samples: Sequence[Sample], failures: FailureTracker, seed: int
) -> bool:
    """Fit the student's feature adapter anew, and return whether there was anything to fit it to.

    It learns from the labels and from the teacher's checked answers.
    """
    model = models.trainable_student
    adapter = model.feature_adapter
    assert adapter
    # The regression must see the features as the projector gives them.
    adapter.down.zero_()
    adapter.up.zero_()
    model.weights_changed()

    # A second fit keeps the queries, since the warm student has learned where each one's cues lie.
    answered = _labelled_by_teacher(samples)
    queries = adapter.queries or frequent_queries(samples) or frequent_queries(answered)
    labelled_clips = _clips_for(queries, samples, seed)
    answered_clips = _clips_for(queries, answered, seed)

    # However many the teacher's answers are, together they count no more than the labels.
    answer_weight = 1.0
    if 0 < len(labelled_clips) < len(answered_clips):
        answer_weight = len(labelled_clips) / len(answered_clips)

    regression = CueRegression(queries, model.files.width)
    clip_count = 0
    for clips, weight in ((labelled_clips, 1.0), (answered_clips, answer_weight)):
        chosen = chain.from_iterable(clips)
        for clip in run_over_videos("Aligning features", chosen, FeatureWork(models), failures):
            if clip.results:
                regression.add(clip.results[0], clip.samples, weight)
                clip_count += 1
    if not clip_count:
        log.warning(
            "--align-features does nothing, since no query is labelled in %d of the readable "
            "videos that are trained on.",
            _MIN_VIDEOS_PER_QUERY,
        )
        return False

    # A model that was aligned before must get other directions than those that it already reads.
    direction_seed = Random(f"{seed} {model.files.hash}").getrandbits(63)
    down, up = _adapter_weights(regression, direction_seed)
    adapter.down[: len(down)] = down
    adapter.up[:, : len(down)] = up
    adapter.queries = queries
    model.weights_changed()
    log.info("Aligned the features with %d queries, on %d clips.", len(queries), clip_count)
    return True


def _labelled_by_teacher(samples: Sequence[Sample]) -> list[Sample]:
    """Return the unlabelled samples that the teacher passed on, with its answers as labels."""
    answered = []
    for sample in samples:
        spans = sample.verdict.spans
        if not sample.labelled and sample.verdict.passed and spans is not None:
            answered.append(replace(sample, spans=spans, absent=not spans))
    return answered


def _clips_for(queries: Sequence[str], samples: Sequence[Sample], seed: int) -> list[VideoSamples]:
    """Return a limited number of the clips that are labelled for any of the queries."""
    labelled = []
    for sample in samples:
        if sample.labelled and normalize_query(sample.query) in queries:
            labelled.append(sample)

    clips = group_by_video(labelled)
    if len(clips) > _MAX_CLIPS:
        return Random(seed).sample(clips, _MAX_CLIPS)
    return clips


@on_rank0_and_broadcast  # since ranks on different machines may round differently
def _adapter_weights(regression: CueRegression, seed: int) -> tuple[Tensor, Tensor]:
    """Return the weights that read the cues, and the directions that those are written along."""
    down = regression.solve()  # cues × width
    cue_count, width = down.shape

    generator = torch.Generator().manual_seed(seed)
    directions = torch.randn(width, cue_count, generator=generator)
    directions /= directions.norm(dim=0)
    used_count = int(down.any(dim=1).sum())
    length = _CUE_STRENGTH * regression.token_length / max(used_count, 1) ** 0.5
    return down, directions * length
