"""A server that is set up wrongly, or that fails during a run, played by a stand-in for vLLM."""

import threading

import pytest
import torch
from helpers import flags, metrics
from processes import launch
from stand_in import GENERATE, StandIn

from video_opd import train
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

# How many requests go to the route GENERATE.
PROBE_REQUESTS = 3
STEP_REQUESTS = 5


@pytest.fixture
def assert_refused_at_the_start(server, job, tmp_path, monkeypatch):
    """Return a function that checks that a run stops with a message, before any weights load."""
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("Weights were loaded."))

    def assert_refused_at_the_start(message):
        with pytest.raises(UserError, match=message):
            train(**job, teacher=server.url, out=tmp_path)

    return assert_refused_at_the_start


@pytest.mark.parametrize(
    ("server_flags", "message"),
    [
        (set(), "--enable-scale-out.*--trust-request-mm-kwargs"),
        ({"--enable-scale-out"}, "400.*--trust-request-mm-kwargs"),
    ],
)
def test_a_missing_flag_is_named(server_flags, message, server, assert_refused_at_the_start):
    server.flags = server_flags
    assert_refused_at_the_start(message)


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("logits", "--logprobs-mode raw_logprobs"),
        ("ignores times", "other tokens. Serve a model of the student's family"),
        ("shifted", "scored other tokens"),
        ("nan", "not finite"),
    ],
)
def test_wrong_tokens_and_scores_are_noticed(quirk, message, server, assert_refused_at_the_start):
    server.quirks.add(quirk)
    assert_refused_at_the_start(message)


def test_a_wrong_key_is_reported_without_showing_it(
    server, assert_refused_at_the_start, monkeypatch
):
    server.key = "the right key"
    monkeypatch.setenv("VLLM_API_KEY", "sk-wrong")
    assert_refused_at_the_start(r"\*\*\*.*VLLM_API_KEY")


def test_a_server_that_is_not_vllm_is_noticed(server, assert_refused_at_the_start):
    server.answer = lambda *_: {"hello": 1}
    assert_refused_at_the_start("not vLLM")


def test_an_error_in_a_successful_response_is_quoted(server, assert_refused_at_the_start):
    server.faults = ["error"]
    assert_refused_at_the_start("The engine has died")


def test_a_server_that_is_down_is_noticed(server, assert_refused_at_the_start):
    server.stop()
    assert_refused_at_the_start("Check that it is up")


def test_an_encoder_cache_that_is_too_small_is_noticed(server, assert_refused_at_the_start):
    server.encoder_cache = 20
    assert_refused_at_the_start(r"encoder cache size 20.*--max-num-batched-tokens")


def test_scores_that_shift_during_a_run_stop_its_process_with_a_checkpoint(
    server, job, tmp_path, monkeypatch
):
    answer = server.answer

    def shift_after_one_step(route, body, authorization):
        routes_so_far = [earlier_route for earlier_route, _ in server.requests]
        if routes_so_far.count(GENERATE) == PROBE_REQUESTS + STEP_REQUESTS:
            server.quirks.add("shifted")
        return answer(route, body, authorization)

    monkeypatch.setattr(server, "answer", shift_after_one_step)

    result = launch("train", *flags(**job, teacher=server.url, workers=0, out=tmp_path))

    assert result.codes == [2], result.err
    assert "scored other tokens" in result.err.splitlines()[-1]
    assert metrics(tmp_path, "step") == [1]
    assert (tmp_path / "checkpoints" / "step-1").is_dir()


@pytest.fixture(scope="module")
def two_step_job(job):
    return job | {"steps": 2}


@pytest.fixture(scope="module")
def faultless_run(two_step_job, demo, tmp_path_factory):
    """Return the folder of a run whose server had no fault."""
    out = tmp_path_factory.mktemp("faultless") / "run"
    server = StandIn(demo.teacher, "--no-mm-device-do-normalize")
    try:
        train(**two_step_job, teacher=server.url, out=out)
    finally:
        server.stop()
    return out


def test_passing_faults_are_retried_and_change_no_weight(
    server, two_step_job, faultless_run, assert_same_weights, tmp_path, caplog
):
    server.faults = [None] * PROBE_REQUESTS + [429, 500, "cut", "abort"] * 2 + ["slow"]

    train(**two_step_job, teacher=server.url, teacher_timeout=1, teacher_retries=12, out=tmp_path)

    assert not server.faults
    assert "Trying again" in caplog.text
    assert_same_weights(tmp_path, faultless_run)


@pytest.mark.parametrize("status", [400, 500])
def test_a_lasting_fault_stops_a_run_which_resumes_at_another_address(
    status, server, serve, two_step_job, faultless_run, assert_same_weights, demo, tmp_path
):
    server.faults = [None] * (PROBE_REQUESTS + STEP_REQUESTS) + [status] * 100
    with pytest.raises(UserError, match=f"answered {status}"):
        train(**two_step_job, teacher=server.url, teacher_retries=1, workers=0, out=tmp_path)
    assert (tmp_path / "checkpoints" / "step-1").is_dir()

    train(**two_step_job, teacher=serve(demo.teacher).url, out=tmp_path)

    assert_same_weights(tmp_path, faultless_run)


def test_a_restart_between_two_requests_changes_no_score(server, teacher_session, demo):
    completions = [Completion("x", (5, 6))]
    expected = teacher_session(demo.student, server.url, demo.video).token_log_probs(completions)
    session = teacher_session(demo.student, server.url, demo.video)

    server.stop()
    threading.Timer(0.2, server.start).start()

    assert torch.equal(session.token_log_probs(completions), expected)
