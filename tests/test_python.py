"""What a program holds goes in as it is, and what one function returns, the next takes."""

import logging
from types import SimpleNamespace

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


@pytest.fixture(scope="module")
def video(demo):
    return read_video(demo.video)


@pytest.fixture
def rows(demo):
    """Return the four labelled rows of the first test video, with its full path."""
    return [row | {"video": str(demo.video)} for row in helpers.read_rows(demo.one)]


@pytest.fixture(scope="module")
def run(teacher, demo, tmp_path_factory):
    """Return a finished run of two steps, which was given a `Grounder` and samples in memory."""
    out = tmp_path_factory.mktemp("run")
    settings = {"student": demo.student, "teacher": teacher, "steps": 2, "out": out}
    steps = []
    summary = train(**settings, data=load_samples(demo.test), on_step=steps.append)
    return SimpleNamespace(out=out, settings=settings, summary=summary, steps=steps)


def essentials(samples):
    return [(sample.path, sample.query, sample.spans, sample.problem) for sample in samples]


def nullable_data_frame(rows):
    return pd.DataFrame(rows).convert_dtypes()


def reordered_iterable_dataset(rows):
    backwards = datasets.Dataset.from_list(rows[::-1])
    return backwards.select([4, 3, 2, 1, 0]).to_iterable_dataset()


def dataset_with_video_objects(rows):
    converted = [row | {"video": {"path": row["video"], "bytes": None}} for row in rows]
    return datasets.Dataset.from_list(converted)


def rows_with_span_arrays(rows):
    converted = []
    for row in rows[:4]:
        spans = np.array([[row["start"], row["end"]]])
        converted.append({"video": row["video"], "query": row["query"], "spans": spans})
    return converted + rows[4:]


@pytest.mark.parametrize(
    "container",
    [
        list,
        iter,
        pd.DataFrame,
        nullable_data_frame,
        datasets.Dataset.from_list,
        reordered_iterable_dataset,
        dataset_with_video_objects,
        rows_with_span_arrays,
        load_samples,
    ],
)
def test_rows_in_memory_are_those_of_a_file(container, rows, tmp_path):
    rows.append(rows[0] | {"query": "unlabelled", "start": None, "end": None})
    file = helpers.write_rows(tmp_path / "a.jsonl", rows)

    assert essentials(load_samples(container(rows))) == essentials(load_samples(file))


def test_frames_in_any_form_keep_their_pixels_and_their_uneven_times():
    frames = np.random.default_rng(0).integers(0, 256, (4, 33, 47, 3), np.uint8)
    times = [0, 0.5, 0.75, 3]
    channels_first = torch.from_numpy(frames).permute(0, 3, 1, 2)
    images = [Image.fromarray(frame) for frame in frames]
    forms = [frames, list(frames), channels_first, images]

    samples = load_samples([{"video": (form, times), "query": "x"} for form in forms])

    (path,) = {sample.path for sample in samples}
    video = read_video(path, fps=100)
    assert video.times == times
    assert video.duration == 5.25
    assert (video.frames == frames).all()


def test_a_grounder_takes_frames_where_it_takes_a_path(teacher, demo, video, rows, tmp_path):
    query = rows[0]["query"]
    for number, frame in enumerate(video.frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")

    expected = teacher.ground(demo.video, query)

    assert expected[0].spans
    assert teacher.ground(video, query) == expected
    assert teacher.ground((video.frames, video.times), query) == expected
    assert teacher.ground(tmp_path, query, frame_rate=2) == expected


def test_a_row_takes_frames_or_bytes_where_it_takes_a_path(teacher, demo, video, rows):
    expected = evaluate(teacher, rows)["miou"]

    assert expected > 90
    for content in (video, {"bytes": demo.video.read_bytes(), "path": None}):
        assert evaluate(teacher, [row | {"video": content} for row in rows])["miou"] == expected


def test_a_grounder_is_evaluated_with_its_settings_and_is_not_loaded_again(teacher, demo, caplog):
    caplog.set_level(logging.INFO)

    scores = evaluate(teacher, load_samples(demo.one))
    assert "Loading" not in caplog.text

    expected = evaluate(demo.teacher, demo.one, confidence="none")
    del scores["protocol"], expected["protocol"]
    assert scores == expected


def test_a_grounders_inputs_can_be_changed_for_an_evaluation(teacher, demo):
    assert evaluate(teacher, demo.one, fps=0.2)["miou"] < evaluate(teacher, demo.one)["miou"]


def test_a_run_on_samples_in_memory_is_the_run_on_their_file(run, demo, tmp_path):
    from_file = train(**run.settings | {"teacher": demo.teacher, "out": tmp_path}, data=demo.test)

    assert run.summary["model_hash"] == from_file["model_hash"]


def test_on_step_is_given_each_steps_metrics(run):
    assert [step["loss"] for step in run.steps] == helpers.metrics(run.out, "loss")


def test_the_same_samples_in_memory_are_the_same_run(run, demo):
    assert train(**run.settings, data=load_samples(demo.test)) == run.summary


def test_other_samples_in_memory_are_refused(run, demo):
    with pytest.raises(UserError, match="differs in the samples"):
        train(**run.settings, data=load_samples(demo.one))


def test_what_train_returns_can_be_evaluated_reported_and_scored(run, demo):
    evaluate(run.summary, pd.read_json(demo.one, lines=True), demo.folder, run.out / "eval")

    assert video_opd.write_report(run.summary) == run.out / "report.html"
    assert video_opd.score(run.out / "eval", data=helpers.read_rows(demo.one))["missing"] == 0


def test_a_configuration_is_an_object_a_mapping_or_a_file(demo, tmp_path):
    settings = {
        "student": str(demo.student),
        "data": str(demo.one),
        "method": "sft",
        "steps": 1,
        "out": str(tmp_path / "a"),
    }
    file = tmp_path / "a.yaml"
    file.write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))

    summary = train(config=TrainConfig(**settings))

    assert train(settings) == summary
    assert train(file) == summary
    assert train(config=str(file)) == summary


def test_a_configuration_is_a_recipes_name(demo):
    assert video_opd.dry_run("smolvlm2-sft", student=demo.student, data=demo.one)["steps"] == 40


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda video: video.frames, "frames and their times"),
        (lambda video: (video.frames, video.times[1:]), "need as many times"),
        (lambda video: (video.frames, video.times[::-1]), "each later than the last"),
        (lambda video: (video.frames, [60 + time for time in video.times]), "start at 60 s"),
        (lambda video: (video.frames / 255, video.times), "uint8"),
        (lambda video: ".", "frame_rate"),
    ],
)
def test_a_video_that_cannot_be_grounded_names_the_cause(spoil, message, teacher, video):
    with pytest.raises(UserError, match=message):
        teacher.ground(spoil(video), "x")


def test_a_query_must_be_text(teacher, video):
    with pytest.raises(UserError, match="A query is text"):
        teacher.ground(video, [5])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"video": np.zeros((4, 8, 8, 3), np.uint8), "query": "x"}], "need their times"),
        ({"train": []}, "one split"),
        ([], "no samples"),
    ],
)
def test_data_that_cannot_be_read_names_the_cause(data, message):
    with pytest.raises(UserError, match=message):
        load_samples(data)


def test_a_network_in_memory_must_be_saved_first(teacher):
    with pytest.raises(UserError, match="save_pretrained"):
        evaluate(teacher.models.trainable_student.network, [])


def test_a_number_is_no_configuration():
    with pytest.raises(UserError, match="cannot be a int"):
        train(5)
