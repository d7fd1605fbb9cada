"""TVDF with the demo's real models, as the command `select` and within `train`."""

import json
from types import SimpleNamespace

import helpers
import pytest

from video_opd import evaluate, load_samples, select, train
from video_opd.demo.videos import make_videos
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Return 48 samples of 12 videos. Every third label lies where its square is not."""
    folder = tmp_path_factory.mktemp("pool")
    rows = make_videos(folder, "pool", 12, seed=3)
    for row in rows[::3]:
        if row["start"] > 0:
            row |= {"start": 0, "end": row["start"]}
        else:
            row |= {"start": row["end"], "end": 8}
    return helpers.write_rows(folder / "pool.jsonl", rows)


@pytest.fixture(scope="module")
def run(demo, pool, tmp_path_factory):
    """Return a function that selects from the pool. The module's calls share one score cache."""
    out = tmp_path_factory.mktemp("selection") / "chosen.jsonl"
    defaults = {"student": demo.student, "teacher": demo.teacher, "data": pool, "out": out}

    def run(count, **settings):
        report = select(**defaults | settings, count=count, device="cpu", workers=0)
        return SimpleNamespace(report=report, rows=helpers.read_rows(out))

    return run


def names(rows):
    return [(row["video"], row["query"]) for row in rows]


def column(rows, name):
    return [row[name] for row in rows]


def evaluated_ious(model, data, out):
    """Return the IoU that `eval` gives each sample, by its video and query."""
    evaluate(model, data, out=out, confidence="none")
    predictions = helpers.read_rows(out / "predictions.jsonl")
    return dict(zip(names(predictions), column(predictions, "iou"), strict=True))


def test_trpv_drops_the_wrong_labels(run, pool):
    wrong = set(names(helpers.read_rows(pool)[::3]))

    selection = run(30, sampler="dsus")

    dropped = selection.report["dropped"]
    assert wrong.isdisjoint(names(selection.rows))
    assert 16 <= dropped["unreliable"] <= 18
    assert sum(dropped.values()) == 48 - 30


def test_without_trpv_wrong_labels_are_chosen(run, pool):
    wrong = set(names(helpers.read_rows(pool)[::3]))

    assert wrong.intersection(names(run(30, sampler="dsus", trpv=False).rows))


def test_the_students_iou_is_the_one_that_eval_gives(run, demo, pool, tmp_path):
    rows = run(48, trpv=False).rows

    ious = evaluated_ious(demo.student, pool, tmp_path)

    assert column(rows, "student_iou") == [ious[name] for name in names(rows)]


def test_the_rows_are_ordered_by_the_teachers_iou_less_the_students(run):
    rows = run(48, trpv=False).rows

    differences = [row["teacher_iou"] - row["student_iou"] for row in rows]
    assert column(rows, "disagreement") == differences
    assert differences == sorted(differences, reverse=True)


def test_more_teacher_predictions_give_a_finer_score(run):
    from_one = run(48, trpv=False, temperature=3, teacher_predictions=1).rows
    from_five = run(48, trpv=False, temperature=3, teacher_predictions=5).rows

    assert len(set(column(from_one, "teacher_iou"))) < len(set(column(from_five, "teacher_iou")))


def test_each_switch_and_sampler_changes_the_choice(run):
    variants = [
        {},
        {"dbtp": False},
        {"dbtp": False, "seed": 1},
        {"dbtp": False, "trpv": False},
        {"disagreement": "kl"},
        {"coupling": True},
        {"sampler": "dsus"},
        {"sampler": "bbds"},
        {"sampler": "gwds"},
    ]

    choices = {frozenset(names(run(10, **settings).rows)) for settings in variants}

    assert len(choices) == len(variants)


def test_a_random_choice_asks_no_model(run):
    report = run(10, dbtp=False, trpv=False, teacher=None).report

    assert report["student_passes"] == 0
    assert report["teacher_passes"] == 0


def test_disagreement_by_kl_needs_no_labels(run, pool, demo):
    rows = [{"video": video, "query": query} for video, query in names(helpers.read_rows(pool))]
    settings = {"data": rows, "videos": pool.parent, "disagreement": "kl", "trpv": False}

    to_teacher = column(run(5, **settings).rows, "kl")
    to_itself = column(run(5, **settings, teacher=demo.student).rows, "kl")

    assert to_teacher == sorted(to_teacher, reverse=True)
    assert to_teacher[-1] > 1
    assert to_itself == [0] * 5


def test_a_score_is_reused_until_a_model_that_it_asked_changes(run, demo, tmp_path):
    def passes(**changes):
        report = run(1, data=demo.one, sampler="dsus", score_cache=tmp_path, **changes).report
        return {"student": report["student_passes"], "teacher": report["teacher_passes"]}

    assert passes() == {"student": 1, "teacher": 1}
    assert passes(seed=1) == {"student": 0, "teacher": 0}
    assert passes(student=demo.teacher) == {"student": 1, "teacher": 0}
    assert passes(teacher_video_tokens=999) == {"student": 0, "teacher": 1}


def test_a_second_evaluation_is_not_stopped_by_the_bad_videos_that_are_left(demo, tmp_path):
    rows = []
    for index in range(30):
        (tmp_path / f"{index}.mp4").write_bytes(demo.video.read_bytes() if index < 18 else b"")
        rows.append({"video": index, "query": "x", "start": 0, "end": 1})
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)

    for _ in range(2):
        assert (
            evaluate(demo.student, data, out=tmp_path / "eval", confidence="none")["failed"] == 12
        )


def test_too_few_reliable_samples_name_a_remedy_that_works(run):
    with pytest.raises(
        UserError, match=r"Only 3\d of 48 .* teacher gets wrong.*--teacher-threshold"
    ):
        run(40)

    assert len(run(40, teacher_threshold=0).rows) == 40


def test_a_pool_of_wrong_labels_leaves_nothing_to_choose(run, pool):
    with pytest.raises(UserError, match="Only 0 of 16"):
        run(1, data=helpers.read_rows(pool)[::3], videos=pool.parent)


def test_too_small_a_pool_is_refused_before_any_weights_load(run, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    with pytest.raises(UserError, match="the data has 48"):
        run(49)


def test_a_users_file_is_not_replaced(run, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    out = helpers.write_rows(tmp_path / "mine.jsonl", helpers.read_rows(pool))

    with pytest.raises(UserError, match="not ours to replace"):
        run(1, out=out)


def sample_contents(*data):
    return {
        (sample.path, sample.query, sample.spans, sample.clip) for sample in load_samples(*data)
    }


def test_select_writes_a_file_that_train_reads_from_anywhere(cli, demo, pool, tmp_path):
    rows = helpers.read_rows(pool)[:8]
    spans = [[rows[1].pop("start"), rows[1].pop("end")], [7.9, 8]]
    rows[1] |= {"spans": spans, "clip_start": 0, "clip_end": 8}
    rows.append(rows[0] | {"end": -1})
    rows.append({"video": rows[0]["video"], "query": "x"})
    rows.append(rows[0] | {"video": "absent"})
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    out = tmp_path / "far" / "b.jsonl"
    models = helpers.flags(student=demo.student, teacher=demo.teacher)

    result = cli("select", *models, *helpers.flags(data=data, videos=pool.parent, out=out, count=5))

    for text in ("5 of 11", "1 are faulty", "1 have no label", "1 have a missing", "3 are ones"):
        assert text in result.out

    chosen = sample_contents(out)
    assert len(chosen) == 5
    assert chosen < sample_contents(data, pool.parent)
    assert any(clip for *_, clip in chosen)

    assert cli("train", *models, "--data", out, "--out", tmp_path / "run").code == 0
    assert helpers.metrics(tmp_path / "run", "answers")[0] == 5


@pytest.fixture(scope="module")
def round_settings(demo, pool):
    models = {"student": demo.student, "teacher": demo.teacher}
    return models | {"data": pool, "select": 6, "sampler": "dsus"}


@pytest.fixture(scope="module")
def two_rounds(round_settings, tmp_path_factory):
    """Return a run of two rounds, with a checkpoint between them, and each round's selection."""
    out = tmp_path_factory.mktemp("rounds") / "run"
    train(**round_settings, out=out, rounds=2, steps=7, save_every=4, learning_rate=2e-3)
    return SimpleNamespace(
        out=out,
        first=helpers.read_rows(out / "selections" / "round-1.jsonl"),
        second=helpers.read_rows(out / "selections" / "round-2.jsonl"),
    )


def test_rounds_share_the_steps(two_rounds):
    assert helpers.metrics(two_rounds.out, "round") == [1, 1, 1, 1, 2, 2, 2]


def test_the_teacher_is_scored_in_the_first_round_only(two_rounds):
    reports = [report for report in helpers.metrics(two_rounds.out, "selection") if report]

    assert column(reports, "teacher_passes") == [12, 0]


def test_a_round_is_scored_with_the_current_student(two_rounds, pool, tmp_path):
    ious = evaluated_ious(two_rounds.out / "checkpoints" / "step-4", pool, tmp_path)

    first = two_rounds.first
    second = two_rounds.second
    assert column(second, "student_iou") == [ious[name] for name in names(second)]
    assert column(first, "student_iou") != [ious[name] for name in names(first)]


def test_a_chosen_videos_other_reliable_queries_are_trained_on_too(two_rounds):
    chosen = [row for row in two_rounds.first if row["chosen"]]
    others = [row for row in two_rounds.first if not row["chosen"]]

    assert len(chosen) == 6
    assert min(column(others, "teacher_iou")) >= 0.5
    assert set(column(others, "video")) <= set(column(chosen, "video"))
    assert helpers.metrics(two_rounds.out, "answers")[0] == len(chosen) + len(others)


def test_the_other_queries_can_be_left_out(two_rounds, round_settings):
    out = two_rounds.out.with_name("alone")  # beside the first run, whose scores it reuses

    train(**round_settings, out=out, other_queries=False)

    assert helpers.metrics(out, "answers")[0] == 6


@pytest.fixture(params=["source", "camera"])
def routed(request, pool):
    """Return the settings for eight rows, whose field for routing is in turn "a" and "b"."""
    rows = helpers.read_rows(pool)[:8]
    for index, row in enumerate(rows):
        row[request.param] = "ab"[index % 2]
    return {"data": rows, "videos": pool.parent, "route_by": request.param}


def test_select_scores_each_sample_by_its_expert(routed, run, demo, tmp_path):
    settings = {"disagreement": "kl", "trpv": False, "score_cache": tmp_path}

    selection = run(8, **routed, **settings, experts={"a": demo.student})

    # The expert for "a" is the student itself.
    for row in selection.rows:
        assert (row["kl"] == 0) == (row[routed["route_by"]] == "a")
    assert selection.report["teacher_passes"] == 4


def test_train_distils_each_sample_from_its_expert(routed, cli, demo, tmp_path):
    def first_loss(name, lines, **settings):
        data = tmp_path / "a.jsonl"
        data.write_text("\n".join(lines))
        job = {"student": demo.student, "videos": routed["videos"], "out": tmp_path / name}
        assert cli("train", *helpers.flags(**job, **settings, data=data)).code == 0
        return helpers.metrics(tmp_path / name, "loss")[0]

    # The rows of "b" keep their line numbers, which seed their rollouts.
    all_lines = [json.dumps(row) for row in routed["data"]]
    b_lines = [line if index % 2 else "" for index, line in enumerate(all_lines)]
    experts = f"a={demo.student},b={demo.teacher},c=unused"

    routed_loss = first_loss("both", all_lines, route_by=routed["route_by"], experts=experts)
    b_loss = first_loss("b", b_lines, teacher=demo.teacher)

    # The expert for "a" is the student itself, so half of the answers have no loss.
    assert routed_loss == pytest.approx(b_loss / 2, rel=1e-4)


def test_experts_that_take_no_sample_are_refused(routed, run, demo):
    only_b = routed | {"data": routed["data"][1::2]}
    message = f"No sample goes to any of the experts. The samples' {routed['route_by']} is 'b'"

    with pytest.raises(UserError, match=message):
        run(1, **only_b, experts={"a": demo.student})


def test_samples_that_no_model_takes_are_refused(routed, run, demo):
    message = f"No expert takes the samples whose {routed['route_by']} is 'b'"

    with pytest.raises(UserError, match=message):
        run(1, **routed, experts={"a": demo.student}, teacher=None)


def test_a_model_can_be_its_own_teacher_with_more_frames(demo, tmp_path):
    settings = {"student": demo.teacher, "teacher": demo.teacher, "data": demo.one, "fps": 1}

    train(**settings, out=tmp_path / "same")
    train(**settings, out=tmp_path / "more", teacher_fps=2)

    assert helpers.metrics(tmp_path / "same", "loss")[0] == 0
    assert helpers.metrics(tmp_path / "more", "loss")[0] > 1
    assert json.loads((tmp_path / "more" / "model" / "video_opd.json").read_text())["fps"] == 1
