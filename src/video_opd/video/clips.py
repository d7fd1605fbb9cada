"""Cutting a span out of a video. It is encoded anew, since a copy must begin at a keyframe."""

import heapq
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.utils.errors import printable
from video_opd.utils.files import atomic
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import Container
from video_opd.video.decoding import frame_count
from video_opd.video.opening import open_file
from video_opd.video.scaling import BT709, Scaler
from video_opd.video.sound import sound_frames

_MAX_FPS = 60
_MAX_FPS_DENOMINATOR = 1001  # as in 30000/1001, which is 29.97

_SAMPLE_RATE = 48000
_SAMPLE_FORMAT = "fltp"  # float32, with a row for each channel
_CHANNELS = "stereo"


class _Encoded(NamedTuple):
    """What an encoder gave out when it was handed the picture or the sound of one time."""

    time: float
    packets: list[av.Packet]


def cut(clip: ClipRef, out: Path, comment: str = "") -> None:
    """Write a clip of a video file to `out` as upright H.264 in MP4, with the first sound track."""
    with (
        closing(Container(clip.path, clip.clip, clip.frame_rate)) as reader,
        open_file(clip.path) as audio_file,
        atomic(out) as scratch,
        av.open(f"file:{scratch.absolute()}", "w", format="mp4") as output,
    ):
        if comment:
            output.metadata["comment"] = printable(comment)

        rate = min(1 / reader.frame_time, _MAX_FPS)
        fps = Fraction(rate).limit_denominator(_MAX_FPS_DENOMINATOR)
        video_stream = _add_video_stream(output, reader.size, fps)
        tracks = [_encode_video(reader, video_stream, fps)]

        # A stream has no codec context if FFmpeg cannot decode it.
        audio_sources = [stream for stream in audio_file.streams.audio if stream.codec_context]
        if audio_sources:
            audio_stream = output.add_stream("aac", _SAMPLE_RATE, layout=_CHANNELS)
            span_in_file = Span(reader.start, reader.start + reader.duration)
            frames = sound_frames(audio_file, audio_sources[0], reader)
            tracks.append(_encode_audio(frames, span_in_file, audio_stream))

        # The tracks are written in time order, so that neither has to wait in memory for the other.
        for encoded in heapq.merge(*tracks, key=lambda encoded: encoded.time):
            output.mux(encoded.packets)


def _add_video_stream(
    output: av.container.OutputContainer, size: tuple[int, int], fps: Fraction
) -> av.VideoStream:
    # H.264 stores colour at half the resolution, so both sides must be even.
    width, height = size
    stream = output.add_stream(
        "libx264",
        fps,
        {"preset": "veryfast", "crf": "20"},
        width=width + width % 2,
        height=height + height % 2,
    )
    assert isinstance(stream, av.VideoStream)
    stream.codec_context.colorspace = BT709
    return stream


def _encode_video(reader: Container, encoder: av.VideoStream, fps: Fraction) -> Iterator[_Encoded]:
    """Encode the clip's frames at a constant rate."""
    codec = encoder.codec_context
    scaler = Scaler(reader, (codec.width, codec.height))
    count = frame_count(reader.duration, float(fps))
    times = [float(index / fps) for index in range(count)]

    for time, shown in zip(times, reader.frames_at(times), strict=True):
        pixels = np.ascontiguousarray(scaler.to_rgb(shown.frame))
        rgb_frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        yuv_frame = rgb_frame.reformat(format="yuv420p", dst_colorspace="ITU709")
        yield _Encoded(time, encoder.encode(yuv_frame))

    # With no frame, the encoder gives out what it still holds.
    yield _Encoded(reader.duration, encoder.encode())


def _encode_audio(
    frames: Iterator[av.AudioFrame], span: Span, encoder: av.AudioStream
) -> Iterator[_Encoded]:
    """Encode the sound of a span, which is in the file's own time."""
    # Positions are in samples from the clip's start.
    end_position = round(span.length * _SAMPLE_RATE)
    written_position = 0

    # A damaged sound track costs only the rest of the sound.
    with suppress(av.FFmpegError, ValueError):
        for frame in _resampled(frames):
            if frame.time is None or frame.time >= span.end:
                break
            time = frame.time - span.start
            position = round(time * _SAMPLE_RATE)

            # Leave out what lies before the clip or is written already, and what lies after it.
            skipped_count = max(0, written_position - position)
            samples = frame.to_ndarray()[:, skipped_count : end_position - position]
            if not samples.size:
                continue

            trimmed_position = position + skipped_count
            trimmed_frame = _audio_frame(samples, trimmed_position)
            written_position = trimmed_position + trimmed_frame.samples
            yield _Encoded(time, encoder.encode(trimmed_frame))

    yield _Encoded(span.length, encoder.encode())


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Yield the sound in the format that is encoded."""
    resampler = av.AudioResampler(_SAMPLE_FORMAT, _CHANNELS, _SAMPLE_RATE)
    for frame in frames:
        yield from resampler.resample(frame)


def _audio_frame(samples: np.ndarray, position: int) -> av.AudioFrame:
    """Return (channels, samples) as a frame that is played at this position."""
    contiguous_samples = np.ascontiguousarray(samples, np.float32)
    frame = av.AudioFrame.from_ndarray(contiguous_samples, _SAMPLE_FORMAT, _CHANNELS)
    frame.sample_rate = _SAMPLE_RATE
    frame.time_base = Fraction(1, _SAMPLE_RATE)
    frame.pts = position
    return frame
