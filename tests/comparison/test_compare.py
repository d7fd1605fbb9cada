import json

import helpers
import pytest
from PIL import Image

from video_opd.comparison.summary import estimate
from video_opd.models.files import ModelFiles
from video_opd.utils.files import lock_dir


def test_intervals_over_seeds():
    assert estimate([1, 2, 3])["margin"] == pytest.approx(2.484, abs=1e-3)
    assert estimate([0, 2] * 10)["margin"] == pytest.approx(
        2.093 * (20 / 19) ** 0.5 / 20**0.5, rel=0.01
    )
    assert estimate([5])["margin"] is None


def test_compare_counts_each_runs_cost_and_reuses_only_its_own_runs(
    cli, demo, tmp_path, monkeypatch
):
    (tmp_path / "a.yaml").write_text(
        "steps: 2\nvariants:\n  labels: {method: sft}\n  tvdf: {select: 4, sampler: dsus}\n"
    )
    out = tmp_path / "out"
    arguments = [
        "compare",
        tmp_path / "a.yaml",
        "--student",
        demo.student,
        "--teacher",
        demo.teacher,
        "--seeds",
        2,
    ]
    arguments += ["--data", demo.train, "--val-data", demo.one, "--batch-size", 2, "--out", out]
    variants = json.loads(cli(*arguments, "--test-data", demo.one, "--json").out)["variants"]
    assert [point["passes"]["values"] for point in variants["labels"]["curve"]] == [
        [0, 0],
        [2, 2],
        [4, 4],
    ]
    for seed in (0, 1):  # each run pays for its own selection: 6 videos through both models
        rows = helpers.read_rows(out / "tvdf" / f"seed-{seed}" / "metrics.jsonl")
        final = {name: value["values"][seed] for name, value in variants["tvdf"]["final"].items()}
        assert final["passes"] == 12 + 2 * sum(row["videos"] for row in rows)
        assert final["seconds"] == pytest.approx(
            rows[0]["selection"]["seconds"] + sum(row["seconds"] for row in rows)
        )
        assert final["miou"] == rows[-1]["val_miou"]
        assert variants["tvdf"]["test"]["miou"]["values"][seed] == pytest.approx(final["miou"])
    assert Image.open(out / "compare.png").size == (1300, 400)

    (out / "labels" / "seed-1" / "summary.json").unlink()  # as if it had been stopped
    loaded, load_weights = [], ModelFiles.load_weights
    monkeypatch.setattr(
        ModelFiles, "load_weights", lambda *given: loaded.append(1) or load_weights(*given)
    )
    assert (out / "compare.md").read_text().count("±") > cli(*arguments).out.count("± ") - 1 == 2
    assert len(loaded) == 1
    for more, message in [
        (["--steps", 1], "differs in steps"),
        (
            ["--student", demo.teacher, "--val-data", demo.train],
            "differs in the student's weights, the samples",
        ),
        (["--methods", "opd,dpo"], "'dpo'"),
        (["--methods", "grpo", "--test-data", "absent.csv"], "absent.csv"),
    ]:
        assert message in cli(*arguments, *more).err
    with lock_dir(out):
        assert "Another job" in cli(*arguments).err
    assert len(loaded) == 1
