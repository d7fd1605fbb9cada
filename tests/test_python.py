"""What a program holds goes in as it is, and what one function returns, the next takes."""

import logging

import datasets
import helpers
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import video_opd
from video_opd import Grounder, TrainConfig, evaluate, load_samples, read_video, train
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def teacher(demo):
    return Grounder(demo.teacher, confidence="none")


@pytest.fixture
def rows(demo):
    return [row | {"video": str(demo.video)} for row in helpers.read_rows(demo.one)]


def essentials(samples):
    return [(s.path, s.query, s.spans, s.problem) for s in samples]


@pytest.mark.parametrize(
    "holder",
    [
        list,
        iter,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        datasets.Dataset.from_list,
        lambda rows: (
            datasets.Dataset.from_list(rows[::-1]).select([4, 3, 2, 1, 0]).to_iterable_dataset()
        ),
        lambda rows: datasets.Dataset.from_list(
            [r | {"video": {"path": r["video"], "bytes": None}} for r in rows]
        ),
        lambda rows: (
            [
                {
                    "video": r["video"],
                    "query": r["query"],
                    "spans": np.array([[r["start"], r["end"]]]),
                }
                for r in rows[:4]
            ]
            + rows[4:]
        ),
        load_samples,
    ],
)
def test_rows_in_memory_are_those_of_a_file(holder, rows, tmp_path):
    rows.append(rows[0] | {"query": "unlabelled", "start": None, "end": None})
    assert essentials(load_samples(holder(rows))) == essentials(
        load_samples(helpers.write_rows(tmp_path / "a.jsonl", rows))
    )


def test_frames_keep_their_pixels_and_their_uneven_times():
    frames, times = (
        np.random.default_rng(0).integers(0, 256, (4, 33, 47, 3), np.uint8),
        [0, 0.5, 0.75, 3],
    )
    forms = (
        frames,
        list(frames),
        torch.from_numpy(frames).permute(0, 3, 1, 2),
        [Image.fromarray(f) for f in frames],
    )
    (path,) = {
        sample.path
        for sample in load_samples([{"video": (form, times), "query": "x"} for form in forms])
    }
    video = read_video(path, fps=100)
    assert (video.times, video.duration) == (times, 5.25) and (video.frames == frames).all()


def test_frames_go_where_a_path_goes(teacher, demo, rows, tmp_path):
    video, query = read_video(demo.video), rows[0]["query"]
    for number, frame in enumerate(video.frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    right = teacher.ground(demo.video, query)
    assert right[0].spans and right == teacher.ground(video, query) == teacher.ground(
        (video.frames, video.times), query
    )
    assert right == teacher.ground(tmp_path, query, frame_rate=2)
    for given in (video, {"bytes": demo.video.read_bytes(), "path": None}):
        assert (
            evaluate(teacher, [row | {"video": given} for row in rows])["miou"]
            == evaluate(teacher, rows)["miou"]
            > 90
        )


def test_a_loaded_model_is_not_loaded_again_unless_its_inputs_change(teacher, demo, caplog):
    caplog.set_level(logging.INFO)
    scores = evaluate(teacher, load_samples(demo.one))
    assert "Loading" not in caplog.text and scores == evaluate(
        demo.teacher, demo.one, confidence="none"
    ) | {"protocol": scores["protocol"]}
    assert evaluate(teacher, demo.one, fps=0.2)["miou"] < scores["miou"]


def test_a_run_on_samples_in_memory_is_the_run_on_their_file(teacher, demo, tmp_path):
    how, seen = {"student": demo.student, "steps": 2}, []
    run = train(
        teacher=teacher,
        data=load_samples(demo.test),
        out=tmp_path / "a",
        on_step=seen.append,
        **how,
    )
    assert (
        run["model_hash"]
        == train(teacher=demo.teacher, data=demo.test, out=tmp_path / "b", **how)["model_hash"]
    )
    assert [step["loss"] for step in seen] == helpers.metrics(tmp_path / "a", "loss")
    assert train(teacher=teacher, data=load_samples(demo.test), out=tmp_path / "a", **how) == run
    with pytest.raises(UserError, match="differs in the samples"):
        train(teacher=teacher, data=load_samples(demo.one), out=tmp_path / "a", **how)
    evaluate(run, pd.read_json(demo.one, lines=True), demo.folder, tmp_path / "a" / "eval")
    assert video_opd.write_report(run) == tmp_path / "a" / "report.html"
    assert (
        video_opd.score(tmp_path / "a" / "eval", data=helpers.read_rows(demo.one))["missing"] == 0
    )


def test_a_configuration_is_an_object_a_mapping_a_file_or_a_recipe(demo, tmp_path):
    settings = {
        "student": str(demo.student),
        "data": str(demo.one),
        "method": "sft",
        "steps": 1,
        "out": str(tmp_path / "a"),
    }
    (file := tmp_path / "a.yaml").write_text(
        "".join(f"{name}: {value}\n" for name, value in settings.items())
    )
    assert (
        train(config=TrainConfig(**settings))
        == train(settings)
        == train(file)
        == train(config=str(file))
    )
    assert video_opd.dry_run("smolvlm2-sft", student=demo.student, data=demo.one)["steps"] == 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, v: t.ground(v.frames, "x"), "frames and their times"),
        (lambda t, v: t.ground((v.frames, v.times[1:]), "x"), "need as many times"),
        (lambda t, v: t.ground((v.frames, v.times[::-1]), "x"), "each later than the last"),
        (lambda t, v: t.ground((v.frames, [60 + time for time in v.times]), "x"), "start at 60 s"),
        (lambda t, v: t.ground((v.frames / 255, v.times), "x"), "uint8"),
        (lambda t, v: t.ground(".", "x"), "frame_rate"),
        (lambda t, v: t.ground(v, [5]), "A query is text"),
        (lambda t, v: load_samples([{"video": v.frames, "query": "x"}]), "need their times"),
        (lambda t, v: load_samples({"train": []}), "one split"),
        (lambda t, v: load_samples([]), "no samples"),
        (lambda t, v: evaluate(t._models.student.network, []), "save_pretrained"),
        (lambda t, v: train(5), "cannot be a int"),
    ],
)
def test_a_mistake_names_its_cause(call, message, teacher, demo):
    with pytest.raises(UserError, match=message):
        call(teacher, read_video(demo.video))
