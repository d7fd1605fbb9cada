"""Opening a video file with FFmpeg, in a way that is safe for a file from anywhere."""

from pathlib import Path
from typing import Any

import av

from video_opd.utils.errors import VideoError

MAX_PIXELS = 8192 * 8192

_DEFAULT_FPS = 25  # what FFmpeg assumes of a stream that states no rate

_FFMPEG_OPTIONS = {
    "protocol_whitelist": "file",
    # These hold their own frames. A playlist (hls, concat, dash) would open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif,apng,mxf,nut,ivf,"
    "yuv4mpegpipe,h264,hevc,m4v,dv,rm,dhav,wtv,vvc,vc1,h263,obu,av1,mjpeg,mpjpeg",
    "max_pixels": str(MAX_PIXELS),
    # In joined transport streams, the video is followed even if its number changes.
    "merge_pmt_versions": "1",
}

# Frames up to this size decode faster than threads start.
_MAX_PIXELS_WITHOUT_THREADS = 128 * 128


def open_file(path: Path) -> av.container.InputContainer:
    """Open a local video file for reading."""
    # Before version 19, PyAV raises on a tag that is not UTF-8. Later ones refuse this option.
    pyav_options: dict[str, Any] = {}
    pyav_major_version = int(av.__version__.partition(".")[0])
    if pyav_major_version < 19:
        pyav_options["metadata_errors"] = "ignore"

    try:
        # Without "file:", FFmpeg would take a name such as "data:1.mp4" for a URL.
        return av.open(f"file:{path.absolute()}", "r", options=_FFMPEG_OPTIONS, **pyav_options)
    except av.FFmpegError as error:
        raise VideoError(f"{path} is not a video that can be read ({error.strerror}).") from None


def video_streams(file: av.container.InputContainer) -> list[av.VideoStream]:
    """Return the file's video streams that can be decoded, without its cover art."""
    streams = []
    for stream in file.streams.video:
        is_cover_art = stream.disposition & av.stream.Disposition.attached_pic
        if stream.codec_context and not is_cover_art:
            streams.append(stream)
    return streams


def main_stream(file: av.container.InputContainer, path: Path) -> av.VideoStream:
    """Return the video stream that a player shows, ready to be decoded. Errors name `path`."""
    streams = video_streams(file)
    if not streams:
        raise VideoError(f"{path} has no video stream that can be decoded.")

    # The size decides only if no stream is marked as the default, or several are.
    stream = max(streams, key=lambda stream: (is_default(stream), _pixel_count(stream)))
    codec = stream.codec_context
    check_frame_size(codec.width, codec.height, path)

    if _pixel_count(stream) > _MAX_PIXELS_WITHOUT_THREADS:
        codec.thread_type = "AUTO"
    return stream


def is_default(stream: av.VideoStream) -> bool:
    """Return whether the file marks this stream as one to play."""
    return bool(stream.disposition & av.stream.Disposition.default)


def is_raw(file: av.container.InputContainer) -> bool:
    """Return whether the file is a bare stream of frames, such as a.h264, which has no times."""
    flag: Any = av.format.Flags.no_timestamps.value  # an int, which PyAV declares wrongly
    return bool(file.format.flags & flag)


def own_rate(stream: av.VideoStream) -> float:
    """Return the frames per second that a stream states, or else FFmpeg's guess."""
    return float(stream.guessed_rate or stream.average_rate or _DEFAULT_FPS)


def check_frame_size(width: int, height: int, path: Path) -> None:
    """Raise if frames of this size are over the limit."""
    if width * height > MAX_PIXELS:
        raise VideoError(f"{path} has frames of {width}×{height}; the limit is 8192×8192 pixels.")


def _pixel_count(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height
