"""Small real files for the tests, and ways to read what a command wrote. This loads no torch."""

import json
from fractions import Fraction

import av
import numpy as np

_BITS = 12  # of the number that a numbered frame shows


def write_rows(path, rows):
    """Write JSON Lines, and return the path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    """Return the rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def edit_json(path, **changes):
    """Replace some keys of a JSON file."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def metrics(out, name):
    """Return one metric of each of a run's steps."""
    return [row.get(name) for row in read_rows(out / "metrics.jsonl")]


def flags(**settings):
    """Return the command line for these settings. True is a bare flag, and None is left out."""
    arguments = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif value is not None:
            arguments += [flag, str(value)]
    return arguments


def numbered(index, size=(64, 64)):
    """Return a frame whose upper half shows `index` in black and white bars."""
    width, height = size
    frame = np.full((height, width, 3), (200, 40, 40), np.uint8)
    bit_of_column = np.arange(width) * _BITS // width
    is_white = (index >> bit_of_column) & 1
    frame[: height // 2] = 255 * is_white[None, :, None]
    return frame


def number_of(frame):
    """Return the index that a `numbered` frame shows."""
    height, width, _ = frame.shape
    number = 0
    for bit in range(_BITS):
        column = int((bit + 0.5) * width / _BITS)
        if frame[height // 4, column].mean() > 127:
            number += 1 << bit
    return number


def write_clip(
    path,
    times,
    size=(64, 64),
    draw=numbered,
    codec="libx264",
    rate=30,
    options=None,
    prepare=None,
    **container_options,
):
    """Write a video whose frame i appears at times[i]. `prepare` may change the stream first."""
    tick = Fraction(1, 1000 if path.suffix in (".mp4", ".mkv") else rate)

    with av.open(str(path), "w", **container_options) as file:
        options = dict(options or {})
        if codec == "libx264":
            # Its code for AVX-512 gives other bytes in each process, and so would make tests flaky.
            own_parameters = options.get("x264-params", "")
            options["x264-params"] = f"cpu-independent=1:{own_parameters}".rstrip(":")

        stream = file.add_stream(codec, rate, options)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.time_base = tick
        if prepare:
            prepare(stream)

        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw(index, size), "rgb24")
            frame.pts = round(time / tick)
            frame.time_base = tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def steady(path, seconds, rate, **clip_options):
    """Write a video with a constant frame rate."""
    times = np.arange(round(seconds * rate)) / rate
    return write_clip(path, times, rate=rate, **clip_options)
