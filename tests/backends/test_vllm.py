"""A served model against the same one loaded here.

These tests ask nothing of the server that only the stand-in can do, so `make vllm-check` runs them
on vLLM itself.
"""

import json
import os
from contextlib import contextmanager

import helpers
import httpx
import pytest
import tiny
import torch
from helpers import flags, metrics
from stand_in import RealVllm, StandIn

from video_opd import Grounder, evaluate, train
from video_opd.backends.server import Server
from video_opd.utils.errors import UserError

ON_CPU = {"device": "cpu"}


@contextmanager
def serving(folder, *server_flags):
    """Serve a model, and yield the server's URL."""
    server_class = RealVllm if os.environ.get("VLLM") else StandIn
    server = server_class(folder, *server_flags)
    try:
        yield server.url
    finally:
        server.stop()


@pytest.fixture
def request_bodies(monkeypatch):
    """Return a list that gets the body of every request."""
    bodies = []
    ask = Server.ask

    def recording_ask(server, route, body=None, **options):
        bodies.append(body or b"")
        return ask(server, route, body, **options)

    monkeypatch.setattr(Server, "ask", recording_ask)
    return bodies


@pytest.fixture
def assert_served_equals_local(teacher_session, awkward_completions):
    """Return a function that compares a student's two teachers, in scores and greedy answers."""

    def assert_served_equals_local(student, url, folder, video):
        served = teacher_session(student, url, video, train=True)
        local = teacher_session(student, str(folder), video, train=True)

        completions = awkward_completions(local.vocabulary.ends[0])
        expected = local.token_log_probs(completions)
        torch.testing.assert_close(served.token_log_probs(completions), expected, atol=2e-3, rtol=0)

        # A model of random weights never ends an answer, and its tokens are compared all the same.
        served._drops_cut_answers = False
        # The second query spells a control token, so it cannot go by the chat route.
        queries = ["the red square", "a <|video_pad|> b"]
        assert served.answer(queries) == local.answer(queries)

    return assert_served_equals_local


class TestTheSearcherWithAnAdapter:
    @pytest.fixture(scope="class")
    @staticmethod
    def tuned(footage, demo, tmp_path_factory):
        """Return the folder of the searcher after it has been trained with a LoRA."""
        out = tmp_path_factory.mktemp("tuned") / "run"
        settings = {"method": "sft", "lora_rank": 8, "steps": 2, "learning_rate": 0.01}
        train(student=footage.model, data=demo.one, out=out, **settings, **ON_CPU)
        return out / "model"

    @pytest.fixture(scope="class")
    @staticmethod
    def url(footage, tuned):
        adapter_flags = ["--enable-lora", "--lora-modules", f"tuned={tuned / 'adapter'}"]
        with serving(footage.model, *adapter_flags) as url:
            yield url

    def test_it_equals_the_local_model_on_uneven_frame_times(
        self, url, footage, uneven_video, assert_served_equals_local
    ):
        assert_served_equals_local(footage.model, url, footage.model, uneven_video)

    def test_the_adapter_is_chosen_by_its_name(
        self, url, tuned, footage, demo, assert_served_equals_local, caplog
    ):
        assert_served_equals_local(footage.model, f"{url}#tuned", tuned, demo.video)
        assert "base model" not in caplog.text

    def test_passing_over_the_adapter_logs_a_warning(self, url, caplog):
        Grounder(url)
        assert f"give {url}#tuned" in caplog.text

    def test_an_unknown_name_is_refused_with_the_known_ones(self, url):
        with pytest.raises(UserError, match=r"no model 'other'.*'tuned'"):
            Grounder(f"{url}#other")

    def test_eval_gives_the_local_scores_and_sends_each_video_once(
        self, url, footage, demo, request_bodies
    ):
        served = evaluate(url, demo.test, confidence="none", **ON_CPU)
        local = evaluate(footage.model, demo.test, confidence="none", **ON_CPU)

        assert served.pop("protocol")["dtype"] == "served"
        del local["protocol"]
        assert served == local

        # The probes send 2 videos. The data has 4, with 16 queries.
        bodies_with_frames = [body for body in request_bodies if b"base64" in body]
        assert len(bodies_with_frames) == 2 + 4
        assert len(request_bodies) > 16

    def test_a_search_finds_what_the_local_model_does(self, url, footage):
        def search(model):
            grounder = Grounder(model, confidence="shift", **ON_CPU)
            return grounder.ground(footage.a, ["the blue square", "the white square"])

        blue, white = search(url)
        local_blue, _ = search(footage.model)

        assert blue.status == "ok"
        assert blue.spans == [pytest.approx(span, abs=0.5) for span in local_blue.spans]
        assert white.status == "absent"

    def test_label_finds_the_events_and_names_the_served_model(self, url, demo, cli, tmp_path):
        videos = tmp_path / "videos"
        videos.mkdir()
        (videos / "a.mp4").symlink_to(demo.video)
        out = tmp_path / "a.jsonl"

        result = cli("label", *flags(model=url, videos=videos, out=out))

        assert result.code == 0
        rows = helpers.read_rows(out)
        true_queries = {row["query"] for row in helpers.read_rows(demo.one)}
        assert {row["query"] for row in rows} == true_queries
        assert {row["labelled_by"] for row in rows} == {"model:searcher"}

    def test_select_chooses_the_same_for_a_served_student(self, url, footage, demo, cli, tmp_path):
        def selected_rows(student, out):
            options = flags(student=student, teacher=demo.teacher, data=demo.one, count=2, out=out)
            assert cli("select", *options, *flags(**ON_CPU)).code == 0
            return helpers.read_rows(out)

        served = selected_rows(url, tmp_path / "served" / "a.jsonl")
        local = selected_rows(footage.model, tmp_path / "local" / "a.jsonl")

        assert served == local

    def test_training_matches_the_local_sampled_estimator(
        self, url, tuned, footage, demo, tmp_path
    ):
        settings = {"steps": 2, "temperature": 1, "learning_rate": 1e-6, **ON_CPU}
        settings |= {"student": tuned, "data": demo.one}
        train(**settings, teacher=footage.model, estimator="sampled", out=tmp_path / "local")
        train(**settings, teacher=url, out=tmp_path / "served")

        # Two zeros would agree whatever the server said, so each metric has a minimum size.
        for name, min_size in [("loss", 1e-3), ("grad_norm", 1e-5)]:
            local_values = metrics(tmp_path / "local", name)
            assert metrics(tmp_path / "served", name) == pytest.approx(local_values, rel=1e-2)
            assert min(abs(value) for value in local_values) > min_size

    def test_the_server_refuses_a_temperature_over_2(self, url, teacher_session, footage, demo):
        session = teacher_session(footage.model, url, demo.video)

        with pytest.raises(UserError, match=r"400.*temperature"):
            session.answer(["x"], 2.1, ["seed"])

    def test_a_temperature_over_2_is_refused_at_the_start(self, url, footage, demo, cli, tmp_path):
        options = flags(student=footage.model, teacher=url, data=demo.one, out=tmp_path / "a.jsonl")

        result = cli("select", *options, "--temperature", 2.1)

        assert "--temperature of at most 2" in result.err


class TestAModelThatARunSaved:
    """Its start is the demo's teacher, whose own files vLLM reads otherwise than transformers."""

    @pytest.fixture(scope="class")
    @staticmethod
    def model(demo, tmp_path_factory):
        out = tmp_path_factory.mktemp("saved") / "run"
        train(student=demo.teacher, method="sft", data=demo.one, steps=1, out=out, **ON_CPU)
        return out / "model"

    @pytest.fixture(scope="class")
    @staticmethod
    def url(model):
        with serving(model) as url:
            yield url

    def test_it_is_served_as_it_is(self, url, model, demo, assert_served_equals_local, caplog):
        assert_served_equals_local(model, url, model, demo.video)

        Grounder(url)
        assert "vLLM" not in caplog.text

    def test_a_token_budget_beyond_the_encoder_cache_logs_a_warning(self, url, caplog):
        Grounder(url, video_tokens=20_000, max_frame_tokens=768, max_frames=64)
        assert "--max-num-batched-tokens" in caplog.text


class TestQwen25OnASmallServerWithNoCache:
    @pytest.fixture(scope="class")
    @staticmethod
    def model(tmp_path_factory):
        folder = tmp_path_factory.mktemp("wide")
        tiny.qwen2_5_vl(folder, 0, head=32)  # vLLM has no narrower heads

        spec = {"format_version": 1, "prompt": "{query}", "max_new_tokens": 4}
        (folder / "video_opd.json").write_text(json.dumps(spec))
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def url(model):
        with serving(model, "--max-model-len", "1024", "--mm-processor-cache-gb", "0") as url:
            yield url

    def test_it_equals_the_local_model_on_uneven_frame_times(
        self, url, model, uneven_video, assert_served_equals_local
    ):
        assert_served_equals_local(model, url, model, uneven_video)

        # A request with a video's hash but not its tensors would have crashed this server.
        assert httpx.get(f"{url}/v1/models").is_success

    def test_a_run_on_videos_that_fit_its_context_trains(self, url, model, demo, tmp_path):
        summary = train(
            student=model, teacher=url, temperature=1, data=demo.one, out=tmp_path, **ON_CPU
        )
        assert summary["steps"] == 1

    def test_a_video_that_will_not_fit_stops_a_run_before_it_begins(
        self, url, model, demo, tmp_path
    ):
        long_video = helpers.steady(tmp_path / "long.mp4", 30, 2, size=(280, 280))
        rows = [{"video": str(video), "query": "x"} for video in (demo.video, long_video)]
        data = helpers.write_rows(tmp_path / "a.jsonl", rows)
        out = tmp_path / "run"

        with pytest.raises(UserError, match=r"takes 1024 tokens.*--max-model-len"):
            train(student=model, teacher=url, temperature=1, data=data, out=out, **ON_CPU)
        assert not (out / "metrics.jsonl").exists()

    @pytest.mark.slow
    def test_with_no_videos_to_check_a_small_context_logs_a_warning(self, url, caplog):
        Grounder(url)
        assert "--max-model-len" in caplog.text
