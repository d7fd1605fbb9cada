"""Cutting a moment out of a video. It is encoded anew, since a copy could only begin at a keyframe."""

import heapq
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.utils.files import atomic
from video_opd.video.container import Container, open_file
from video_opd.video.decoding import Scaler, frame_count

_MOST_FPS = 60
_SOUND_RATE = 48000
_BT709 = 1  # FFmpeg's number for it


def cut(video: Path, span: Span, out: Path) -> None:
    """H.264 in MP4, upright, with the first sound track."""
    with (
        closing(Container(video, span)) as source,
        open_file(video) as original,
        atomic(out) as scratch,
        av.open(f"file:{scratch.absolute()}", "w", format="mp4") as file,
    ):
        rate = Fraction(min(1 / source.frame_time, _MOST_FPS)).limit_denominator(1001)
        width, height = (side + side % 2 for side in source.size)
        picture = file.add_stream(
            "libx264", rate, {"preset": "veryfast", "crf": "20"}, width=width, height=height
        )
        assert isinstance(picture, av.VideoStream)
        picture.codec_context.colorspace = _BT709
        tracks = [_pictures(source, picture, rate)]
        if sounds := [stream for stream in original.streams.audio if stream.codec_context]:
            sound = file.add_stream("aac", _SOUND_RATE, layout="stereo")
            tracks.append(
                _sound(
                    original, sounds[0], Span(source.start, source.start + source.duration), sound
                )
            )
        for _, packets in heapq.merge(*tracks, key=lambda timed: timed[0]):
            file.mux(packets)


def _pictures(
    source: Container, out: av.VideoStream, rate: Fraction
) -> Iterator[tuple[float, list]]:
    scale = Scaler(source, (out.codec_context.width, out.codec_context.height))
    times = [float(index / rate) for index in range(frame_count(source.duration, float(rate)))]
    for time, (_, frame) in zip(times, source.frames_at(times), strict=True):
        rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(scale(frame)), "rgb24")
        yield time, out.encode(rgb.reformat(format="yuv420p", dst_colorspace="ITU709"))
    yield source.duration, out.encode()


def _sound(
    file: av.container.InputContainer, stream: av.AudioStream, span: Span, out: av.AudioStream
) -> Iterator[tuple[float, list]]:
    resampler, written = av.AudioResampler("fltp", "stereo", _SOUND_RATE), 0
    with suppress(
        av.FFmpegError, ValueError
    ):  # a damaged sound track costs only the rest of the sound
        file.seek(round(max(0.0, span.start - 1) * av.time_base))
        for frame in (
            each for decoded in file.decode(stream) for each in resampler.resample(decoded)
        ):
            if frame.time is None or frame.time >= span.end:
                break
            first = round((frame.time - span.start) * _SOUND_RATE)
            samples = frame.to_ndarray()[
                :, max(0, written - first) : round(span.length * _SOUND_RATE) - first
            ]
            if samples.size:
                part = av.AudioFrame.from_ndarray(
                    np.ascontiguousarray(samples, np.float32), "fltp", "stereo"
                )
                part.sample_rate, part.time_base, part.pts = (
                    _SOUND_RATE,
                    Fraction(1, _SOUND_RATE),
                    max(written, first),
                )
                written = part.pts + part.samples
                yield frame.time - span.start, out.encode(part)
    yield span.length, out.encode()
