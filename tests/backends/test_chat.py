"""Runs with a teacher behind a chat API, played on loopback by a server that reads pictures."""

import json
import shutil

import helpers
import pytest
import yaml
from backends.chat_server import error

from video_opd import train
from video_opd.utils.errors import UserError


@pytest.fixture
def unlabelled_job(chat, demo, tmp_path):
    """Return the settings of a run on a video's 4 events, unlabelled, and on one that it lacks."""
    queries = [row["query"] for row in helpers.read_rows(demo.one)] + ["a cat"]
    rows = [{"video": str(demo.video), "query": query} for query in queries]
    data = helpers.write_rows(tmp_path / "unlabelled.jsonl", rows)
    return {"student": demo.student, "method": "mixed", "data": data, **chat.settings}


@pytest.fixture(scope="module")
def run_on_labels(demo, tmp_path_factory):
    """Return the folder of a run on the labels of those 4 queries."""
    out = tmp_path_factory.mktemp("labels") / "run"
    train(student=demo.student, method="sft", data=demo.one, out=out)
    return out


def test_its_checked_spans_supervise_as_labels_would(
    unlabelled_job, run_on_labels, assert_same_weights, tmp_path
):
    check = train(**unlabelled_job, out=tmp_path / "run")["teacher_check"]

    assert check["passed"] == 4
    assert check["failed"] == {"no span": 1}
    assert_same_weights(tmp_path / "run", run_on_labels)


def test_a_second_run_pays_for_no_answer_again(chat, unlabelled_job, tmp_path):
    train(**unlabelled_job, out=tmp_path / "first")
    chat.requests.clear()

    train(**unlabelled_job, out=tmp_path / "second", seed=1)

    assert not chat.footage_requests


def test_a_blocked_query_is_counted_and_the_run_goes_on(chat, unlabelled_job, demo, tmp_path):
    blocked_query = helpers.read_rows(demo.one)[0]["query"]

    def block(request):
        if blocked_query in request.parts[-1]["text"]:
            return 400, error("Filtered", code="content_filter")

    chat.override = block

    check = train(**unlabelled_job, steps=1, out=tmp_path / "run")["teacher_check"]

    assert check["passed"] == 3
    assert check["failed"] == {"no span": 2}


def test_a_limit_on_pictures_is_found_before_any_footage_is_sent(chat, unlabelled_job, tmp_path):
    chat.override = lambda request: request.picture_count > 5 and (400, error("At most 5 images"))

    with pytest.raises(UserError, match=r"At most 5 images.*--teacher-max-frames"):
        train(**unlabelled_job, out=tmp_path / "run")

    assert not chat.footage_requests


def test_few_labels_are_sent_and_their_count_is_logged_first(chat, demo, tmp_path, caplog):
    caplog.set_level("INFO", "video_opd")
    unlabelled_row = {"video": str(demo.video), "query": "the red square"}
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [*helpers.read_rows(demo.train), unlabelled_row]
    )
    logs_at_requests = []
    chat.override = lambda request: (
        None if request.is_probe else logs_at_requests.append(caplog.text)
    )

    job = {"student": demo.student, "method": "mixed", "data": data, "videos": demo.folder}
    train(**job, **chat.settings, steps=1, out=tmp_path / "run")

    # Each query has one request for 8 sampled answers. At most 4 + 3 of the queries have labels.
    query_count = sum(request.body.get("n") == 8 for request in chat.footage_requests)
    assert query_count <= 1 + 4 + 3
    assert f"to {chat.url}, for {query_count} queries" in logs_at_requests[0]


def files_holding(word, folder):
    return [path for path in folder.rglob("*") if path.is_file() and word in path.read_bytes()]


class TestATokenInTheUrl:
    @pytest.fixture
    @staticmethod
    def job(chat, unlabelled_job, tmp_path):
        url = f"http://me:s3cret1@{chat.address}/s3cret2/v1?key=s3cret3"
        changes = {"teacher": url, "teacher_check": "none", "steps": 1, "out": tmp_path / "run"}
        return unlabelled_job | changes

    def test_it_is_in_no_file_and_no_log_and_the_run_resumes(self, job, cli, tmp_path, caplog):
        caplog.set_level("INFO")

        first = cli("train", *helpers.flags(**job))
        second = cli("train", *helpers.flags(**job | {"steps": 2}))

        assert "after step 1" in second.err
        assert "s3cret" not in first.out + first.err + second.out + second.err + caplog.text
        assert not files_holding(b"s3cret", tmp_path)

    def test_nor_do_the_check_the_report_and_a_selection_store_it(self, job, cli, tmp_path):
        job["teacher_check"] = "agreement"
        names = ("student", "teacher", "teacher_model", "teacher_check", "data")
        selection = {name: job[name] for name in names} | {"count": 1, "out": tmp_path / "a.jsonl"}

        trained = cli("train", *helpers.flags(**job), report=True)
        selected = cli("select", *helpers.flags(**selection))

        assert (trained.code, selected.code) == (0, 0)
        assert "Sending frames of up to 1 videos" in selected.err
        assert not files_holding(b"s3cret", tmp_path)

    def test_a_run_that_stored_it_resumes_and_stores_it_no_longer(self, job, chat, tmp_path):
        job["teacher"] = f"http://{chat.address}/s3cret/v1"
        train(**job)
        shutil.rmtree(tmp_path / "video-opd-scores")
        config = job["out"] / "config.yaml"
        stored_url = yaml.safe_load(config.read_text())["teacher"]
        config.write_text(config.read_text().replace(stored_url, job["teacher"]))

        summary = train(**job | {"steps": 2})

        assert summary["steps"] == 2
        assert "s3cret" not in config.read_text()


def test_the_labels_correct_its_late_starts(chat, demo, tmp_path):
    chat.start_delay = 0.25
    rows = helpers.read_rows(demo.test)
    labelled_rows = rows[:4]
    other_rows = rows[4:8]
    unlabelled_rows = [{"video": row["video"], "query": row["query"]} for row in other_rows]

    summary = train(
        student=demo.student,
        method="mixed",
        data=helpers.write_rows(tmp_path / "a.jsonl", labelled_rows + unlabelled_rows),
        videos=demo.folder,
        teacher_check="none",
        out=tmp_path / "run",
        **chat.settings,
    )

    (teacher_report,) = summary["teacher_check"]["vetting"]["teachers"]
    assert teacher_report["offsets"] == {"start": -0.25, "end": 0}

    verdicts = json.loads((tmp_path / "run" / "teacher-check.json").read_text())["verdicts"]
    teacher_spans = [spans[0] for _, _, spans in verdicts.values() if spans]
    assert teacher_spans == [[row["start"], row["end"]] for row in other_rows]


def test_a_method_that_needs_token_scores_is_refused(chat, demo, tmp_path):
    with pytest.raises(UserError, match="only its spans"):
        train(student=demo.student, data=demo.one, method="op-rkd", out=tmp_path, **chat.settings)


@pytest.mark.parametrize("reply", [{"hello": 1}, {"choices": []}])
def test_a_server_that_is_no_chat_api_is_refused(reply, chat, demo, tmp_path):
    chat.override = lambda request: (200, reply)

    with pytest.raises(UserError, match="no chat completion"):
        train(student=demo.student, data=demo.one, out=tmp_path, **chat.settings)
