"""`python -m benchmarks.archive.speed COMMAND FOLDER` times search and indexing. Run it alone.

What is in FOLDER already is used again. docs/benchmarks.md has the figures.
"""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
import torch
import typer
from PIL import Image, ImageDraw

from video_opd import index
from video_opd.config.indexing import DEFAULT_ENCODER
from video_opd.demo.videos import write_video
from video_opd.retrieval.manifest import (
    MANIFEST_FILE,
    Embedding,
    FileStamp,
    Footage,
    Manifest,
    VideoFile,
    write_manifest,
)
from video_opd.retrieval.shards import Rows, VideoRows, bytes_of, repack
from video_opd.storage.model_folder import hub_commit

_WIDTH = 768  # of SigLIP 2's vectors
_SECONDS_PER_FILE = 600
_SUBJECTS = ("a dog", "a red car", "two people", "a delivery van", "a cyclist")
_ACTIONS = ("arrives", "crosses the road", "waits at the gate", "leaves at night")
_LABELS = 25
_LEARNED_SEARCHES = 5

_CAMERA_SIZE = (640, 360)
_CAMERA_RATE = 10
_SECONDS_BETWEEN_VISITS = 200
_VISIT_SECONDS = 8

app = typer.Typer()


@app.command()
def queries(folder: Path, hours: int = 1000) -> None:
    """Time queries to a running server, whose index has a generated vector for every second."""
    index_folder = folder / f"index-{hours}"
    if not (index_folder / MANIFEST_FILE).exists():
        _generate_index(folder / f"videos-{hours}", index_folder, hours)

    with _running_server(index_folder) as (client, server):
        seconds = []
        for subject in _SUBJECTS:
            for action in _ACTIONS:
                started = time.perf_counter()
                _search(client, f"{subject} {action}")
                seconds.append(time.perf_counter() - started)

        learned_seconds = _time_learned_query(client)
        memory = server.memory_info()
        arrays = [part for part in server.memory_maps() if part.path.endswith(".npy")]

    mapped_gb = sum(part.rss for part in arrays) / 1e9
    print(f"{len(seconds)} queries: median {median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    print(f"A query that learns from {_LABELS} spans: median {median(learned_seconds):.2f} s")
    print(f"The index's mapped arrays: {mapped_gb:.2f} GB")
    print(f"All other memory: {memory.rss / 1e9 - mapped_gb:.2f} GB")
    print(f"Of that, not mapped from a file: {(memory.rss - memory.shared) / 1e9:.2f} GB")


@app.command()
def still(folder: Path, minutes: int = 10, dtype: str = "auto") -> None:
    """Time indexing a mostly still camera on one core, with and without skipping frames."""
    torch.set_num_threads(1)
    video = folder / f"camera-{minutes}.mp4"
    if not video.exists():
        write_video(video, _camera_frames(60 * minutes), _CAMERA_RATE)

    # This loads the libraries and reads the weights, so that neither contender pays for it.
    index(video, index=folder / "unused", dtype=dtype, dry_run=True)

    seconds = {}
    for skips in (True, False):
        index_folder = folder / "still-index"
        shutil.rmtree(index_folder, ignore_errors=True)

        started = time.process_time()
        report = index(video, index=index_folder, skip_unchanged=skips, dtype=dtype)
        seconds[skips] = time.process_time() - started
        print(f"{report['frames']} frames embedded in {seconds[skips]:.1f} CPU seconds")
    print(f"Skipping is {seconds[False] / seconds[True]:.1f} times as fast.")


def _time_learned_query(client: httpx.Client) -> list[float]:
    """Label some spans for one query, and return the seconds of several searches for it."""
    query = "a door opens"
    for hit in client.get("/api/search", params={"query": query, "top": _LABELS}).json():
        label = {"video": hit["video"], "query": query, "span": [10, 14]}
        client.post("/api/add", json=label).raise_for_status()

    seconds = []
    for _ in range(_LEARNED_SEARCHES):
        started = time.perf_counter()
        hits = client.get("/api/search", params={"query": query}).json()
        seconds.append(time.perf_counter() - started)
        assert hits[0]["is_learned"]
    return seconds


def _generate_index(videos_folder: Path, index_folder: Path, hours: int) -> None:
    """Write an index of random vectors. Its videos are empty files, which no query opens."""
    videos_folder.mkdir(parents=True, exist_ok=True)
    videos = []
    for number in range(hours * 3600 // _SECONDS_PER_FILE):
        path = (videos_folder / f"{number:05}.mp4").absolute()
        path.touch()
        stamp = FileStamp.of(path)
        assert stamp
        videos.append(VideoFile(path, f"generated-{number}", stamp))

    shards = repack(index_folder, [], [], map(_random_rows, videos))
    embedding = Embedding(DEFAULT_ENCODER, hub_commit(DEFAULT_ENCODER), 1.0, skip_unchanged=False)
    write_manifest(index_folder, Manifest(embedding, [videos_folder.absolute()], videos, shards))
    print(f"The index takes {bytes_of(index_folder, shards) / 1e9:.2f} GB.")


def _random_rows(video: VideoFile) -> VideoRows:
    generator = torch.Generator().manual_seed(int(video.path.stem))
    vectors = torch.randn(_SECONDS_PER_FILE, _WIDTH, generator=generator)
    unit_vectors = torch.nn.functional.normalize(vectors).half().numpy()

    starts = np.arange(_SECONDS_PER_FILE, dtype=np.float64)
    times = np.stack([starts, starts + 1], axis=1)
    footage = Footage(video.fingerprint, _SECONDS_PER_FILE, _SECONDS_PER_FILE, [], [])
    return footage, Rows(times, unit_vectors)


@contextmanager
def _running_server(index_folder: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Start `serve`, and yield a client and the process once a first query has been answered."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()

    command = ["serve", "--index", str(index_folder), "--port", str(port)]
    server = psutil.Popen([sys.executable, "-m", "video_opd", *command], stdout=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            started = time.perf_counter()
            while not _answers(client):
                if server.poll() is not None:
                    raise SystemExit("The server has ended.")
                time.sleep(0.5)
            print(f"The first answer came {time.perf_counter() - started:.0f} s after the start.")
            yield client, server
    finally:
        server.kill()


def _answers(client: httpx.Client) -> bool:
    with suppress(httpx.ConnectError):
        _search(client, "a first query")
        return True
    return False


def _search(client: httpx.Client, query: str) -> None:
    response = client.get("/api/search", params={"query": query, "top": 10})
    response.raise_for_status()


def _camera_frames(seconds: int) -> Iterator[np.ndarray]:
    """Yield a scene with sensor noise and a burned-in clock, which a figure crosses at times."""
    rng = np.random.default_rng(0)
    width, height = _CAMERA_SIZE
    blotches = Image.fromarray(rng.integers(60, 180, (18, 32, 3), np.uint8))
    scene = np.asarray(blotches.resize(_CAMERA_SIZE, Image.Resampling.BICUBIC))

    # Drawing new noise for every frame would take longer than the benchmark.
    noisy_scenes = []
    for _ in range(31):
        noise = rng.normal(0, 3, (height, width, 1))
        noisy_scenes.append((scene + noise).astype(np.uint8))

    for frame_index in range(seconds * _CAMERA_RATE):
        time_in_video = frame_index / _CAMERA_RATE
        picture = Image.fromarray(noisy_scenes[frame_index % len(noisy_scenes)])
        pen = ImageDraw.Draw(picture)

        minute, second = divmod(int(time_in_video), 60)
        pen.text((10, 10), f"2026-01-01 12:{minute:02}:{second:02}", font_size=16)

        progress = (time_in_video + _SECONDS_BETWEEN_VISITS / 2) % _SECONDS_BETWEEN_VISITS
        if progress < _VISIT_SECONDS:
            left = width * progress / _VISIT_SECONDS
            pen.ellipse((left, 180, left + 40, 300), fill=(30, 30, 60))
        yield np.asarray(picture)


if __name__ == "__main__":
    app()
