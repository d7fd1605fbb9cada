"""Each public function here measures the rows of one table of timings."""

import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.driver import BASELINE, FLOOR, OURS, Command, Contender, Timing, race
from benchmarks.speed.job import POOL_VIDEOS, QUERIES, TOKENS_PER_FRAME_PAIR, Job
from benchmarks.speed.shapes import save_scaled_models
from video_opd.utils.files import write_jsonl

Row = dict[str, str]

_START_UP_COMMANDS = ("--help", "check labels.jsonl", "score answers.jsonl --data labels.jsonl")
_START_UP_REPEATS = 5


def against_the_peer(
    job: Job, swift_python: Path, vllm_python: Path | None, turns: int, only: str
) -> list[Row]:
    """Return a row for each kind of work whose name contains `only`."""
    # A virtual environment's Python is a link, which `resolve` would follow out of it.
    swift = [str(swift_python.absolute()), "-m", "benchmarks.speed.peer"]
    evaluation = replace(job, work="eval", queries=4)
    races = {
        "distillation step, 1 query": (job, swift),
        "distillation step, 5 queries": (replace(job, queries=5), swift),
        "GRPO step, 8 rollouts": (replace(job, work="grpo", rollouts=8), swift),
        # ms-swift has no evaluation, so plain transformers is the peer.
        "evaluation, 4 queries": (evaluation, BASELINE),
    }
    if vllm_python:
        vllm = [str(vllm_python.absolute()), "-m", "benchmarks.speed.vllm_engine"]
        races["the same, against vLLM"] = (evaluation, vllm)

    rows = []
    for name, (work, peer) in races.items():
        if only in name:
            timings = race([(OURS, work), (peer, work), (FLOOR, work)], turns)
            rows.append(_peer_row(name, *timings))
    if only in "TVDF round":
        rows.append(_tvdf_round(job, swift, turns))
    return rows


def linear_attention(job: Job, turns: int) -> list[Row]:
    """Return the cost of a Qwen3.5's distillation step with five queries, on both paths."""
    job = replace(job, folder=str(job.path / "linear"), queries=len(QUERIES))
    save_scaled_models(job.path, "linear")

    plain, fast = race([(OURS, replace(job, engine="plain")), (OURS, job)], turns)
    return [
        {"path": "plain"} | _compared_cells(plain, plain),
        {"path": "fast"} | _compared_cells(fast, plain),
    ]


def packing(job: Job, turns: int) -> list[Row]:
    """Return the cost of a distillation step on eight short clips, one by one and in a pack."""
    job = replace(job, video_tokens=4 * TOKENS_PER_FRAME_PAIR, batch_size=8)
    single, packed = race([(OURS, replace(job, videos_at_once=1)), (OURS, job)], turns)

    rows = []
    for name, timing in (("one at a time", single), ("packed", packed)):
        row = {"videos": name, "passes": str(timing.passes)}
        rows.append(row | _compared_cells(timing, single))
    return rows


def by_rollouts(job: Job, turns: int) -> list[Row]:
    """Return the cost of a distillation step with one rollout, and with eight."""
    rollout_counts = (1, 8)
    entries = [(OURS, replace(job, rollouts=count)) for count in rollout_counts]

    rows = []
    for count, timing in zip(rollout_counts, race(entries, turns), strict=True):
        rows.append({"rollouts": str(count), "step, s": str(timing), "GB": f"{timing.gb:.2f}"})
    return rows


def by_tokens(job: Job, turns: int) -> list[Row]:
    """Return the cost of a distillation step on longer and longer videos."""
    rows = []
    # Each size runs alone, so that only one process holds memory at a time.
    for tokens in (1000, 2048, 4096, 8192):
        (timing,) = race([(OURS, replace(job, video_tokens=tokens))], turns)
        rows.append(
            {"video tokens": f"{tokens:,}", "step, s": str(timing), "GB": f"{timing.gb:.2f}"}
        )
    return rows


def by_samples(job: Job) -> list[Row]:
    """Return the cost of a short run and a longer one, which should take the same memory."""
    rows = []
    for videos in (4, 40):
        # The contender's first turn is the whole run, so it needs no other.
        whole_run = replace(job, video_tokens=1000, videos=videos)
        with closing(Contender(OURS, whole_run)) as contender:
            seconds = contender.first_turn_seconds
            gigabytes = contender.timing.gb
        rows.append({"samples": str(videos), "run, s": f"{seconds:.1f}", "GB": f"{gigabytes:.2f}"})
    return rows


def start_up(folder: Path) -> list[Row]:
    """Return the seconds that the commands which need no torch take, on 100 samples."""
    # The videos do not exist, so this times only starting up and reading the files.
    labels = []
    for index in range(100):
        labels.append({"video": f"{index}.mp4", "query": "x", "start": 1, "end": 2})
    write_jsonl(folder / "labels.jsonl", labels)
    write_jsonl(folder / "answers.jsonl", [label | {"answer": "1 - 3"} for label in labels])

    rows = []
    for command_line in _START_UP_COMMANDS:
        arguments = command_line.split()
        command = [sys.executable, "-m", "video_opd", *arguments]

        timing = Timing()
        for _ in range(_START_UP_REPEATS):
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            timing.seconds.append(time.perf_counter() - started)
        rows.append({"command": arguments[0], "seconds": str(timing)})
    return rows


def _tvdf_round(job: Job, swift: Command, turns: int) -> Row:
    """Return the row for scoring a pool of videos, and then training on the one selected query."""
    selection = replace(job, work="tvdf", queries=len(QUERIES))
    entries = [(OURS, selection), (BASELINE, selection), (swift, job)]
    our_round, peer_scoring, peer_step = race(entries, turns)

    # The baseline pays the same for every video, so its turn scores only one of the pool's.
    peer_round = Timing(gb=max(peer_scoring.gb, peer_step.gb))
    for scoring_seconds, step_seconds in zip(peer_scoring.seconds, peer_step.seconds, strict=True):
        peer_round.seconds.append(POOL_VIDEOS * scoring_seconds + step_seconds)

    name = f"TVDF round, {selection.queries * POOL_VIDEOS} queries"
    return _peer_row(name, our_round, peer_round)


def _compared_cells(timing: Timing, baseline: Timing) -> Row:
    return {
        "step, s": str(timing),
        "times as fast": f"{baseline.median / timing.median:.2f}",
        "GB": f"{timing.gb:.2f}",
    }


def _peer_row(name: str, own: Timing, peer: Timing, floor: Timing | None = None) -> Row:
    row = {
        "work": name,
        "ours, s": str(own),
        "peer, s": str(peer),
        "floor, s": "",
        "peer ÷ ours": f"{peer.median / own.median:.2f}",
        "ours ÷ floor": "",
        "ours, GB": f"{own.gb:.2f}",
        "peer, GB": f"{peer.gb:.2f}",
    }
    if floor:
        row["floor, s"] = str(floor)
        row["ours ÷ floor"] = f"{own.median / floor.median:.2f}"

    # The whole table takes most of an hour, so each row is shown as soon as it is known.
    print(*row.values(), sep="  ", file=sys.stderr, flush=True)
    return row
