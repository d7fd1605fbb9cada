"""`index --dry-run`: the time and the disk that indexing would take, from a short trial."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from video_opd.grounding.spans import Span
from video_opd.retrieval.encoder import Encoder
from video_opd.retrieval.frames import ChangedFrames
from video_opd.retrieval.manifest import Embedding, FileStamp, Manifest, VideoFile
from video_opd.retrieval.records import IndexEstimate
from video_opd.retrieval.request import IndexRequest, starting_manifest
from video_opd.retrieval.segments import count_segments
from video_opd.retrieval.update import Update, compare_with_index
from video_opd.utils.errors import UserError, VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import Container
from video_opd.video.fingerprints import spot_check_all, spot_check_of

Item = TypeVar("Item")

_MAX_VIDEOS_OPENED = 100
_TRIAL_CLIPS = 10
_FRAMES_PER_TRIAL_CLIP = 60
_BYTES_OF_TIMES = 16  # in each row
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class _OpenedVideo:
    """What opening a video has shown."""

    file: VideoFile
    duration: float
    can_seek: bool
    segment_count: int


@dataclass
class _Trial:
    """What decoding a few clips has shown."""

    video_seconds: float = 0.0
    decoding_seconds: float = 0.0
    change_count: int = 0


def estimate_indexing(request: IndexRequest) -> IndexEstimate:
    """Return what the request would take on one device. Nothing is written."""
    manifest = starting_manifest(request)
    update = _quick_update(request, manifest)
    estimate = IndexEstimate(
        videos=len(update.to_embed),
        hours=0.0,
        frames=0,
        seconds=0.0,
        bytes=0,
        moved=update.moved_count,
        removed=update.removed_count,
    )

    opened_videos = _open(_spread(update.to_embed, _MAX_VIDEOS_OPENED), manifest.embedding.fps)
    if not opened_videos:
        if update.to_embed and not manifest.shards:
            raise UserError(f"The videos cannot be read, such as {update.to_embed[0].path}.")
        return estimate

    # The videos that were not opened are taken to have as many seconds and segments in a byte.
    archive_scale = 1.0
    if len(update.to_embed) > _MAX_VIDEOS_OPENED:
        opened_bytes = sum(video.file.stamp.size for video in opened_videos)
        total_bytes = sum(video.stamp.size for video in update.to_embed)
        archive_scale = total_bytes / opened_bytes
    video_seconds = archive_scale * sum(video.duration for video in opened_videos)
    segment_count = archive_scale * sum(video.segment_count for video in opened_videos)

    encoder = Encoder(manifest.embedding, request.options.runtime)
    trial = _decode_some_clips(opened_videos, manifest.embedding, encoder.frame_size)
    seconds_per_frame, bytes_per_vector = _time_encoder(encoder)

    # The first frame of a segment is embedded, and then one for each change.
    scale = video_seconds / trial.video_seconds
    frame_count = round(segment_count + scale * trial.change_count)
    estimate["hours"] = round(video_seconds / _SECONDS_PER_HOUR, 4)
    estimate["frames"] = frame_count
    estimate["seconds"] = round(scale * trial.decoding_seconds + frame_count * seconds_per_frame, 1)
    estimate["bytes"] = frame_count * (bytes_per_vector + _BYTES_OF_TIMES)
    return estimate


def _quick_update(request: IndexRequest, manifest: Manifest) -> Update:
    """Return the update by spot checks alone, since a fingerprint reads all of a new video."""
    known_fingerprints = {}
    for fingerprint in manifest.footage:
        known_fingerprints[spot_check_of(fingerprint)] = fingerprint

    found = {}
    for path, spot_check in zip(request.videos, spot_check_all(request.videos), strict=True):
        stamp = FileStamp.of(path)
        if stamp:
            found[path] = VideoFile(path, known_fingerprints.get(spot_check, spot_check), stamp)
    return compare_with_index(request, manifest, found)


def _spread(items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most so many of the items, evenly spaced."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def _open(videos: Sequence[VideoFile], fps: float) -> list[_OpenedVideo]:
    """Return what is known of each video that can be opened."""
    opened_videos = []
    for video in videos:
        with suppress(VideoError), closing(Container(video.path, None)) as reader:
            segment_count = count_segments(reader, fps)
            opened_videos.append(
                _OpenedVideo(video, reader.duration, reader.can_seek, segment_count)
            )
    return opened_videos


def _decode_some_clips(
    videos: Sequence[_OpenedVideo], embedding: Embedding, size: tuple[int, int]
) -> _Trial:
    """Decode clips that lie evenly through all the footage, and count their changes."""
    clip_seconds = _FRAMES_PER_TRIAL_CLIP / embedding.fps
    clips = []
    for video in videos:
        clip_count = max(1, round(video.duration / clip_seconds))
        length = video.duration / clip_count
        for index in range(clip_count):
            # A later clip of a raw stream would be timed with all the footage before it.
            start = index * length if video.can_seek else 0.0
            clips.append(ClipRef(video.file.path, Span(start, start + length)))

    trial = _Trial()
    for clip in _spread(clips, _TRIAL_CLIPS):
        assert clip.clip
        trial.video_seconds += clip.clip.length
        started = time.perf_counter()
        trial.change_count += _count_changes(clip, embedding, size)
        trial.decoding_seconds += time.perf_counter() - started
    return trial


def _count_changes(clip: ClipRef, embedding: Embedding, size: tuple[int, int]) -> int:
    """Return how many frames after the clip's first would be embedded."""
    try:
        frames = ChangedFrames(clip, embedding, size)
        with closing(frames.reader):
            return sum(1 for _ in frames) - 1
    except VideoError:
        return 0


def _time_encoder(encoder: Encoder) -> tuple[float, int]:
    """Return the seconds that a frame takes, and the bytes of its vector."""
    width, height = encoder.frame_size
    frames = [np.zeros((height, width, 3), np.uint8)] * encoder.frames_per_pass

    # The first pass reads the weights, and chooses kernels.
    encoder.embed_frames(frames)
    started = time.perf_counter()
    vectors = encoder.embed_frames(frames)
    return (time.perf_counter() - started) / len(frames), vectors[0].nbytes
