"""How loading grows with the input: `python benchmarks/limits.py`. docs/results.md has the figures.

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np

from video_opd import load_samples, parse_spans, read_video
from video_opd.utils.files import read_log, write_jsonl, write_text

COLUMNS = ("video", "query", "start", "end")


def main() -> None:
    report(
        "nothing", answer, 0
    )  # first, while this process is small: the others are forked from its server
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for count in (10_000, 100_000, 1_000_000):
            rows = [
                (f"video-{i // 5}.mp4", f"a person opens door {i}", i % 90, i % 90 + 5.5)
                for i in range(count)
            ]
            write_jsonl(folder / "a.jsonl", (dict(zip(COLUMNS, row, strict=True)) for row in rows))
            write_text(
                folder / "a.csv", (",".join(map(str, row)) + "\n" for row in [COLUMNS, *rows])
            )
            for name in ("a.jsonl", "a.csv"):
                report(f"{count:,} samples, {name[2:]}", samples, folder / name)
        for length in (10_000, 100_000, 1_000_000):
            report(f"an answer of {length:,} characters", answer, length)
        for count in (10_000, 100_000):
            rows = [(f"{i}/a.mp4", "a door opens", i % 90, i % 90 + 5) for i in range(count)]
            write_jsonl(
                folder / "labels.jsonl", (dict(zip(COLUMNS, row, strict=True)) for row in rows)
            )
            guesses = (
                {"video": f"x/{row[0]}", "query": row[1], "answer": f"{row[2]} - 99"}
                for row in rows[::-1]
            )
            write_jsonl(folder / "guesses.jsonl", guesses)
            report(f"scoring {count:,} rows of one name and query", scores, folder)
        for count, length in [(5, 40), (50, 40), (500, 40), (8, 10_000)]:
            report(
                f"a step on {count} queries of {length:,} characters",
                step,
                folder / str(count),
                count,
                length,
            )
        two_hours(folder / "long.mp4")
        report(
            "two hours at 640×360, 768 frames of it", video, folder / "long.mp4", 768 / 7200, None
        )
        report("a 30 s clip near its end, at 2 fps", video, folder / "long.mp4", 2, (7000, 7030))


def samples(path: Path) -> str:
    return f"{len(load_samples(path)):,} samples"


def answer(length: int) -> str:
    piece = "from 1 - 2 s it starts at 3 [4, "  # dense with things that nearly match
    return f"{len(parse_spans(piece * (length // len(piece))))} spans"


def scores(folder: Path) -> str:
    from video_opd.evaluation.score import score

    return f"{score([folder / 'guesses.jsonl'], folder / 'labels.jsonl')['missing']} missing"


def step(out: Path, count: int, length: int) -> str:
    """Of distillation, with the demo's models and one video."""
    from video_opd import train
    from video_opd.demo.run import MODELS
    from video_opd.demo.videos import make_videos

    name = make_videos(out, "train", 1, 0)[0]["video"]
    write_jsonl(
        out / "a.jsonl",
        ({"video": name, "query": (f"{i} " * length)[:length]} for i in range(count)),
    )
    train(
        student=MODELS / "student",
        teacher=MODELS / "teacher",
        data=out / "a.jsonl",
        out=out / "run",
        device="cpu",
    )
    return f"the step took {next(read_log(out / 'run' / 'metrics.jsonl'))['seconds']:.2f} s"


def video(path: Path, fps: float, clip: tuple[float, float] | None) -> str:
    frames = read_video(path, fps, clip=clip).frames
    return f"{len(frames)} frames, {frames.nbytes / 1e6:.0f} MB"


def two_hours(path: Path) -> None:
    """25 frames a second: five seconds are encoded once, and their packets repeated."""
    short = path.with_name("short.mp4")
    picture = (
        np.random.default_rng(0)
        .integers(256, size=(18, 32, 3), dtype=np.uint8)
        .repeat(20, 0)
        .repeat(20, 1)
    )
    with av.open(str(short), "w") as file:
        stream = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=640, height=360)
        assert isinstance(stream, av.VideoStream)
        for index in range(125):
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 2 * index, 1), "rgb24"))
            )
        file.mux(stream.encode())
    with av.open(str(path), "w") as file, av.open(str(short)) as source:
        copy = file.add_stream_from_template(source.streams.video[0])
        for repeat in range(7200 // 5):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.pts is not None and packet.dts is not None and packet.time_base:
                    shift = round(5 * repeat / packet.time_base)
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + shift,
                        packet.dts + shift,
                        copy,
                    )
                    file.mux(packet)


def report(title: str, work: Callable[..., str], *arguments: object) -> None:
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        seconds, peak, result = pool.submit(measure, work, *arguments).result()
    print(f"{title:<42}{seconds:>7.2f} s{peak:>7.0f} MB at peak   {result}", flush=True)


def measure(work: Callable[..., str], *arguments: object) -> tuple[float, float, str]:
    started = time.perf_counter()
    result = work(*arguments)
    return (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        result,
    )


if __name__ == "__main__":
    main()
