"""The work that `index` gives the shared video runner: embedding one segment."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from threading import RLock

import numpy as np

from video_opd.data.samples import Sample, VideoSamples
from video_opd.inference.loaded_video import PassCounts
from video_opd.retrieval.encoder import Encoder
from video_opd.retrieval.frames import ChangedFrames
from video_opd.retrieval.manifest import Embedding, FileStamp
from video_opd.retrieval.segments import FRAMES_PER_SEGMENT, EmbeddedSegment
from video_opd.retrieval.shards import Rows
from video_opd.utils.errors import VideoError


@dataclass(frozen=True)
class OpenSegment:
    """A segment that has been decoded, or in a file that cannot seek, whose beginning has."""

    source: ChangedFrames
    frames: Iterator[np.ndarray]

    def close(self) -> PassCounts:
        """Close the file. No language model has made a pass."""
        self.source.reader.close()
        return PassCounts()


@dataclass(frozen=True)
class EncoderFeed:
    """The `RunnerModels` of an encoder. One segment has enough frames to fill its batches."""

    workers: int
    lock: AbstractContextManager[bool] = field(default_factory=RLock)
    max_videos: int = 1
    memory_remedy: str = "Give a smaller --encoder, or --device cpu"

    def batch_size(self) -> int:
        """Return 1, since segments are embedded one at a time."""
        return 1

    def halve_batches(self, failed_size: int) -> bool:
        """Return False, since there cannot be fewer."""
        return False

    def video_cost(self, samples: VideoSamples) -> int:
        """Return the same for every segment, since only decoding shows how much of it changes."""
        return FRAMES_PER_SEGMENT


@dataclass(frozen=True)
class Embedder:
    """The `VideoWork` of `index`. Each sample is one segment, and has no query."""

    encoder: Encoder
    embedding: Embedding
    models: EncoderFeed
    stamps: Mapping[Path, FileStamp | None]  # of the videos, from before they were fingerprinted

    def load(self, samples: Sequence[Sample]) -> OpenSegment:
        """Decode the segment, and keep its changed frames."""
        clip_ref = samples[0].clip_ref
        self._require_unchanged(clip_ref.path)

        source = ChangedFrames(clip_ref, self.embedding, self.encoder.frame_size)
        remaining_frames = iter(source)
        first_frames = list(islice(remaining_frames, FRAMES_PER_SEGMENT))
        return OpenSegment(source, chain(first_frames, remaining_frames))

    def run(self, samples: Sequence[Sample], video: OpenSegment) -> list[EmbeddedSegment]:
        """Return the segment's rows."""
        (sample,) = samples
        frame_vectors = self._embed(video.frames)
        self._require_unchanged(sample.clip_ref.path)

        assert sample.clip
        offset = sample.clip.start
        frame_indices = []
        spans = []
        for stretch in video.source.stretches():
            frame_indices.append(stretch.frame_index)
            spans.append(stretch.span.shifted(offset))
        times = np.array(spans, dtype=np.float64).reshape(-1, 2)

        reader = video.source.reader
        segment = EmbeddedSegment(
            rows=Rows(times, frame_vectors[frame_indices]),
            end=round(offset + reader.duration, 6),
            unread=[span.shifted(offset) for span in reader.unread],
            remarks=list(reader.remarks),
        )
        return [segment]

    def _require_unchanged(self, path: Path) -> None:
        # A camera may still be writing its latest file. That costs this video, and not the job.
        if FileStamp.of(path) != self.stamps[path]:
            raise VideoError(f"{path} changed while it was read. The next run will index it.")

    def _embed(self, frames: Iterator[np.ndarray]) -> np.ndarray:
        vectors: list[np.ndarray] = []
        while True:
            batch = list(islice(frames, self.encoder.frames_per_pass))
            if not batch:
                return np.concatenate(vectors)
            vectors.append(self.encoder.embed_frames(batch))
