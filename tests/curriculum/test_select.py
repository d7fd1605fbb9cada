import json
import shutil

import helpers
import pytest

from video_opd import evaluate, load_samples, train
from video_opd.curriculum.config import SelectConfig
from video_opd.curriculum.scoring import Scorer
from video_opd.curriculum.select import select
from video_opd.demo.videos import make_videos
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """48 samples of 12 videos. Every third label is wrong: it lies where the square is not."""
    folder = tmp_path_factory.mktemp("pool")
    rows = make_videos(folder, "pool", 12, seed=3)
    for row in rows[::3]:
        row |= (
            {"start": 0, "end": row["start"]} if row["start"] else {"start": row["end"], "end": 8}
        )
    return helpers.write_rows(folder / "pool.jsonl", rows)


@pytest.fixture
def run(demo, pool, tmp_path):
    def run(count, **settings):
        basics = {
            "student": demo.student,
            "teacher": demo.teacher,
            "data": pool,
            "out": tmp_path / "chosen.jsonl",
        }
        report = select(
            SelectConfig.from_flat(**basics | settings, count=count, device="cpu", workers=0)
        )
        return report, helpers.read_rows(tmp_path / "chosen.jsonl")

    return run


def names(rows):
    return [(row["video"], row["query"]) for row in rows]


def test_trpv_drops_the_wrong_labels(run, pool):
    wrong = set(names(helpers.read_rows(pool)[::3]))
    report, rows = run(30, sampler="dsus")
    assert wrong.isdisjoint(names(rows))
    assert 16 <= report["dropped"]["unreliable"] <= 18
    assert sum(report["dropped"].values()) == 48 - 30
    assert wrong & set(names(run(30, sampler="dsus", trpv=False)[1]))


def test_the_scores_in_the_file(run, demo, pool, tmp_path):
    rows = run(48, trpv=False)[1]
    evaluate(demo.student, pool, out=tmp_path / "eval")
    ious = {
        (p["video"], p["query"]): p["iou"]
        for p in helpers.read_rows(tmp_path / "eval" / "predictions.jsonl")
    }
    assert [row["student_iou"] for row in rows] == [ious[name] for name in names(rows)]
    deltas = [row["teacher_iou"] - row["student_iou"] for row in rows]
    assert [row["disagreement"] for row in rows] == deltas == sorted(deltas, reverse=True)
    one, many = (run(48, trpv=False, temperature=3, teacher_predictions=k)[1] for k in (1, 5))
    assert len({row["teacher_iou"] for row in one}) < len({row["teacher_iou"] for row in many})


@pytest.mark.parametrize("settings", [{}, {"seed": 1}, {"trpv": False}, {"dbtp": False}], ids=str)
def test_skipping_gives_the_same_choice_as_scoring_everything(settings, run, tmp_path, monkeypatch):
    report, rows = run(3, **settings)
    assert report["dropped"]["skipped"] > 0 and report["teacher_passes"] < 12
    monkeypatch.setattr("video_opd.curriculum.tvdf._takes_the_top", lambda _: False)
    everything, same = run(3, score_cache=tmp_path / "other", **settings)
    assert (everything["teacher_passes"], same) == (12, rows)


def test_each_switch_and_sampler_changes_the_choice(run):
    ways = [
        {},
        {"dbtp": False},
        {"disagreement": "kl"},
        {"coupling": True},
        {"dbtp": False, "seed": 1},
    ]
    ways += [{"sampler": name} for name in ("dsus", "bbds", "gwds")] + [
        {"dbtp": False, "trpv": False}
    ]
    assert len({frozenset(names(run(10, **way)[1])) for way in ways}) == len(ways)
    report, _ = run(10, dbtp=False, trpv=False, teacher=None)
    assert (report["student_passes"], report["teacher_passes"]) == (0, 0)


def test_disagreement_by_kl_needs_no_labels(run, pool, demo, tmp_path):
    blind = helpers.write_rows(
        tmp_path / "a.jsonl",
        [dict(zip(("video", "query"), n, strict=True)) for n in names(helpers.read_rows(pool))],
    )
    settings = {"data": blind, "videos": pool.parent, "disagreement": "kl", "trpv": False}
    divergences = [row["kl"] for row in run(5, **settings)[1]]
    assert divergences == sorted(divergences, reverse=True) and divergences[-1] > 1
    assert {row["kl"] for row in run(5, **settings, teacher=demo.student)[1]} == {0}


def test_a_stopped_scoring_goes_on_and_scores_are_reused(
    run, demo, pool, copy, tmp_path, monkeypatch
):
    folder = copy(pool.parent)
    settings = {"sampler": "dsus", "data": folder / "pool.jsonl"}
    whole = run(5, **settings, score_cache=tmp_path / "other")[1]
    measured, measure = [], Scorer._measure

    def stop_at_the_sixth(*given):
        if len(measured) == 5:
            raise KeyboardInterrupt
        measured.append(measure(*given))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scorer, "_measure", stop_at_the_sixth)
        run(5, **settings)
    for file in (tmp_path / "video-opd-scores").iterdir():
        file.write_text(file.read_text() + '\n{"half a li')
    report, rows = run(5, **settings)
    assert (report["teacher_passes"], rows) == (7, whole)

    def passes(**changes):
        report, _ = run(5, **settings | changes)
        return report["student_passes"], report["teacher_passes"]

    assert passes(seed=1) == (0, 0)
    assert passes(student=demo.teacher) == (12, 0)
    assert passes(teacher_video_tokens=999)[1] == 12
    shutil.copy(demo.video, folder / "videos" / "pool-0000.mp4")
    assert passes()[1] == 1


def test_a_second_run_is_not_stopped_by_the_bad_videos_that_are_left(run, demo, tmp_path):
    for index in range(30):
        (tmp_path / f"{index}.mp4").write_bytes(demo.video.read_bytes() if index < 18 else b"")
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [{"video": i, "query": "x", "start": 0, "end": 1} for i in range(30)]
    )
    for _ in range(2):
        assert run(1, data=data, trpv=False, sampler="dsus")[0]["dropped"]["bad_video"] == 12
        assert evaluate(demo.student, data, out=tmp_path / "eval")["failed"] == 12


def test_a_pool_that_is_too_small_says_why(run, pool, tmp_path, monkeypatch):
    with pytest.raises(
        UserError, match=r"Only 3\d of 48 .* teacher gets wrong.*--teacher-threshold"
    ):
        run(40)
    assert len(run(40, teacher_threshold=0)[1]) == 40
    wrong = helpers.write_rows(tmp_path / "a.jsonl", helpers.read_rows(pool)[::3])
    with pytest.raises(UserError, match="Only 0 of 16"):
        run(1, data=wrong, videos=pool.parent)
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    with pytest.raises(UserError, match="the data has 48"):
        run(49)
    with pytest.raises(UserError, match="not ours to replace"):
        run(1, out=wrong)


def test_select_writes_a_file_that_train_reads_from_anywhere(cli, demo, pool, tmp_path):
    rows = helpers.read_rows(pool)[:8]
    rows[1] |= {
        "spans": [[rows[1].pop("start"), rows[1].pop("end")], [20, 21]],
        "clip_start": 0,
        "clip_end": 8,
    }
    extra = [
        rows[0] | {"end": -1},
        {"video": rows[0]["video"], "query": "x"},
        rows[0] | {"video": "absent"},
    ]
    data, out = helpers.write_rows(tmp_path / "a.jsonl", rows + extra), tmp_path / "far" / "b.jsonl"
    pair = ["--student", demo.student, "--teacher", demo.teacher]
    done = cli("select", *pair, "--data", data, "--videos", pool.parent, "--out", out, "--count", 5)
    assert all(
        text in done.out
        for text in ("5 of 11", "1 are faulty", "1 have no label", "1 have a missing", "3 are ones")
    )
    before, after = (
        {(s.path, s.query, s.spans, s.clip) for s in load_samples(*given)}
        for given in ((data, pool.parent), (out,))
    )
    assert len(after) == 5 and after < before and any(clip for *_, clip in after)
    assert cli("train", *pair, "--data", out, "--out", tmp_path / "run").code == 0
    assert helpers.read_rows(tmp_path / "run" / "metrics.jsonl")[0]["answers"] == 5


def test_rounds_are_scored_with_the_current_student(demo, pool, tmp_path):
    settings = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": pool,
        "select": 6,
        "sampler": "dsus",
    }
    train(**settings, out=tmp_path / "run", rounds=2, steps=7, save_every=4, learning_rate=2e-3)
    metrics = helpers.read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [row["round"] for row in metrics] == [1, 1, 1, 1, 2, 2, 2]
    assert [row["selection"]["teacher_passes"] for row in metrics if "selection" in row] == [12, 0]
    first, second = (
        helpers.read_rows(tmp_path / "run" / "selections" / f"round-{n}.jsonl") for n in (1, 2)
    )
    evaluate(tmp_path / "run" / "checkpoints" / "step-4", pool, out=tmp_path / "eval")
    ious = {
        (p["video"], p["query"]): p["iou"]
        for p in helpers.read_rows(tmp_path / "eval" / "predictions.jsonl")
    }
    assert [row["student_iou"] for row in second] == [ious[name] for name in names(second)]
    assert [row["student_iou"] for row in first] != [ious[name] for name in names(first)]

    chosen, others = ([row for row in first if row["chosen"] == flag] for flag in (True, False))
    assert len(chosen) == 6 and metrics[0]["answers"] == len(first) > 6
    assert all(
        row["teacher_iou"] >= 0.5 and row["video"] in {c["video"] for c in chosen} for row in others
    )
    train(**settings, out=tmp_path / "alone", other_queries=False)
    assert helpers.read_rows(tmp_path / "alone" / "metrics.jsonl")[0]["answers"] == 6


@pytest.mark.parametrize("field", ["source", "camera"])
def test_experts_are_routed_by_a_field(field, cli, run, demo, pool, tmp_path):
    rows = [row | {field: "ab"[index % 2]} for index, row in enumerate(helpers.read_rows(pool)[:8])]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    settings = {
        "data": data,
        "videos": pool.parent,
        "route_by": field,
        "experts": {"a": demo.student},
    }
    report, chosen = run(8, **settings, disagreement="kl", trpv=False)
    assert {(row[field], row["kl"] == 0) for row in chosen} == {("a", True), ("b", False)}
    assert report["teacher_passes"] == 4

    def step(name, data, *flags):
        common = [
            "--student",
            demo.student,
            "--videos",
            pool.parent,
            "--out",
            tmp_path / name,
            "--data",
            data,
        ]
        assert cli("train", *common, *flags).code == 0
        return helpers.read_rows(tmp_path / name / "metrics.jsonl")[0]

    both = step(
        "both",
        data,
        "--route-by",
        field,
        "--experts",
        f"a={demo.student},b={demo.teacher},c=unused",
    )
    data.write_text("".join(json.dumps(row) * (row[field] == "b") + "\n" for row in rows))
    assert both["loss"] == pytest.approx(
        step("b", data, "--teacher", demo.teacher)["loss"] / 2, rel=1e-4
    )
    with pytest.raises(
        UserError, match=f"No sample goes to any of the experts. The samples' {field} is 'b'"
    ):
        run(1, **settings)
    helpers.write_rows(data, rows)
    with pytest.raises(UserError, match=f"No expert takes the samples whose {field} is 'b'"):
        run(1, **settings, teacher=None)


def test_a_model_can_be_its_own_teacher_with_more_frames(demo, tmp_path):
    def loss(name, **settings):
        train(
            student=demo.teacher,
            teacher=demo.teacher,
            data=demo.one,
            out=tmp_path / name,
            fps=1,
            **settings,
        )
        return helpers.read_rows(tmp_path / name / "metrics.jsonl")[0]["loss"]

    assert loss("same") == 0
    assert loss("more", teacher_fps=2) > 1
    assert json.loads((tmp_path / "more" / "model" / "video_opd.json").read_text())["fps"] == 1
