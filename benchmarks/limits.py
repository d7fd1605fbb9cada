"""`python benchmarks/limits.py` measures how time and memory grow with the size of the input.

Each measurement runs in a process of its own, so that its peak memory is its own. Those processes
import this file, so whatever only one of them needs is imported inside its function.
docs/benchmarks.md has the figures.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np

from video_opd import load_samples, parse_spans, read_video
from video_opd.utils.files import read_log, write_jsonl, write_text

Row = dict[str, str]
Work = Callable[[], str]  # it returns a few words on what it did

_LONG_VIDEO_SECONDS = 7200
_LOOP_SECONDS = 5  # of the long video, which repeats them
_LONG_VIDEO_FPS = 25
_KEPT_FRAMES = 768


def main() -> None:
    """Print a table of all the measurements."""
    # This comes first, while this process is small. It starts the server that the others are forked
    # from, and a new process inherits its parent's peak memory.
    rows = [measure("nothing", partial(parse_long_answer, 0))]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for sample_count in (10_000, 100_000, 1_000_000):
            rows += measure_reading(folder, sample_count)

        for length in (10_000, 100_000, 1_000_000):
            title = f"an answer of {length:,} characters"
            rows.append(measure(title, partial(parse_long_answer, length)))

        for row_count in (10_000, 100_000):
            rows.append(measure_scoring(folder, row_count))

        # These are more and more queries of a usual length, and then a few very long ones.
        for query_count, length in [(5, 40), (50, 40), (500, 40), (8, 10_000)]:
            title = f"a step on {query_count} queries of {length:,} characters"
            work = partial(take_a_step, folder / str(query_count), query_count, length)
            rows.append(measure(title, work))

        rows += measure_decoding(folder)

    from video_opd.comparison.summary import markdown_table

    print(markdown_table(rows))


def measure(title: str, work: Work) -> Row:
    """Do the work in a new process, and return its row of the table."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        row = {"work": title} | pool.submit(_time_in_this_process, work).result()

    # The whole table takes minutes, so each row is shown as soon as it is known.
    print(*row.values(), sep="  ", file=sys.stderr, flush=True)
    return row


def measure_reading(folder: Path, sample_count: int) -> list[Row]:
    """Return the rows for reading this many samples, from JSON Lines and from CSV."""
    samples = []
    csv_lines = ["video,query,start,end\n"]
    # There are five queries to a video.
    for index in range(sample_count):
        video = f"video-{index // 5}.mp4"
        query = f"a person opens door {index}"
        start = index % 90
        end = start + 5.5
        samples.append({"video": video, "query": query, "start": start, "end": end})
        csv_lines.append(f"{video},{query},{start},{end}\n")

    write_jsonl(folder / "a.jsonl", samples)
    write_text(folder / "a.csv", csv_lines)

    rows = []
    for suffix in ("jsonl", "csv"):
        work = partial(read_samples, folder / f"a.{suffix}")
        rows.append(measure(f"{sample_count:,} samples, {suffix}", work))
    return rows


def measure_scoring(folder: Path, row_count: int) -> Row:
    """Return the row for scoring predictions that are as hard to match with labels as can be."""
    # All share one file name and one query, and no prediction has exactly its label's path.
    query = "a door opens"
    labels = []
    predictions = []
    for index in range(row_count):
        video = f"{index}/a.mp4"
        start = index % 90
        labels.append({"video": video, "query": query, "start": start, "end": start + 5})
        predictions.append({"video": f"x/{video}", "query": query, "answer": f"{start} - 99"})

    write_jsonl(folder / "labels.jsonl", labels)
    write_jsonl(folder / "predictions.jsonl", reversed(predictions))

    title = f"scoring {row_count:,} rows of one name and query"
    return measure(title, partial(score_predictions, folder))


def measure_decoding(folder: Path) -> list[Row]:
    """Return the rows for decoding a two-hour video, and a short clip of it."""
    path = folder / "long.mp4"
    write_long_video(path, _LONG_VIDEO_SECONDS)

    whole_video = partial(decode_frames, path, _KEPT_FRAMES / _LONG_VIDEO_SECONDS, clip=None)
    late_clip = partial(decode_frames, path, 2, clip=(7000, 7030))
    return [
        measure(f"two hours at 640×360, {_KEPT_FRAMES} frames of it", whole_video),
        measure("a 30 s clip near its end, at 2 fps", late_clip),
    ]


def read_samples(path: Path) -> str:
    """Read an annotation file."""
    return f"{len(load_samples(path)):,} samples"


def parse_long_answer(length: int) -> str:
    """Parse an answer of about this many characters."""
    # This is dense with things that nearly match a span.
    piece = "from 1 - 2 s it starts at 3 [4, "
    spans = parse_spans(piece * (length // len(piece)))
    return f"{len(spans)} spans"


def score_predictions(folder: Path) -> str:
    """Score the files that `measure_scoring` wrote."""
    from video_opd import score

    scores: Mapping[str, object] = score(folder / "predictions.jsonl", data=folder / "labels.jsonl")
    return f"{scores['missing']} missing"


def take_a_step(out: Path, query_count: int, query_length: int) -> str:
    """Take one distillation step with the demo's models, on one video with this many queries."""
    from video_opd import train
    from video_opd.demo.run import MODELS
    from video_opd.demo.videos import make_videos

    video = make_videos(out, "train", 1, seed=0)[0]["video"]
    samples = []
    for index in range(query_count):
        # The queries differ, as in "7 7 7 7 ".
        query = (f"{index} " * query_length)[:query_length]
        samples.append({"video": video, "query": query})
    write_jsonl(out / "a.jsonl", samples)

    train(
        student=MODELS / "student",
        teacher=MODELS / "teacher",
        data=out / "a.jsonl",
        out=out / "run",
        device="cpu",
    )

    # The process's own time is mostly that of importing torch.
    first_step = next(read_log(out / "run" / "metrics.jsonl"))
    return f"the step took {first_step['seconds']:.2f} s"


def decode_frames(path: Path, fps: float, clip: tuple[float, float] | None) -> str:
    """Decode a video, or a clip of it."""
    frames = read_video(path, fps, clip=clip).frames
    return f"{len(frames)} frames, {frames.nbytes / 1e6:.0f} MB"


def write_long_video(path: Path, seconds: int) -> None:
    """Write a video of 640×360. A few seconds are encoded once, and their packets are repeated."""
    loop_path = path.with_name("loop.mp4")
    _write_loop(loop_path)

    with av.open(str(path), "w") as output, av.open(str(loop_path)) as loop:
        stream = output.add_stream_from_template(loop.streams.video[0])
        for start_seconds in range(0, seconds, _LOOP_SECONDS):
            loop.seek(0)
            for packet in loop.demux(video=0):
                # The last packet is an empty one that only flushes a decoder.
                if packet.pts is None or packet.dts is None or not packet.time_base:
                    continue

                # A packet's times are in units of its stream's time base.
                offset = round(start_seconds / packet.time_base)
                packet.pts += offset
                packet.dts += offset
                packet.stream = stream
                output.mux(packet)


def _write_loop(path: Path) -> None:
    """Write a few seconds in which a pattern of coloured blocks scrolls sideways."""
    # Each random colour becomes a block of 20×20 pixels.
    blocks = np.random.default_rng(0).integers(256, size=(18, 32, 3), dtype=np.uint8)
    picture = blocks.repeat(20, axis=0).repeat(20, axis=1)

    with av.open(str(path), "w") as output:
        options = {"preset": "veryfast"}
        stream = output.add_stream("libx264", _LONG_VIDEO_FPS, options, width=640, height=360)
        assert isinstance(stream, av.VideoStream)

        for index in range(_LOOP_SECONDS * _LONG_VIDEO_FPS):
            scrolled = np.roll(picture, 2 * index, axis=1)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(scrolled, "rgb24")))
        output.mux(stream.encode())


def _time_in_this_process(work: Work) -> Row:
    started = time.perf_counter()
    outcome = work()
    seconds = time.perf_counter() - started

    # Linux counts in KiB.
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": f"{seconds:.2f}", "peak MB": f"{peak_bytes / 1e6:.0f}", "outcome": outcome}


if __name__ == "__main__":
    main()
