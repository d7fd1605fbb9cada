"""The benchmark's own parts, at a toy size. Nothing here asserts a time."""

import sys
from types import SimpleNamespace

import pytest
import torch
from processes import Forked

from benchmarks.speed import gpu_check
from benchmarks.speed.driver import Contender
from benchmarks.speed.job import Job
from benchmarks.speed.shapes import SHAPES, random_network, save_model


def test_the_gpu_check_runs_ours_and_the_floor(capsys, monkeypatch):
    monkeypatch.setattr(gpu_check, "_milliseconds", lambda work: 1.0 + 0 * work().numel())
    if not torch.cuda.is_available() and sys.platform == "linux":
        monkeypatch.setattr(
            "benchmarks.speed.driver.subprocess", SimpleNamespace(Popen=Forked, PIPE=None)
        )
    gpu_check.main(toy=True, parity=False, turns=1)
    *_, row = capsys.readouterr().out.strip().splitlines()
    work, _, _, ratio, gigabytes, _ = row.strip("| ").split("|")
    assert work.strip() == "distillation, 1 query" and float(ratio) > 0 and float(gigabytes) >= 0


def test_a_contender_that_does_less_work_is_refused(tmp_path):
    report = '{"seconds": 1, "gb": 1, "seen": {"video_tokens": 66, "answer_tokens": 3}}\\n'
    script = f"import os; os.write(int(os.environ['REPORTS']), b'{report}')"
    with pytest.raises(SystemExit, match="did other work"):
        Contender([sys.executable, "-c", script], Job(str(tmp_path), "opd", video_tokens=66))


def test_the_scaled_models_keep_the_real_proportions(tmp_path):
    def sizes(name):
        save_model(tmp_path / name, SHAPES[name]._replace(vocabulary=2000), 0, weights=False)
        network = random_network(tmp_path / name, torch.device("meta"), torch.float32)
        return [
            sum(p.numel() for p in m.parameters())
            for m in (network.get_decoder().layers, network.model.visual.blocks)
        ]

    for scale in ("", "-scaled"):
        (student, tower), (teacher, _) = sizes("8B" + scale), sizes("32B" + scale)
        assert teacher / student == pytest.approx(4.5, rel=0.05)
        assert 4 * tower / student == pytest.approx(0.23, rel=0.1)  # four patches to a token
