"""Thumbnails and playable segments of any video that can be read, in its true times.

A browser cannot play much camera footage, and it has its own idea of time in the rest. So every
video is decoded as the models see it, and encoded again in short segments that the page joins.
"""

import io
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from video_opd.grounding.spans import Span
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import TimedFrame
from video_opd.video.decoding import VideoReader, duration_of, frame_count, open_clip
from video_opd.video.scaling import BT709, Scaler

# Shorter segments start sooner, but each one is decoded from the keyframe before it.
SEGMENT_SECONDS = 3

_SEGMENT_SIDE = 960  # the longer side of a frame, at most
_THUMBNAIL_SIDE = 320
_THUMBNAIL_QUALITY = 80
_THUMBNAIL_CLIP_SECONDS = 0.1

_MAX_FPS = 30
_TICKS_PER_SECOND = 1000

# Without B-frames, each packet is shown in the order in which it is stored. The rate's limit keeps
# a segment under 2 MB.
_ENCODER_OPTIONS = {
    "preset": "ultrafast",
    "tune": "zerolatency",
    "crf": "24",
    "maxrate": "4M",
    "bufsize": "4M",
}
_FRAGMENTED_MP4 = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}

# The caches are in memory, so that no footage is left on the disk after a kill.
_CACHED_SEGMENTS = 128
_CACHED_THUMBNAILS = 1024
_CACHED_DURATIONS = 1024


class Footage(NamedTuple):
    """A whole video as it is now. Once its file changes, what was cached of it is not used."""

    video: ClipRef
    changed_ns: int
    size: int

    def part(self, start: float, seconds: float) -> ClipRef:
        """Return a reference to so many seconds of the video, from `start` on."""
        return self.video._replace(clip=Span(start, start + seconds))


@lru_cache(_CACHED_DURATIONS)
def duration(footage: Footage) -> float:
    """Return the video's true length in seconds."""
    return duration_of(footage.video)


@lru_cache(_CACHED_THUMBNAILS)
def thumbnail(footage: Footage, time: float) -> bytes:
    """Return the frame that is on screen at `time`, as a small JPEG."""
    with closing(open_clip(footage.part(time, _THUMBNAIL_CLIP_SECONDS))) as reader:
        (shown,) = reader.frames_at([0.0])
        scaler = Scaler(reader, _fitted_size(reader.size, _THUMBNAIL_SIDE))
        pixels = scaler.to_rgb(shown.frame)

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=_THUMBNAIL_QUALITY)
    return file.getvalue()


@lru_cache(_CACHED_SEGMENTS)
def segment(footage: Footage, index: int) -> bytes:
    """Return a segment as silent H.264 in a fragmented MP4, with times from its own start."""
    file = io.BytesIO()
    with (
        closing(open_clip(footage.part(index * SEGMENT_SECONDS, SEGMENT_SECONDS))) as reader,
        av.open(file, "w", format="mp4", options=_FRAGMENTED_MP4) as output,
    ):
        size = _fitted_size(reader.size, _SEGMENT_SIDE)
        stream = _add_stream(output, size)
        scaler = Scaler(reader, size)
        reformatter = VideoReformatter()

        packets = []
        for shown in _distinct_frames(reader):
            pixels = scaler.to_rgb(shown.frame)
            packets += stream.encode(_to_yuv(pixels, shown.time, reformatter))
        packets += stream.encode()

        _stretch_to_fill(packets, reader.duration)
        output.mux(packets)
    return file.getvalue()


def _fitted_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """Return the size scaled down to fit, with the even sides that H.264 needs."""
    width, height = size
    scale = min(1.0, max_side / max(width, height))
    half_width = max(1, round(width * scale / 2))
    half_height = max(1, round(height * scale / 2))
    return 2 * half_width, 2 * half_height


def _add_stream(output: av.container.OutputContainer, size: tuple[int, int]) -> av.VideoStream:
    width, height = size
    stream = output.add_stream("libx264", _MAX_FPS, _ENCODER_OPTIONS, width=width, height=height)
    assert isinstance(stream, av.VideoStream)
    stream.codec_context.colorspace = BT709
    stream.codec_context.time_base = Fraction(1, _TICKS_PER_SECOND)
    return stream


def _distinct_frames(reader: VideoReader) -> Iterator[TimedFrame]:
    """Yield the clip's frames, each once and with its own time. The first is at time 0."""
    count = frame_count(reader.duration, _MAX_FPS)
    frames = reader.frames_at([index / _MAX_FPS for index in range(count)])

    # A player would stop at a gap between two segments, however short.
    yield next(frames)._replace(time=0.0)

    previous_time = 0.0
    for shown in frames:
        if _ticks(shown.time) > _ticks(previous_time):
            previous_time = shown.time
            yield shown


def _to_yuv(pixels: np.ndarray, time: float, reformatter: VideoReformatter) -> av.VideoFrame:
    rgb_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
    frame = reformatter.reformat(rgb_frame, format="yuv420p", dst_colorspace=BT709, threads=1)
    frame.time_base = Fraction(1, _TICKS_PER_SECOND)
    frame.pts = _ticks(time)
    return frame


def _stretch_to_fill(packets: list[av.Packet], seconds: float) -> None:
    """Make each packet last until the next one, and the last until the segment ends."""
    starts = [packet.pts or 0 for packet in packets]
    for packet, (start, end) in zip(packets, pairwise([*starts, _ticks(seconds)]), strict=True):
        packet.duration = max(1, end - start)


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_PER_SECOND)
