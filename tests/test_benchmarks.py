"""The benchmarks do equal work and report it correctly, at a toy size. No test asserts a speed."""

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import helpers
import pytest
import torch
from processes import Forked

from benchmarks.speed import counts, driver, gpu_check, tables
from benchmarks.speed.driver import BASELINE, FLOOR, OURS, Contender, Timing
from benchmarks.speed.job import ANSWER_TOKENS, TOKENS_PER_FRAME_PAIR, Job
from benchmarks.speed.meta_device import META, WorkCounter
from benchmarks.speed.shapes import SHAPES, random_network, save_model
from benchmarks.study import paper, runs, task, videos
from benchmarks.study import tables as study_tables
from benchmarks.study.runs import Run, RunResult

pytestmark = pytest.mark.slow

TOY_VIDEO_TOKENS = 2 * TOKENS_PER_FRAME_PAIR
EXPECTED_WORK = {"video_tokens": TOY_VIDEO_TOKENS, "answer_tokens": ANSWER_TOKENS}


def parse_table(text):
    """Return the rows of the Markdown table in a text, each as its cells by their titles."""
    lines = []
    for line in text.splitlines():
        if line.startswith("|"):
            lines.append([cell.strip() for cell in line[1:-1].split("|")])

    titles, _rule, *rows = lines
    return [dict(zip(titles, cells, strict=True)) for cells in rows]


# The speed benchmark's contenders


@pytest.fixture
def forked_contenders(monkeypatch):
    """Start contenders as forks where that is safe, since importing torch takes seconds."""
    monkeypatch.setattr("benchmarks.speed.job.MAX_TURNS", 3)  # and so data for only as many
    if sys.platform == "linux" and not torch.cuda.is_available():
        monkeypatch.setattr(driver, "subprocess", SimpleNamespace(Popen=Forked, PIPE=None))


@pytest.fixture(scope="module")
def toy_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    save_model(folder / "student", SHAPES["toy"], seed=0)
    save_model(folder / "teacher", SHAPES["toy"], seed=1)
    return Job(str(folder), "opd", video_tokens=TOY_VIDEO_TOKENS)


def contender_that_reports(work_done, seconds=(1.0,)):
    """Return the command of a contender that only reports turns of these lengths."""
    report = {"gb": 2.5, "passes": 0, "work_done": work_done}
    lines = [json.dumps(report | {"seconds": turn}) for turn in seconds]
    script = f"""
import os, sys
for line in {lines!r}:
    os.write(int(os.environ["REPORTS"]), line.encode() + b"\\n")
    sys.stdin.readline()
"""
    return [sys.executable, "-c", script]


@pytest.mark.usefixtures("forked_contenders")
@pytest.mark.parametrize(
    ("command", "changes"),
    [
        pytest.param(OURS, {"work": "grpo", "rollouts": 8}, id="ours-grpo"),
        pytest.param(OURS, {"work": "eval", "queries": 2}, id="ours-eval"),
        pytest.param(OURS, {"work": "tvdf"}, id="ours-tvdf"),
        pytest.param(OURS, {"videos": 2}, id="ours-whole-run"),
        pytest.param(OURS, {"engine": "plain"}, id="ours-plain"),
        pytest.param(FLOOR, {"work": "grpo", "rollouts": 2}, id="floor-grpo"),
        pytest.param(FLOOR, {"work": "eval", "queries": 2}, id="floor-eval"),
        pytest.param(BASELINE, {"work": "tvdf"}, id="baseline-tvdf"),
    ],
)
def test_every_contender_reads_and_writes_the_same_tokens(command, changes, toy_job, monkeypatch):
    reports = []

    def parse_report(line):
        reports.append(json.loads(line))
        return reports[-1]

    monkeypatch.setattr(driver, "json", SimpleNamespace(loads=parse_report, dumps=json.dumps))

    Contender(command, replace(toy_job, **changes)).close()

    assert [report["work_done"] for report in reports] == [EXPECTED_WORK]


@pytest.mark.parametrize("shortfall", [{"answer_tokens": 3}, {"video_tokens": 60}])
def test_a_contender_that_does_less_work_is_refused(shortfall, toy_job):
    with pytest.raises(SystemExit, match="did other work"):
        Contender(contender_that_reports(EXPECTED_WORK | shortfall), toy_job)


def test_a_contender_that_crashes_shows_its_output(toy_job):
    with pytest.raises(SystemExit, match="failed:\nno such trainer"):
        Contender([sys.executable, "-c", "raise SystemExit('no such trainer')"], toy_job)


def test_the_turn_that_warms_up_is_not_timed(toy_job):
    command = contender_that_reports(EXPECTED_WORK, seconds=[90.0, 3.0, 1.0])

    with closing(Contender(command, toy_job)) as contender:
        contender.take_turn()
        contender.take_turn()

    assert contender.timing == Timing([3.0, 1.0], gb=2.5)


@pytest.mark.usefixtures("forked_contenders")
def test_the_gpu_check_divides_our_time_by_the_floors(capsys, monkeypatch):
    # The real contenders run, and the driver checks their work. Only their times are replaced.
    time_alone = gpu_check._time_alone

    def with_known_times(command, job, turns):
        time_alone(command, job, turns)
        return Timing([3.0 if command == OURS else 2.0], gb=1.5), []

    monkeypatch.setattr(gpu_check, "_time_alone", with_known_times)
    monkeypatch.setattr(gpu_check, "_median_milliseconds", lambda work: work().numel())

    gpu_check.main(toy=True, parity=False, turns=1)

    assert parse_table(capsys.readouterr().out) == [
        {
            "work": "distillation, 1 query",
            "ours, s": "3.00 (3.00–3.00)",
            "floor, s": "2.00 (2.00–2.00)",
            "ours ÷ floor": "1.50",
            "peak GB": "1.5",
            "GPU busy": "-",
        }
    ]


# The speed benchmark's tables


@pytest.mark.usefixtures("forked_contenders")
def test_a_pack_of_eight_takes_an_eighth_of_the_passes(toy_job):
    single, packed = tables.packing(toy_job, turns=1)

    assert int(single["passes"]) == 8 * int(packed["passes"]) > 0


def test_the_scaled_qwen3_5_has_three_linear_layers_in_four(tmp_path):
    save_model(tmp_path, SHAPES["8B-linear"]._replace(vocabulary=2000), seed=0, weights=False)

    layers = random_network(tmp_path, META, torch.float32).get_decoder().layers

    assert [hasattr(layer, "linear_attn") for layer in layers] == [True, True, True, False] * 2


@pytest.fixture
def peer_table(monkeypatch):
    """Return the rows of the peer's table for known times, and the entries of each race."""
    timings = {
        "benchmarks.speed.ours": Timing([2.0, 1.0, 9.0], gb=1.0),
        "benchmarks.speed.peer": Timing([6.0, 5.0, 7.0], gb=3.0),
        "baseline": Timing([10.0, 10.0, 10.0], gb=2.0),
        "floor": Timing([4.0, 4.0, 4.0], gb=1.0),
    }
    races = []

    def race(entries, turns):
        races.append(entries)
        return [timings[command[-1]] for command, _ in entries]

    monkeypatch.setattr(tables, "race", race)
    rows = tables.against_the_peer(Job("folder", "opd"), Path("python"), None, turns=3, only="")
    return SimpleNamespace(rows=rows, races=races)


def test_the_peers_table_has_a_row_for_each_kind_of_work(peer_table):
    assert [row["work"] for row in peer_table.rows] == [
        "distillation step, 1 query",
        "distillation step, 5 queries",
        "GRPO step, 8 rollouts",
        "evaluation, 4 queries",
        "TVDF round, 40 queries",
    ]


def test_the_ratio_is_the_peers_median_time_over_ours(peer_table):
    assert peer_table.rows[0] == {
        "work": "distillation step, 1 query",
        "ours, s": "2.00 (1.00–9.00)",
        "peer, s": "6.00 (5.00–7.00)",
        "floor, s": "4.00 (4.00–4.00)",
        "peer ÷ ours": "3.00",
        "ours ÷ floor": "0.50",
        "ours, GB": "1.00",
        "peer, GB": "3.00",
    }


def test_the_contenders_of_a_step_or_an_evaluation_get_the_same_job(peer_table):
    for entries in peer_table.races[:-1]:
        assert len({job for _, job in entries}) == 1


def test_the_peers_round_is_eight_scored_videos_and_one_step(peer_table):
    assert peer_table.rows[-1]["peer, s"] == "86.00 (85.00–87.00)"


def layer_weight_counts(folder, shape):
    """Return how many weights the layers of the language model and of the vision tower have."""
    save_model(folder, shape._replace(vocabulary=2000), seed=0, weights=False)
    network = random_network(folder, META, torch.float32)
    return SimpleNamespace(
        language=sum(weight.numel() for weight in network.get_decoder().layers.parameters()),
        tower=sum(weight.numel() for weight in network.model.visual.blocks.parameters()),
    )


@pytest.mark.parametrize("suffix", ["", "-scaled"])
def test_the_scaled_models_keep_the_real_proportions(suffix, tmp_path):
    student = layer_weight_counts(tmp_path / "student", SHAPES["8B" + suffix])
    teacher = layer_weight_counts(tmp_path / "teacher", SHAPES["32B" + suffix])

    assert teacher.language / student.language == pytest.approx(4.5, rel=0.05)
    # The tower reads four patches for each token.
    assert 4 * student.tower / student.language == pytest.approx(0.23, rel=0.1)


def test_launches_leave_out_views_and_pointwise_bytes_leave_out_products():
    matrix = torch.empty(10, 10, device=META)  # 400 bytes

    with WorkCounter().measuring() as work:
        (matrix.T + matrix) @ matrix

    assert work["launches"] == 2
    assert work["pointwise bytes"] == 3 * 400


def test_the_table_of_counts_has_a_row_for_each_pair_of_models(monkeypatch):
    matrix = torch.empty(25_000, 10_000, device=META)  # 1 GB
    with WorkCounter().measuring() as work:
        matrix.neg()
    monkeypatch.setattr(counts, "table", lambda student, teacher: {"negating": work})

    rows = counts.rows()

    cells = [(row["models"], row["launches"], row["pointwise GB"]) for row in rows]
    assert cells == [("2B←8B", "1", "2.0"), ("8B←32B", "1", "2.0")]


# The study


@pytest.fixture(scope="module")
def small_task(tmp_path_factory):
    """Return a folder with the first few videos of each of the study's splits."""
    folder = tmp_path_factory.mktemp("task")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for split, count in {"teach": 6, "sloppy": 2, "pool": 11, "val": 1, "test": 1}.items():
            monkeypatch.setitem(videos.VIDEOS_PER_SPLIT, split, count)
        task.make_data(folder)
    return folder


def result_with(test_miou):
    return RunResult(curve=[1.0, 2.0], seconds=3.0, check=None, test_miou={"all": test_miou})


def test_the_studys_labels_are_those_that_its_figures_were_measured_on(small_task):
    labels = b"".join(path.read_bytes() for path in sorted(small_task.glob("*.jsonl")))
    assert hashlib.sha256(labels).hexdigest()[:16] == "9b98a4205e34c325"


def test_a_tenth_of_the_labels_are_those_of_every_tenth_video(small_task):
    rows = helpers.read_rows(small_task / "tenth.jsonl")
    labelled_videos = {row["video"] for row in rows if "start" in row}
    assert labelled_videos == {"videos/pool-0000.mp4", "videos/pool-0010.mp4"}


def test_a_run_is_stored_under_its_sorted_settings_and_its_seed():
    run = Run(Path("task"), {"steps": 480, "method": "sft", "learning_rate": 1.5e-3}, seed=2)
    assert run.out == Path("task/runs/learning_rate=0.0015,method=sft,steps=480/seed-2")


def test_a_finished_run_is_read_and_not_trained_again(tmp_path):
    run = Run(tmp_path, {"method": "sft"}, seed=0)
    stored = {"curve": [1.0, 2.0], "seconds": 3.0, "check": None, "all": 70.0}
    run.out.mkdir(parents=True)
    (run.out / "result.json").write_text(json.dumps(stored))

    assert runs.result_of(run) == result_with(70.0)


def test_tuning_stops_when_the_best_rate_has_a_worse_one_on_either_side(monkeypatch):
    def result_of(run):
        distance = abs(run.settings["learning_rate"] - 3.5e-4)
        return replace(result_with(0.0), curve=[-distance])

    monkeypatch.setattr(runs, "result_of", result_of)

    assert list(runs.tune(Path("task"), {})) == [7e-4, 1.5e-3, 3.5e-4, 1.8e-4]


def test_an_ablation_is_compared_on_the_seeds_that_it_has(monkeypatch):
    def result_of(run):
        return result_with(run.settings["miou"] + 10 * run.seed)

    monkeypatch.setattr(runs, "result_of", result_of)
    variants = {"whole": {"miou": 55.0}, "ablated": {"miou": 50.0}}
    with ThreadPoolExecutor(1) as pool:
        results = runs.run_variants(
            Path("task"), variants, 3, pool, ablations=["ablated"], ablation_seeds=2
        )

    table = study_tables.differences_table(results, [("whole", "ablated")])

    assert len(results["ablated"]) == 2
    assert parse_table(table) == [{"this": "whole", "less this": "ablated", "mIoU": "5.0 ± 0.0"}]


def test_gradient_variance_is_relative_to_the_true_squared_mean():
    # The variance is 2, and the squared mean is 9 - 2 / 2.
    assert paper.relative_variance(torch.tensor([[2.0], [4.0]])) == pytest.approx(2 / 8)


@pytest.mark.parametrize(("seconds", "expected"), [(5, 50), (10, 50), (15, 55), (30, 80), (99, 80)])
def test_a_run_stays_at_its_start_while_it_selects(seconds, expected):
    result = RunResult([60, 80], seconds=30, check=None, test_miou={}, selection_seconds=10)
    assert paper.miou_at(seconds, result, start=50) == pytest.approx(expected)
