"""A served model, against a stand-in for vLLM and against the same model loaded here."""

import json
import threading

import helpers
import pytest
import torch
from helpers import flags, metrics
from stand_in import GENERATE

from video_opd import evaluate, train
from video_opd.engine.session import Completion
from video_opd.engine.shared import SharedSession


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_it_gives_the_local_teachers_log_probabilities(
    family, serve, teacher_session, random_model, copy, uneven_video, awkward_completions
):
    student = copy(random_model(family))
    teacher = random_model(family, 1)

    # With two end tokens, the server's scores of both must be added up.
    generation_config = student / "generation_config.json"
    end_token = json.loads(generation_config.read_text())["eos_token_id"]
    helpers.edit_json(generation_config, eos_token_id=[end_token, 9])
    completions = awkward_completions(end_token)

    served = teacher_session(student, serve(teacher).url, uneven_video, prompt="{query}")
    local = teacher_session(student, teacher, uneven_video, prompt="{query}")

    torch.testing.assert_close(
        served.token_log_probs(completions), local.token_log_probs(completions), atol=1e-4, rtol=0
    )


def test_training_matches_the_local_sampled_estimator(server, job, demo, tmp_path, cli):
    train(**job, teacher=demo.teacher, estimator="sampled", out=tmp_path / "local")
    result = cli("train", *flags(**job, teacher=server.url + "/v1", out=tmp_path / "served"))

    assert "uses the sampled estimator" in result.err
    assert "temperature" not in result.err

    local_losses = metrics(tmp_path / "local", "loss")
    assert metrics(tmp_path / "served", "loss") == pytest.approx(local_losses, abs=1e-3)


def test_a_temperature_other_than_1_logs_a_warning(server, job, tmp_path, cli):
    settings = job | {"temperature": 0.9, "steps": 1}

    result = cli("train", *flags(**settings, teacher=server.url, out=tmp_path))

    assert "give --temperature 1" in result.err


def test_the_api_key_is_sent_but_never_stored(server, job, tmp_path, cli, monkeypatch):
    server.key = "sk-secret"
    monkeypatch.setenv("VLLM_API_KEY", server.key)

    result = cli("train", *flags(**job | {"steps": 1}, teacher=server.url, out=tmp_path))

    assert result.code == 0
    for path in tmp_path.rglob("*"):
        if path.is_file():
            assert b"sk-secret" not in path.read_bytes()


def test_a_served_expert_takes_part_in_selection_training_and_validation(
    server, job, demo, tmp_path
):
    rows = helpers.read_rows(demo.test)[:8]
    for index, row in enumerate(rows):
        row["source"] = "ab"[index % 2]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    val_rows = [row | {"video": "videos/test-0002.mp4"} for row in rows[:2]]
    out = tmp_path / "run"

    summary = train(
        **job | {"data": data},
        videos=demo.folder,
        teacher=demo.teacher,
        experts={"b": server.url},
        select=7,
        teacher_predictions=2,
        val_data=val_rows,
        val_every=3,
        out=out,
    )

    selected_rows = helpers.read_rows(out / "selections" / "round-1.jsonl")
    assert {row["source"] for row in selected_rows} == {"a", "b"}
    assert min(row["teacher_iou"] for row in selected_rows) > 0.7
    assert metrics(out, "teacher_passes") == [2, 2, 2]
    assert summary["start"]["kl"] > 0


def test_the_server_scores_while_the_student_does(server, job, tmp_path, monkeypatch):
    answer = server.answer
    student_logits = SharedSession._logits
    scoring_requests = threading.Semaphore(0)

    def answer_and_signal(route, body, authorization):
        if route == GENERATE:
            is_probe = len(body["token_ids"]) <= 100
            if not is_probe and "prompt_logprobs" in body["sampling_params"]:
                scoring_requests.release()
        return answer(route, body, authorization)

    def logits_after_the_teacher_is_asked(session, completions):
        assert scoring_requests.acquire(timeout=20)
        return student_logits(session, completions)

    monkeypatch.setattr(server, "answer", answer_and_signal)
    monkeypatch.setattr(SharedSession, "_logits", logits_after_the_teacher_is_asked)

    summary = train(**job | {"steps": 1}, teacher=server.url, out=tmp_path)

    assert summary["steps"] == 1


def test_one_more_pair_of_markers_logs_a_warning_and_scores_still_line_up(
    server, teacher_session, demo, caplog
):
    local = teacher_session(demo.student, demo.teacher, demo.video)
    (right,) = local.answer([helpers.read_rows(demo.test)[1]["query"]])
    wrong = Completion(right.query, (70, *right.answer[1:]))

    usual = teacher_session(demo.student, server.url, demo.video)
    assert "transformers 5.25" not in caplog.text

    server.quirks.add("outer markers")
    marked = teacher_session(demo.student, server.url, demo.video)

    assert "transformers 5.25" in caplog.text
    assert len(marked.video.prefix) == len(usual.video.prefix) + 2
    assert marked.token_log_probs([right])[0] > marked.token_log_probs([wrong])[0] + 2


@pytest.fixture
def ground(cli, demo):
    """Return a function that runs `ground` on the demo's video, with a model and more flags."""

    def ground(model, *more_flags):
        options = flags(confidence="none", json=True, model=model)
        return cli("ground", demo.video, "the red square", *options, *more_flags)

    return ground


def test_model_files_are_asked_for_where_the_servers_folder_is_not_here(server, ground):
    server.cards[0]["root"] = "/elsewhere/teacher"

    assert "--model-files" in ground(server.url).err


def test_model_files_take_the_place_of_the_servers_folder(server, ground, demo, caplog):
    server.cards[0]["root"] = "/elsewhere/teacher"

    served = ground(server.url, "--model-files", demo.teacher)

    assert served.code == 0
    assert served.out == ground(demo.teacher).out
    # The demo's teacher has two settings that vLLM reads otherwise than transformers.
    assert "mrope_interleaved" in caplog.text
    assert "--no-mm-device-do-normalize" in caplog.text


def test_a_served_model_cannot_be_pooled(server, ground, random_model):
    served = ground(server.url, "--model-files", random_model("smolvlm"), "--pooled-tokens", 1)

    assert "cannot change a served model" in served.err


def test_model_files_log_a_warning_for_a_local_model(ground, demo):
    assert "not served: model_files" in ground(demo.teacher, "--model-files", demo.teacher).err


def test_a_token_in_a_served_models_url_is_not_stored(server, demo, tmp_path):
    server.key = "s3cret"
    url = server.url.replace("http://", "http://s3cret@")

    evaluate(url, demo.one, confidence="none", out=tmp_path)

    for path in tmp_path.glob("*.json*"):
        assert "s3cret" not in path.read_text()


def test_a_teachers_answer_that_is_cut_short_is_no_answer(server, teacher_session, demo, caplog):
    session = teacher_session(demo.student, server.url, demo.video, max_new_tokens=2)

    assert session.answer(["the red square"]) == [Completion("the red square", ())]
    assert "raise --max-new-tokens" in caplog.text
