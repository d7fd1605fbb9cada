"""`evaluate` scores a model's answers, records its protocol, and resumes after a stop."""

import json
import logging
import shutil
from dataclasses import dataclass, field
from types import SimpleNamespace

import helpers
import pytest
import tiny
from PIL import Image

from video_opd import evaluate, read_video, train
from video_opd.demo.videos import write_video
from video_opd.engine.session import LocalSession
from video_opd.evaluation.records import EvalProtocol, Scores
from video_opd.evaluation.score import score
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference import single_span_scan
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@dataclass
class ModelCalls:
    """The queries that reach the model, video by video."""

    queries: list = field(default_factory=list)
    limit: int | None = None  # after so many videos, the next gets a Ctrl-C


@pytest.fixture
def calls(monkeypatch):
    calls = ModelCalls()
    answer = LocalSession.answer

    def record_and_answer(session, queries, *arguments, **keywords):
        if len(calls.queries) == calls.limit:
            raise KeyboardInterrupt
        calls.queries.append(queries)
        return answer(session, queries, *arguments, **keywords)

    monkeypatch.setattr(LocalSession, "answer", record_and_answer)
    return calls


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


# The folder and its protocol


@pytest.fixture(scope="module")
def with_two_spans(demo, tmp_path_factory):
    """Return an evaluation on labels that each have a second span, which the model cannot find."""
    rows = helpers.read_rows(demo.test)
    for row in rows:
        row["spans"] = [[20, 21], [row.pop("start"), row.pop("end")]]

    folder = tmp_path_factory.mktemp("two_spans")
    data = helpers.write_rows(folder / "a.jsonl", rows)
    scores = evaluate(demo.student, data, demo.folder, folder / "out", video_tokens=99)
    return SimpleNamespace(data=data, out=folder / "out", scores=scores)


def test_the_scores_file_records_the_protocol(with_two_spans, demo):
    protocol = json.loads((with_two_spans.out / "scores.json").read_text())["protocol"]

    assert protocol["model"] == str(demo.student)
    assert protocol["prompt"] == "When is {query} shown?"
    assert protocol["fps"] == 2
    assert protocol["video_tokens"] == 99
    assert {"video-opd", "transformers"} <= protocol["versions"].keys()


def test_the_protocol_records_how_windows_were_cut_and_combined(demo):
    scores = evaluate(demo.student, demo.one, single_span=True, window_stride=1)

    assert scores["protocol"]["single_span"] is True
    assert scores["protocol"]["window_stride"] == 1


@pytest.mark.parametrize(("has_none_label", "iou"), [(False, 1), (True, 0)])
def test_an_unsure_single_span_is_scored_unless_a_label_says_none(
    has_none_label, iou, footage, monkeypatch, tmp_path
):
    unsure = ScoredSpan(Span(1, 2), 0.1)
    monkeypatch.setattr(single_span_scan, "best_single_span", lambda votes: unsure)
    clip = {"video": str(footage.a), "clip_start": 0, "clip_end": 12}
    rows = [clip | {"query": "the red square", "start": 1, "end": 2}]
    if has_none_label:
        rows.append(clip | {"query": "the white square", "spans": []})

    evaluate(footage.model, rows, out=tmp_path, single_span=True)

    assert helpers.read_rows(tmp_path / "predictions.jsonl")[0]["iou"] == iou


def test_the_scores_have_the_keys_that_their_types_declare(with_two_spans):
    scores = with_two_spans.scores

    assert Scores.__required_keys__ <= scores.keys() <= Scores.__annotations__.keys()
    assert scores["protocol"].keys() >= EvalProtocol.__required_keys__
    assert scores["protocol"].keys() <= EvalProtocol.__annotations__.keys()


def test_the_mean_lies_inside_its_interval(with_two_spans):
    lower, upper = with_two_spans.scores["intervals"]["miou"]

    assert lower < with_two_spans.scores["miou"] < upper


def test_scores_by_length_use_the_videos_durations(with_two_spans):
    assert with_two_spans.scores["by"]["video_length"]["up to 30 s"]["samples"] == 16


@pytest.mark.parametrize("name", [".", "timelens.jsonl"])
@pytest.mark.parametrize("gives_data", [False, True])
def test_the_stored_predictions_score_the_same_again(name, gives_data, with_two_spans):
    data = with_two_spans.data if gives_data else None

    scores = score([with_two_spans.out / name], data)

    assert scores["samples"] == 16
    assert scores["miou"] == with_two_spans.scores["miou"]
    assert scores["r@0.7"] == with_two_spans.scores["r@0.7"]


# Resuming


@pytest.fixture(scope="module")
def finished(demo, tmp_path_factory):
    """Return an evaluation that ran without a stop. It is shared, so change only a `copy`."""
    out = tmp_path_factory.mktemp("finished")
    return SimpleNamespace(out=out, scores=evaluate(demo.student, demo.test, out=out))


def evaluate_until(video_count, calls, *arguments, **keywords):
    """Run an evaluation that is stopped after so many videos, and forget what it asked."""
    calls.limit = video_count
    with pytest.raises(KeyboardInterrupt):
        evaluate(*arguments, **keywords)
    calls.limit = None
    calls.queries.clear()


def test_a_stopped_evaluation_resumes_to_the_same_result(finished, demo, calls, tmp_path, caplog):
    caplog.set_level(logging.INFO, "video_opd")
    evaluate_until(2, calls, demo.student, demo.test, out=tmp_path)

    scores = evaluate(demo.student, demo.test, out=tmp_path)

    assert "8 of 16 answers are stored already." in caplog.text
    assert len(calls.queries) == 2
    assert scores == finished.scores
    assert contents(tmp_path)["predictions.jsonl"] == contents(finished.out)["predictions.jsonl"]


def test_a_kill_in_mid_write_loses_one_videos_answers(finished, demo, calls, tmp_path):
    evaluate_until(2, calls, demo.student, demo.test, out=tmp_path)
    answers = tmp_path / "answers.partial.jsonl"
    answers.write_bytes(answers.read_bytes()[:-9])

    scores = evaluate(demo.student, demo.test, out=tmp_path)

    assert [len(set(queries)) for queries in calls.queries] == [4, 4, 4]
    assert scores == finished.scores


def test_a_video_that_changed_during_a_stop_is_named_and_answered_again(
    demo, calls, copy, tmp_path, caplog
):
    folder = copy(demo.folder)
    evaluate_until(2, calls, demo.student, folder / "test.jsonl", out=tmp_path)
    shutil.copy(folder / "videos" / "train-0000.mp4", folder / "videos" / "test-0000.mp4")

    evaluate(demo.student, folder / "test.jsonl", out=tmp_path)

    assert "earlier answers do not count: 'videos/test-0000.mp4'." in caplog.text
    assert len(calls.queries) == 3


def test_a_finished_evaluation_loads_no_weights(finished, demo, copy, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    assert evaluate(demo.student, demo.test, out=copy(finished.out)) == finished.scores


def assert_refused(message, out, model, data, **settings):
    """Check that the folder is refused, and is left as it was."""
    contents_before = contents(out)
    with pytest.raises(UserError, match=message):
        evaluate(model, data, out=out, **settings)
    assert contents(out) == contents_before


def test_a_folder_with_other_settings_is_refused(finished, demo, copy):
    assert_refused("differs in fps", copy(finished.out), demo.student, demo.test, fps=1)


def test_a_folder_with_other_samples_is_refused(finished, demo, copy):
    assert_refused("differs in the samples", copy(finished.out), demo.student, demo.train)


def test_a_folder_with_other_weights_is_refused(demo, copy, tmp_path):
    model = copy(demo.student)
    evaluate(model, demo.one, demo.folder, out=tmp_path)
    tiny.edit_network(model, lambda network: network.get_decoder().norm.weight.add_(1))

    assert_refused("differs in the model's weights", tmp_path, model, demo.one)


# Bad videos and samples


@pytest.fixture(scope="module")
def faulty(demo, tmp_path_factory):
    """Return an evaluation of 16 good samples, 4 faulty ones, and one that has no label."""
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "broken.mp4").touch()

    rows = helpers.read_rows(demo.test)
    for fault in ({"video": "broken.mp4"}, {"video": "absent.mp4"}, {"query": ""}, {"end": 0}):
        rows.append(rows[0] | fault)
    rows.append({"video": "v", "query": "x"})

    data = helpers.write_rows(folder / "a.jsonl", rows)
    scores = evaluate(demo.teacher, data, demo.folder, folder / "out")
    return SimpleNamespace(folder=folder, data=data, out=folder / "out", scores=scores)


def eval_command(demo, folder):
    """Return the command that resumes the faulty evaluation, in a copy of its folder."""
    paths = {"data": folder / "a.jsonl", "videos": demo.folder, "out": folder / "out"}
    return ["eval", *helpers.flags(model=demo.teacher, **paths)]


def test_bad_videos_and_samples_count_as_misses(faulty, demo):
    miou_of_good_samples = evaluate(demo.teacher, demo.test)["miou"]

    assert faulty.scores["samples"] == 20
    assert faulty.scores["miou"] == pytest.approx(miou_of_good_samples * 16 / 20)


@pytest.mark.parametrize("gives_data", [False, True])
def test_they_are_misses_in_the_stored_predictions_too(gives_data, faulty):
    scores = score([faulty.out], faulty.data if gives_data else None)

    assert scores["samples"] == 20
    assert scores["miou"] == pytest.approx(faulty.scores["miou"])


def test_the_command_names_each_failure(faulty, demo, copy, cli):
    output = cli(*eval_command(demo, copy(faulty.folder))).out

    assert "3 failed" in output
    assert "broken.mp4" in output
    assert "absent.mp4" in output
    assert "line 19: the query is missing" in output


def test_a_second_call_keeps_the_misses(faulty, demo, copy, cli):
    scores = json.loads(cli(*eval_command(demo, copy(faulty.folder)), "--json").out)

    assert scores["samples"] == 20
    assert scores["miou"] == pytest.approx(faulty.scores["miou"])


def test_a_second_call_tries_a_failed_video_again(faulty, demo, copy, cli):
    folder = copy(faulty.folder)
    shutil.copy(demo.video, folder / "broken.mp4")

    scores = json.loads(cli(*eval_command(demo, folder), "--json").out)

    assert scores["failed"] == 2


def test_it_stops_early_when_most_videos_are_bad(demo, calls, tmp_path):
    rows = []
    for index in range(100):
        # Every tenth video is good, and those are the ones that are opened beforehand.
        content = demo.video.read_bytes() if index % 10 == 0 else b""
        (tmp_path / f"{index}.mp4").write_bytes(content)
        rows.append({"video": index, "query": "x", "start": 0, "end": 1})
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)

    with pytest.raises(UserError, match=r"videos tried cannot be read.*not a video"):
        evaluate(demo.teacher, data)
    assert len(calls.queries) == 2


# Clips


@pytest.fixture(scope="module", params=["long", "pictures"])
def two_clips(request, demo, tmp_path_factory):
    """Return rows about two clips of 8 s, in one video file or in one folder of frames."""
    folder = tmp_path_factory.mktemp("clips")
    frames = [*read_video(demo.video).frames, *read_video(demo.other_video).frames]
    if request.param == "long":
        write_video(folder / "long.mp4", frames, 2)
    else:
        (folder / "pictures").mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / "pictures" / f"{index}.png")

    # Each of the two videos had four rows.
    rows = []
    for index, row in enumerate(helpers.read_rows(demo.test)[:8]):
        clip_start = 8 * (index // 4)
        clip = {"clip_start": clip_start, "clip_end": clip_start + 8}
        rows.append(row | clip | {"video": request.param, "fps": 2})
    return helpers.write_rows(folder / "a.jsonl", rows)


def test_a_clip_is_answered_in_its_own_time(two_clips, demo):
    assert evaluate(demo.teacher, two_clips)["miou"] > 90


def test_training_takes_each_clip_as_a_video(two_clips, demo, tmp_path):
    train(student=demo.student, teacher=demo.teacher, data=two_clips, out=tmp_path)

    assert helpers.metrics(tmp_path, "videos")[0] == 2


# Multiple-choice questions

QUESTION = "Which?\nA. up\nB. down"


@pytest.fixture(scope="module")
def always_b(demo, tmp_path_factory):
    """Return a model that is trained to open every answer with "B.", however long the query."""
    rows = []
    for option_count in range(0, 24, 4):
        query = "Which?" + " A. up" * option_count
        rows.append({"video": str(demo.video), "query": query, "start": 1, "end": 2})

    folder = tmp_path_factory.mktemp("always_b")
    summary = train(
        student=demo.student,
        method="sft",
        data=helpers.write_rows(folder / "a.jsonl", rows),
        out=folder / "run",
        steps=60,
        prompt="{query}",
        answer_format="B. {start:.0f}-{end:.0f}",
        learning_rate=5e-3,
    )
    return summary["model"]


@pytest.fixture
def questions(tmp_path):
    """Return three questions in TempCompass's format. B is right for two of them."""
    answer_a = {"question": QUESTION, "answer": "A. up"}
    answer_b = {"question": QUESTION, "answer": "B. down"}
    by_video = {"test-0000": {"speed": [answer_b], "order": [answer_a, answer_b]}}
    return helpers.write_rows(tmp_path / "questions.json", [by_video])


def test_questions_are_asked_with_their_options_and_for_a_letter(always_b, questions, demo, calls):
    scores = evaluate(always_b, questions, demo.folder)

    assert calls.queries == [[QUESTION]]  # the three rows ask the same
    assert "letter" in scores["protocol"]["prompt"]


def test_a_model_that_always_answers_b_is_right_where_b_is(
    always_b, questions, demo, cli, tmp_path
):
    scores = evaluate(always_b, questions, demo.folder, tmp_path / "out")

    accuracies = {name: subset["accuracy"] for name, subset in scores["by"]["category"].items()}
    assert accuracies == {"speed": 100, "order": 50}
    assert "66.67" in cli("score", tmp_path / "out").out


def test_training_refuses_questions(questions, demo, tmp_path):
    with pytest.raises(UserError, match="only eval takes"):
        train(student=demo.student, teacher=demo.teacher, data=questions, out=tmp_path / "run")
