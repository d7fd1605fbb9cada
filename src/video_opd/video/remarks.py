"""Telling the user what had to be chosen or guessed in order to read a file."""

import math

import av

from video_opd.video.opening import is_default, is_raw, own_rate, video_streams

_RATE_TOLERANCE = 0.01  # as a share of the rate, so that 30 agrees with 29.97


def remarks_on(
    stream: av.VideoStream, file: av.container.InputContainer, given_rate: float | None
) -> list[str]:
    """Return sentences on the choice of this stream among the file's, and on its frame rate."""
    remarks = [_remark_on_choice(stream, file)]
    if is_raw(file):
        remarks.append(_remark_on_rate(stream, given_rate))
    return [remark for remark in remarks if remark]


def _remark_on_choice(stream: av.VideoStream, file: av.container.InputContainer) -> str | None:
    streams = video_streams(file)
    if len(streams) == 1:
        return None

    default_count = sum(is_default(other) for other in streams)
    choice = "the default one" if default_count == 1 else "the largest"
    codec = stream.codec_context
    return (
        f"The file has {len(streams)} video streams, and only {choice} is read "
        f"(stream {stream.index}, {codec.width}×{codec.height})."
    )


def _remark_on_rate(stream: av.VideoStream, given_rate: float | None) -> str | None:
    rate = own_rate(stream)
    is_stated = bool(stream.codec_context.framerate)

    if not is_stated and not given_rate:
        return (
            f"The video states no frame rate, so its times rest on a guess of {rate:g} frames a "
            "second. Give the true rate as fps in its rows, or as frame_rate in Python."
        )
    if is_stated and given_rate and not math.isclose(rate, given_rate, rel_tol=_RATE_TOLERANCE):
        return (
            f"The video is read at the given {given_rate:g} frames a second, "
            f"and not at the {rate:g} that it states."
        )
    return None
