"""Training on whatever there is: some labels, a teacher that is not always right, or both."""

import json
import shutil
from dataclasses import replace
from functools import partial
from signal import SIGKILL

import helpers
import pytest
import tiny
import torch
from helpers import flags, metrics
from processes import finish, launch
from tiny import weights

from video_opd import Grounder, TrainConfig, load_samples, read_video, train
from video_opd.data.samples import Sample, group_by_video
from video_opd.demo.videos import COLOURS
from video_opd.engine.session import LocalSession
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.models.files import ModelFiles
from video_opd.report.page import write_report
from video_opd.training.augmentation import Draw, load_for_step
from video_opd.training.batches import Round
from video_opd.training.dry_run import dry_run
from video_opd.utils.errors import UserError


def bare(rows):
    return [
        {name: value for name, value in row.items() if name not in ("start", "end")} for row in rows
    ]


@pytest.fixture(scope="module")
def data(demo, tmp_path_factory):
    """Three videos of four queries. In `some`, the first video has its labels."""
    folder = tmp_path_factory.mktemp("mixed")
    rows = [
        row | {"source": "ab"[at % 4 > 0]}
        for at, row in enumerate(helpers.read_rows(demo.test)[:12])
    ]
    files = {"all": rows, "none": bare(rows), "some": rows[:4] + bare(rows[4:])}
    return {name: helpers.write_rows(folder / f"{name}.jsonl", its) for name, its in files.items()}


@pytest.fixture
def run(demo, data, tmp_path):
    def run(name, labels, **settings):
        basics = {
            "student": demo.student,
            "teacher": demo.teacher,
            "method": "mixed",
            "steps": 1,
            "batch_size": 3,
        }
        train(
            **basics
            | {"data": data[labels], "videos": demo.folder, "out": tmp_path / name}
            | settings
        )
        return tmp_path / name

    return run


@pytest.fixture
def stuck(demo, monkeypatch):
    """The teacher answers each video's first query with one fixed span, wherever its square is."""
    answer, first = (
        LocalSession.answer,
        {(row["query"]) for row in helpers.read_rows(demo.test)[:12:4]},
    )

    def fixed(session, queries, *how):
        branches = answer(session, queries, *how)
        if session._model.name != str(demo.teacher):
            return branches
        tokens = (*session.prompt_builder.answer("5-7"), session.vocabulary.ends[0])
        return [
            branch._replace(answer=tokens) if branch.query in first else branch
            for branch in branches
        ]

    monkeypatch.setattr(LocalSession, "answer", fixed)
    return sum(row["query"] in first for row in helpers.read_rows(demo.test)[:12])


def same_weights(*runs):
    torch.testing.assert_close(*(weights(run / "model") for run in runs), atol=0, rtol=0)


def check_of(out):
    return json.loads((out / "summary.json").read_text())["teacher_check"]


def test_with_no_teacher_or_all_labels_it_is_sft(run, monkeypatch):
    same_weights(run("a", "some", teacher=None), run("b", "some", teacher=None, method="sft"))
    loaded, load_weights = [], ModelFiles.load_weights
    monkeypatch.setattr(
        ModelFiles, "load_weights", lambda *given: loaded.append(1) or load_weights(*given)
    )
    same_weights(run("c", "all"), run("d", "all", teacher=None, method="sft"))
    assert len(loaded) == 2
    with pytest.raises(UserError, match=r"needs labels.*give a --teacher"):
        run("e", "none", teacher=None)


def test_with_no_labels_it_is_checked_distillation_and_leaves_out_what_fails(run, stuck):
    mixed, checked = (
        run("a", "none", teacher_loss="reverse-kl", self_teaching=False),
        run("b", "none", method="opd", teacher_check="both"),
    )
    same_weights(mixed, checked)
    assert check_of(mixed)["failed"]["shift"] >= stuck and metrics(mixed, "answers") == [
        check_of(mixed)["passed"]
    ]
    assert (
        3 < check_of(mixed)["passed"] <= 12 - stuck
        and check_of(mixed)["by_source"]["a"]["share"] == 0
    )
    assert (check_of(mixed)["teacher_passes"] >= 6, check_of(checked)["teacher_passes"]) == (
        True,
        0,
    )  # it is kept
    assert check_of(run("c", "none", teacher_check="agreement"))["by_source"]["a"]["share"] == 1
    assert check_of(run("d", "none", check_threshold=0))["passed"] == 12
    assert metrics(run("e", "none", teacher_check="none"), "answers") == [12]
    with pytest.raises(
        UserError, match=r"0 of 12 queries.*no label to check it by.*Nothing is left"
    ):
        run("f", "none", teacher_check="label")


@pytest.mark.parametrize(
    ("labels", "steps", "expected"),
    [
        (0, 10, [0]),
        (0, 30, [0, 10, 20]),
        (0, 100, [0, 25, 50, 75]),
        (20, 5, []),
        (20, 100, [25, 50, 75]),
    ],
)
def test_the_student_is_checked_each_quarter_but_at_most_once_an_epoch(labels, steps, expected):
    samples = [
        Sample(str(index), "x", (Span(1, 2),) * (index < labels), trusted=index < 30)
        for index in range(40)
    ]
    job = {
        "student": "s",
        "teacher": "t",
        "data": "d",
        "out": "o",
        "method": "mixed",
        "batch_size": 4,
        "steps": steps,
    }
    assert list(Round.over(samples, 1, TrainConfig(**job)).student_checks) == expected
    assert not Round.over(samples, 1, TrainConfig(**job, self_teaching=False)).student_checks
    assert not Round.over(samples[:30], 1, TrainConfig(**job)).student_checks


def test_with_no_labels_the_students_first_answers_hold_what_the_teacher_fails(
    run, stuck, demo, data, tmp_path
):
    held = run("a", "none")
    verdicts, student = (
        json.loads((held / "teacher-check.json").read_text())["verdicts"],
        Grounder(demo.student),
    )
    rows = []
    for sample in load_samples(data["none"], demo.folder):
        trusted, _, guess = verdicts[sample.key]
        spans = guess if trusted else student.ground(sample.path, sample.query)[0].spans
        rows.append({"video": sample.video, "query": sample.query, "spans": spans})
    labels = run(
        "b", "none", data=helpers.write_rows(tmp_path / "a.jsonl", rows), teacher=None, method="sft"
    )
    assert metrics(held, "loss") == pytest.approx(metrics(labels, "loss")) and metrics(
        held, "answers"
    ) == [12]
    assert metrics(held, "student_check")[0]["passed"] == 12 - check_of(held)["passed"] >= stuck


def test_only_answers_that_passed_the_students_own_check_teach_it_later(run, stuck, demo, copy):
    sloppy, good = (
        run("a", "none", steps=2),
        run("b", "some", steps=2, student=copy(demo.teacher), label_share=0),
    )
    passed = metrics(sloppy, "student_check")[1]["passed"]
    assert (
        metrics(sloppy, "answers") == [12, check_of(sloppy)["passed"] + passed] and passed < stuck
    )
    first, second = metrics(good, "answers")
    assert (
        first == 4 + check_of(good)["passed"]
        and second - first == metrics(good, "student_check")[1]["passed"] > 0
    )


def test_the_students_answers_are_the_same_after_a_kill_and_on_two_ranks(run, demo, data, tmp_path):
    more = {
        "teacher": demo.student,
        "steps": 4,
        "batch_size": 2,
        "check_threshold": 0.4,
        "save_every": 1,
    }
    one = run("one", "none", **more)
    assert list(map(bool, metrics(one, "student_check"))) == [True, False, True, False]
    job = flags(student=demo.student, data=data["none"], videos=demo.folder, method="mixed", **more)
    job = ["train", *job, "--out", tmp_path / "two"]
    assert launch(*job, fault=("training.loop.train_step", 2, SIGKILL)).codes == [-9]
    assert launch(*job, ranks=2, fault=("training.loop.train_step", 3, SIGKILL)).codes == [2, -9]
    assert "after step 3" in finish(*job).err
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(one, "loss"), rel=1e-3)


def test_the_dry_run_counts_the_labelled_samples_that_selection_keeps(demo, data):
    job = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": data["some"],
        "videos": demo.folder,
        "out": "o",
    }
    plan = dry_run(TrainConfig(**job, method="mixed", select=1, batch_size=1))
    assert (plan["steps"], plan["checked_videos"]) == (2, 3)


def test_labels_teach_where_there_are_any_and_audit_the_check(run, stuck):
    run = partial(run, teacher_loss="reverse-kl")
    out = run("a", "some")
    check = check_of(out)
    assert check["samples"] == 8 and metrics(out, "answers") == [4 + check["passed"]]
    assert (metrics(out, "student_passes"), metrics(out, "teacher_passes")) == ([3], [2])
    assert (
        check["on_labels"]["wrong"] == check["on_labels"]["caught"] > 0
        and check["on_labels"]["auc"] == 1
    )
    page = write_report([out]).read_text()
    assert all(
        text in page
        for text in ("teacher trusted?", "ROC curve is 1.00", "does not follow", "5 - 7 s")
    )
    labels_alone = metrics(run("b", "some", teacher=None), "loss")[0] * 4
    sums = [
        metrics(each, "loss")[0] * (4 + check["passed"])
        for each in (out, run("c", "some", teacher_weight=0.5))
    ]
    assert sums[1] - labels_alone == pytest.approx((sums[0] - labels_alone) / 2, rel=1e-3)


def test_in_opd_a_label_decides_and_an_unused_one_is_mentioned(run, stuck, caplog):
    checked = run("a", "all", method="opd", teacher_check="label")
    assert (
        check_of(checked)["failed"] == {"label": 12 - metrics(checked, "answers")[0]}
        and "unused" not in caplog.text
    )
    assert (
        check_of(run("b", "all", method="opd", teacher_check="label", teacher_threshold=0))[
            "passed"
        ]
        == 12
    )
    run("c", "some", method="opd")
    assert "opd leaves 4 labels unused" in caplog.text


@pytest.mark.parametrize(
    ("share", "size", "expected"), [(0.25, 8, 2), (0.5, 4, 2), (0.25, 1, 0.25), (0.05, 10, 1)]
)
def test_labelled_videos_get_their_share_of_each_batch(share, size, expected):
    samples = [Sample(str(index), "x", (Span(1, 2),) * (index < 4)) for index in range(40)]
    config = TrainConfig(
        student="s",
        teacher="t",
        data="d",
        out="o",
        method="mixed",
        label_share=share,
        batch_size=size,
    )
    round_ = Round.over(samples, 1, config)
    batches = list(round_.batches(config))
    counts = [sum(bool(group[0].spans) for group in batch) for batch in batches]
    assert sum(counts) / len(counts) == expected and (
        share == 0.05 or max(counts) - min(counts) <= (size == 1)
    )
    assert len({group[0].video for batch in batches for group in batch}) == 40
    assert list(round_.batches(config, 2)) == batches[2:]


def test_selection_uses_the_check_where_there_is_no_label(run, stuck, cli, demo, data, tmp_path):
    job = flags(
        student=demo.student,
        teacher=demo.teacher,
        data=data["none"],
        videos=demo.folder,
        out=tmp_path / "x",
    )
    assert "--teacher-check both" in cli("select", *job, "--count", 3).err
    assert "passed its check" in cli("select", *job, "--count", 3, "--teacher-check", "both").out
    labels = {(sample.video, sample.query): sample.spans[0] for sample in load_samples(data["all"])}
    chosen = helpers.read_rows(tmp_path / "x")
    assert all(
        tuple(row["teacher_span"]) == labels[row["video"], row["query"]] and "start" not in row
        for row in chosen
    )
    assert all(row["disagreement"] == row["teacher_iou"] - row["student_iou"] > 0 for row in chosen)
    assert any(row["student_iou"] for row in chosen)
    assert metrics(run("a", "some", select=2, other_queries=False), "answers") == [4 + 2]


def test_a_random_window_moves_the_labels_with_the_frames(demo, load):
    models, samples, starts = ModelSet(*load(demo.student)), load_samples(demo.one), set()
    method = TrainConfig(student="s", data="d", out="o", method="sft").learning
    for step in range(8):
        video = load_for_step(
            models, method, 1.0, Draw([*samples, replace(samples[0], spans=())], str(step))
        )
        (frames,) = video.videos.values()
        assert len(video.samples) >= 4 and not video.samples[-1].spans
        for (start, end), colour in (
            (s.spans[0], COLOURS[s.query.split()[1]]) for s in video.samples[:-1]
        ):
            shown = [abs(frame[32, 32].astype(int) - colour).max() < 30 for frame in frames.frames]
            assert shown == [start <= time < end for time in frames.times]
        starts.add(video.samples[0].spans)
    assert len(starts) > 3
    assert load_for_step(models, method, 0.0, Draw(samples, "")).samples == samples


def test_it_is_the_same_after_a_kill_and_on_two_ranks(run, demo, data, tmp_path):
    more = {
        "steps": 4,
        "batch_size": 2,
        "random_windows": 0.7,
        "label_share": 0.5,
        "save_every": 2,
        "teacher_loss": "reverse-kl",
    }
    one = run("one", "some", **more)
    job = flags(
        student=demo.student, teacher=demo.teacher, data=data["some"], videos=demo.folder, **more
    )
    job = ["train", *job, "--method", "mixed", "--out", tmp_path / "two" / "run"]
    assert launch(*job, fault=("curriculum.check._look", 4, SIGKILL)).codes == [-9]
    assert launch(
        *job, "--shard-teacher", ranks=2, fault=("training.loop.train_step", 3, SIGKILL)
    ).codes == [2, -9]
    shutil.rmtree(
        tmp_path / "two" / "video-opd-scores"
    )  # the run has its own record of the verdicts
    assert "after step 2" in finish(*job).err
    two = tmp_path / "two" / "run"
    assert metrics(two, "loss") == pytest.approx(metrics(one, "loss"), rel=1e-3)
    assert 0 < check_of(two)["teacher_passes"] < check_of(one)["teacher_passes"]
    assert metrics(run("still", "some", **more | {"random_windows": 0}), "loss") != metrics(
        one, "loss"
    )


def test_a_teachers_spans_teach_as_labels_do_whatever_its_family(
    run, demo, random_model, monkeypatch
):
    same_weights(
        run("spans", "none", teacher_check="none"),
        run("labels", "all", teacher=None, method="sft"),
    )
    foreign = {
        "student": random_model("smolvlm"),
        "max_frames": 16,
        "prompt": None,
        "answer_format": "{start}-{end}",
    }
    out = run("foreign", "none", **foreign)
    assert metrics(out, "answers")[0] > 8 and metrics(out, "teacher_passes") == [0]
    with pytest.raises(UserError, match=r"different tokenizers.*--teacher-loss spans"):
        run("refused", "none", **foreign, method="opd")


@pytest.mark.parametrize("hint", ["zoom", "marks"])
def test_a_hint_shows_the_teacher_each_moment_and_leaves_validation_alone(
    hint, run, demo, load, monkeypatch
):
    models, samples = (
        ModelSet(*load(demo.teacher, demo.teacher), hint=hint),
        group_by_video(load_samples(demo.test))[0],
    )
    shown, prepare = [], models.teacher.prepare
    monkeypatch.setattr(
        models.teacher, "prepare", lambda video: shown.append(video) or prepare(video)
    )
    video = models.load(samples, train=True)
    assert len({video.teacher(sample) for sample in samples for _ in range(2)}) == len(shown) == 4
    whole, (start, end) = read_video(demo.video), samples[3].spans[0]
    if hint == "zoom":
        assert 0 < shown[3].times[0] < start
    else:
        assert [bool((frame[0, 0] == (255, 0, 0)).all()) for frame in shown[3].frames] == [
            start <= t < end for t in whole.times
        ]
    own = {"student": demo.teacher, "method": "opd", "val_data": demo.one}
    for labels in (
        "all",
        "none",
    ):  # with no label, the hint is about the teacher's own first answer
        out = run(labels, labels, **own, teacher_hint=hint)
        assert metrics(out, "loss")[0] > 0.001 and metrics(out, "teacher_passes") == [12]
        assert json.loads((out / "summary.json").read_text())["start"].keys() == {"step", "miou"}


def test_a_hinted_teacher_is_checked_with_its_hint(run, demo):
    own = {
        "teacher": demo.student,
        "method": "opd",
        "teacher_check": "label",
        "teacher_threshold": 0.1,
    }
    bare_check, hinted = (
        check_of(run("a", "all", **own)),
        check_of(run("b", "all", **own, teacher_hint="marks")),
    )
    assert (bare_check["teacher_passes"], hinted["teacher_passes"]) == (3, 12)


def test_a_label_speaks_for_an_unlabelled_row_of_the_same_query(run, data):
    out = run("a", "some", data=[data["none"], data["some"]], teacher_check="none")
    assert metrics(out, "answers") == [4 + 8]


def test_labelled_samples_need_no_expert_and_no_audit_to_be_chosen(
    run, demo, data, tmp_path, monkeypatch
):
    rows = [
        row | {"source": "mine" if "start" in row else "web"}
        for row in helpers.read_rows(data["some"])
    ]
    out = run(
        "a",
        "some",
        data=helpers.write_rows(tmp_path / "a.jsonl", rows),
        teacher=None,
        experts={"web": demo.teacher},
    )
    assert (
        metrics(out, "answers") == [4 + check_of(out)["passed"]]
        and check_of(out)["on_labels"] is None
    )
    monkeypatch.setattr("video_opd.curriculum.teacher_check._AUDITED_VIDEOS", 1)
    assert metrics(run("b", "all", select=11, other_queries=False), "answers") == [11]


def test_a_zoom_is_refused_to_a_teacher_that_is_not_told_times(run, random_model):
    with pytest.raises(UserError, match="told each frame's time"):
        run(
            "a",
            "all",
            student=random_model("qwen2_5_vl"),
            teacher=random_model("qwen2_5_vl"),
            method="opd",
            teacher_hint="zoom",
        )


@pytest.mark.parametrize("lora", [0, 2])
def test_an_averaged_teacher_follows_the_student_across_a_stop(lora, run, demo, tmp_path):
    own = {
        "teacher": demo.student,
        "method": "grpo",
        "teacher_weight": 1,
        "rollouts": 3,
        "lora_rank": lora,
    }
    own |= {
        "steps": 3,
        "batch_size": 1,
        "save_every": 1,
        "keep_checkpoints": 0,
        "learning_rate": 3e-3,
    }
    out = run("a", "all", **own, teacher_average=0.25)
    before, after = (
        tiny.load_file(next(out.glob(f"checkpoints/step-{n}/state/*.safetensors"))) for n in (1, 2)
    )
    torch.testing.assert_close(
        after["1.average"], 0.75 * before["1.average"] + 0.25 * after["1.weight"]
    )
    losses = metrics(out, "loss")
    assert (
        0
        < losses[1]
        < metrics(run("frozen", "all", **own | {"steps": 2, "schedule": "constant"}), "loss")[1]
    )
    (out / "summary.json").unlink()
    for step in (2, 3):
        (out / "checkpoints" / f"step-{step}" / "state" / "progress.json").unlink()
    assert metrics(run("a", "all", **own, teacher_average=0.25), "loss") == losses
