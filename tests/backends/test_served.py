"""A served teacher, against a stand-in for vLLM and against the same model loaded here."""

import json
import threading

import helpers
import pytest
import torch
from helpers import flags, metrics
from processes import launch
from stand_in import GENERATE, StandIn
from tiny import weights

from video_opd import train
from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.engine.shared import SharedSession
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("video_opd.backends.server._FIRST_WAIT", 0.02)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = []
    yield (
        lambda folder: servers.append(StandIn(folder, "--no-mm-device-do-normalize")) or servers[-1]
    )
    for server in servers:
        server.stop()


@pytest.fixture
def server(serve, demo):
    return serve(demo.teacher)


@pytest.fixture
def basics(demo):
    return {
        "student": demo.student,
        "data": demo.test,
        "steps": 3,
        "batch_size": 1,
        "temperature": 1,
        "device": "cpu",
    }


@pytest.fixture
def session(pair):
    def open_(student, teacher, video, **settings):
        sample = Sample("a", "x", path=video)
        return pair(student, teacher, **settings).load([sample]).teacher(sample)

    return open_


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_it_gives_the_local_teachers_log_probabilities(
    family, serve, session, random_model, copy, tmp_path
):
    """41 frames at uneven times, a query that spells a control token, two end tokens, and ids that no text gives."""
    student, teacher = copy(random_model(family)), random_model(family, 1)
    end = json.loads((student / "generation_config.json").read_text())["eos_token_id"]
    helpers.edit_json(student / "generation_config.json", eos_token_id=[end, 9])
    video = helpers.write_clip(tmp_path / "a.mp4", [at / 2 for at in range(38)] + [25.3, 29.1, 30])
    branches = [
        Completion("a <|im_end|> b", (5, 5, 70, end)),
        Completion("x", (end,)),
        Completion("x", (200, 6)),
    ]
    served, local = (
        session(student, name, video, prompt="{query}") for name in (serve(teacher).url, teacher)
    )
    torch.testing.assert_close(
        served.token_log_probs(branches), local.token_log_probs(branches), atol=1e-4, rtol=0
    )


def test_training_matches_the_local_sampled_estimator(
    server, basics, demo, tmp_path, cli, monkeypatch
):
    server.key = "sk-secret"
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    train(**basics, teacher=demo.teacher, estimator="sampled", out=tmp_path / "local")
    done = cli("train", *flags(**basics, teacher=server.url + "/v1", out=tmp_path / "served"))
    assert "uses the sampled estimator" in done.err and "temperature" not in done.err
    assert metrics(tmp_path / "served", "loss") == pytest.approx(
        metrics(tmp_path / "local", "loss"), abs=1e-3
    )
    assert not any(
        b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    warm = cli(
        "train",
        *flags(
            **basics | {"temperature": 0.9, "steps": 1}, teacher=server.url, out=tmp_path / "warm"
        ),
    )
    assert "give --temperature 1" in warm.err


def test_among_experts_for_selection_and_validation(server, basics, demo, tmp_path):
    rows = [
        row | {"source": "ab"[index % 2]}
        for index, row in enumerate(helpers.read_rows(demo.test)[:8])
    ]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    settings = {
        "teacher": demo.teacher,
        "experts": {"b": server.url},
        "data": data,
        "videos": demo.folder,
    }
    summary = train(
        **basics | settings,
        select=7,
        teacher_predictions=2,
        val_data=data,
        val_every=3,
        out=tmp_path / "run",
    )
    chosen = helpers.read_rows(tmp_path / "run" / "selections" / "round-1.jsonl")
    assert {row["source"] for row in chosen} == {"a", "b"} and min(
        row["teacher_iou"] for row in chosen
    ) > 0.7
    assert metrics(tmp_path / "run", "teacher_passes") == [2, 2, 2] and summary["start"]["kl"] > 0


def test_the_server_reads_a_video_while_the_student_works(server, basics, tmp_path, monkeypatch):
    answer, logits, arrived = server.answer, SharedSession._logits, threading.Semaphore(0)

    def noted(route, body, key):
        if (
            route == GENERATE
            and len(body["token_ids"]) > 100
            and "prompt_logprobs" in body["sampling_params"]
        ):
            arrived.release()
        return answer(route, body, key)

    def waiting(
        self, *arguments
    ):  # the student's scoring goes on only once the teacher has been asked
        assert arrived.acquire(timeout=20)
        return logits(self, *arguments)

    monkeypatch.setattr(server, "answer", noted)
    monkeypatch.setattr(SharedSession, "_logits", waiting)
    assert train(**basics | {"steps": 1}, teacher=server.url, out=tmp_path)["steps"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda server: server.flags.clear(), "--enable-scale-out.*--trust-request-mm-kwargs"),
        (
            lambda server: server.flags.remove("--trust-request-mm-kwargs"),
            "400.*--trust-request-mm-kwargs",
        ),
        (lambda server: server.quirks.add("logits"), "--logprobs-mode raw_logprobs"),
        (
            lambda server: server.quirks.add("ignores times"),
            "other tokens. Serve a model of the student's family",
        ),
        (lambda server: server.quirks.add("shifted"), "scored other tokens"),
        (lambda server: server.quirks.add("nan"), "not finite"),
        (lambda server: setattr(server, "key", "another"), r"\*\*\*.*VLLM_API_KEY"),
        (lambda server: setattr(server, "answer", lambda *_: {"hello": 1}), "not vLLM"),
        (lambda server: server.stop(), "Check that it is up"),
    ],
)
def test_the_probe_names_what_is_wrong_before_weights_load(
    change, message, server, basics, tmp_path, monkeypatch
):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    monkeypatch.setenv("VLLM_API_KEY", "mine")
    change(server)
    with pytest.raises(UserError, match=message):
        train(**basics, teacher=server.url, out=tmp_path)


def test_a_prompt_with_one_more_pair_of_markers_is_noticed_and_aligns(
    server, session, demo, caplog
):
    local = session(demo.student, demo.teacher, demo.video)
    usual = session(demo.student, server.url, demo.video)
    assert "transformers 5.25" not in caplog.text
    server.quirks.add("outer markers")
    longer = session(demo.student, server.url, demo.video)
    (right,) = local.answer([helpers.read_rows(demo.test)[1]["query"]])
    wrong = Completion(right.query, (70, *right.answer[1:]))
    assert len(longer.prefix) == len(usual.prefix) + 2 and "transformers 5.25" in caplog.text
    assert longer.token_log_probs([right])[0] > longer.token_log_probs([wrong])[0] + 2


def test_an_encoder_cache_that_is_too_small_is_found_at_the_start(
    server, basics, tmp_path, monkeypatch
):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    server.encoder_cache = 20
    with pytest.raises(UserError, match=r"encoder cache size 20.*--max-num-batched-tokens"):
        train(**basics, teacher=server.url, out=tmp_path)


def test_a_served_models_files_can_be_named_where_the_servers_path_is_not_ours(
    server, demo, cli, caplog
):
    server.cards[0]["root"] = "/elsewhere/teacher"
    job = ["ground", demo.video, "the red square", "--confidence", "none", "--json", "--model"]
    assert "--model-files" in cli(*job, server.url).err
    assert cli(*job, server.url, "--model-files", demo.teacher).out == cli(*job, demo.teacher).out
    assert "not served: model_files" in cli(*job, demo.teacher, "--model-files", demo.teacher).err
    assert "mrope_interleaved" in caplog.text and "--no-mm-device-do-normalize" in caplog.text
    assert "is like http" in cli(*job, "http://user:secret@127.0.0.1").err


def test_tokens_that_shift_in_mid_run_stop_a_real_process(server, basics, tmp_path, monkeypatch):
    answer = server.answer

    def later(route, *rest):
        if (
            sum(earlier == GENERATE for earlier, _ in server.requests) == 8
        ):  # the probe's three, and a step's five
            server.quirks.add("shifted")
        return answer(route, *rest)

    monkeypatch.setattr(server, "answer", later)
    stopped = launch("train", *flags(**basics, teacher=server.url, workers=0, out=tmp_path))
    assert stopped.codes == [2] and "scored other tokens" in stopped.err.splitlines()[-1]
    assert metrics(tmp_path, "step") == [1] and (tmp_path / "checkpoints" / "step-1").is_dir()


def test_passing_faults_are_retried_and_lasting_ones_stop_cleanly(
    server, serve, basics, demo, tmp_path, caplog
):
    basics = basics | {"steps": 2}
    train(**basics, teacher=server.url, out=tmp_path / "calm")
    server.faults = [None] * 3 + [429, 500, "cut", "abort"] * 2 + ["slow"]
    train(
        **basics, teacher=server.url, teacher_timeout=1, teacher_retries=12, out=tmp_path / "rough"
    )
    assert not server.faults and "Trying again" in caplog.text
    for name, fault in {"refused": 400, "down": 500}.items():
        server.faults = [None] * 8 + [fault] * 100
        with pytest.raises(UserError, match=f"answered {fault}"):
            train(**basics, teacher=server.url, teacher_retries=1, workers=0, out=tmp_path / name)
        assert (tmp_path / name / "checkpoints" / "step-1").is_dir()
        train(**basics, teacher=serve(demo.teacher).url, out=tmp_path / name)  # it has moved, too
    for name in ("rough", "refused", "down"):
        torch.testing.assert_close(
            *(weights(tmp_path / run / "model") for run in (name, "calm")), atol=0, rtol=0
        )


def test_a_restart_between_two_requests(server, session, demo):
    before, after = (session(demo.student, server.url, demo.video) for _ in range(2))
    expected = before.token_log_probs([Completion("x", (5, 6))])
    server.stop()
    threading.Timer(0.2, server.start).start()
    assert torch.equal(after.token_log_probs([Completion("x", (5, 6))]), expected)
