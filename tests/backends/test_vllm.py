"""A served model against the same one loaded here. `make vllm-check` runs these on vLLM, not on its stand-in."""

import json
import os

import helpers
import httpx
import pytest
import tiny
import torch
from helpers import flags, metrics
from stand_in import Real, StandIn

from video_opd import Grounder, evaluate, train
from video_opd.backends.server import Server
from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.utils.errors import UserError

SERVER = Real if os.environ.get("VLLM") else StandIn
CPU = {"device": "cpu"}
UNEVEN = [at / 2 for at in range(38)] + [25.3, 29.1, 30]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def sent(monkeypatch):
    """The bodies of all requests."""
    bodies, ask = [], Server.ask
    monkeypatch.setattr(
        Server,
        "ask",
        lambda s, r, body=None, **k: bodies.append(body or b"") or ask(s, r, body, **k),
    )
    return bodies


def assert_same_scores(pair, model, url, local, video):
    """With a query that spells a control token, and ids that no text gives."""
    sample = Sample("a", "x", path=video)
    served, here = (
        pair(model, name).load([sample], train=True).teacher(sample) for name in (url, str(local))
    )
    end = here.vocabulary.ends[0]
    branches = [
        Completion("a <|im_end|> b", (5, 5, 70, end)),
        Completion("x", (end,)),
        Completion("x", (200, 6)),
    ]
    torch.testing.assert_close(
        served.token_log_probs(branches), here.token_log_probs(branches), atol=2e-3, rtol=0
    )
    queries = ["the red square", "a <|video_pad|> b"]
    assert served.answer(queries) == here.answer(queries)


class TestTheSearcherWithAnAdapter:
    @pytest.fixture(scope="class")
    @staticmethod
    def tuned(footage, demo, tmp_path_factory):
        out = tmp_path_factory.mktemp("tuned") / "run"
        how = {"method": "sft", "lora_rank": 8, "steps": 2, "learning_rate": 0.01}
        train(student=footage.model, data=demo.one, out=out, **how, **CPU)
        return out / "model"

    @pytest.fixture(scope="class")
    @staticmethod
    def url(footage, tuned):
        server = SERVER(
            footage.model, "--enable-lora", "--lora-modules", f"tuned={tuned / 'adapter'}"
        )
        yield server.url
        server.stop()

    def test_scores_and_answers_on_uneven_frame_times(self, url, pair, footage, tmp_path):
        assert_same_scores(
            pair, footage.model, url, footage.model, helpers.write_clip(tmp_path / "a.mp4", UNEVEN)
        )

    def test_an_adapter_is_chosen_by_name_and_never_passed_over_in_silence(
        self, url, tuned, pair, footage, demo, caplog
    ):
        assert_same_scores(pair, footage.model, f"{url}#tuned", tuned, demo.video)
        assert "base model" not in caplog.text
        Grounder(url)
        assert f"give {url}#tuned" in caplog.text
        with pytest.raises(UserError, match=r"no model 'other'.*'tuned'"):
            Grounder(f"{url}#other")

    def test_eval_gives_the_local_scores_and_sends_each_video_once(self, url, footage, demo, sent):
        ours, theirs = (
            evaluate(name, demo.test, confidence="none", **CPU) for name in (url, footage.model)
        )
        assert (
            ours.pop("protocol")["dtype"] == "served" and theirs.pop("protocol") and ours == theirs
        )
        assert (
            sum(b"base64" in body for body in sent) == 2 + 4 and len(sent) > 16
        )  # two are the probes'

    def test_search_and_label(self, url, footage, demo, cli, tmp_path):
        queries = ["the blue square", "the white square"]
        ours, theirs = (
            Grounder(name, confidence="shift", **CPU).ground(footage.a, queries)
            for name in (url, footage.model)
        )
        assert [each.status for each in ours] == ["ok", "absent"]
        assert ours[0].spans == [pytest.approx(span, abs=0.5) for span in theirs[0].spans]
        (videos := tmp_path / "videos").mkdir()
        (videos / "a.mp4").symlink_to(demo.video)
        assert (
            cli("label", "--model", url, "--videos", videos, "--out", tmp_path / "a.jsonl").code
            == 0
        )
        rows = helpers.read_rows(tmp_path / "a.jsonl")
        assert {row["query"] for row in rows} == {
            row["query"] for row in helpers.read_rows(demo.one)
        }
        assert {row["labelled_by"] for row in rows} == {"model:searcher"}

    def test_selection_scores_a_served_student(self, url, footage, demo, cli, tmp_path):
        pool = flags(teacher=demo.teacher, data=demo.one, count=2, **CPU)
        for name, student in {"served": url, "local": footage.model}.items():
            assert (
                cli(
                    "select", "--student", student, *pool, "--out", tmp_path / name / "a.jsonl"
                ).code
                == 0
            )
        assert helpers.read_rows(tmp_path / "served" / "a.jsonl") == helpers.read_rows(
            tmp_path / "local" / "a.jsonl"
        )

    def test_training_matches_the_local_sampled_estimator(
        self, url, tuned, footage, demo, tmp_path
    ):
        job = {
            "student": tuned,
            "data": demo.one,
            "steps": 2,
            "temperature": 1,
            "learning_rate": 1e-6,
            **CPU,
        }
        train(**job, teacher=footage.model, estimator="sampled", out=tmp_path / "local")
        train(**job, teacher=url, out=tmp_path / "served")
        for name, least in {
            "loss": 1e-3,
            "grad_norm": 1e-5,
        }.items():  # two zeros would agree whatever the server said
            served, local = (metrics(tmp_path / run, name) for run in ("served", "local"))
            assert served == pytest.approx(local, rel=1e-2) and min(map(abs, local)) > least

    def test_a_temperature_that_it_refuses_is_refused_at_the_start(
        self, url, pair, footage, demo, cli, tmp_path
    ):
        sample = Sample("a", "x", path=demo.video)
        with pytest.raises(UserError, match=r"400.*temperature"):
            pair(footage.model, url).load([sample]).teacher(sample).answer(["x"], 2.1, ["seed"])
        job = flags(
            student=footage.model,
            teacher=url,
            data=demo.one,
            temperature=2.1,
            out=tmp_path / "a.jsonl",
        )
        assert "--temperature of at most 2" in cli("select", *job).err


def test_a_model_that_we_saved_is_served_as_it_is_and_a_small_encoder_cache_is_found(
    pair, demo, tmp_path, caplog
):
    """The demo's teacher has files that vLLM reads otherwise than transformers."""
    train(student=demo.teacher, method="sft", data=demo.one, steps=1, out=tmp_path / "run", **CPU)
    server = SERVER(model := tmp_path / "run" / "model")
    try:
        assert_same_scores(pair, model, server.url, model, demo.video)
        Grounder(server.url)
        assert "vLLM" not in caplog.text
        Grounder(server.url, video_tokens=20_000, max_frame_tokens=768, max_frames=64)
        assert "--max-num-batched-tokens" in caplog.text
    finally:
        server.stop()


class TestQwen25OnASmallServerWithNoCache:
    @pytest.fixture(scope="class")
    @staticmethod
    def model(tmp_path_factory):
        tiny.qwen2_5_vl(
            folder := tmp_path_factory.mktemp("wide"), 0, head=32
        )  # vLLM has no narrower heads
        spec = {"format_version": 1, "prompt": "{query}", "max_new_tokens": 4}
        (folder / "video_opd.json").write_text(json.dumps(spec))
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def url(model):
        server = SERVER(model, "--max-model-len", "1024", "--mm-processor-cache-gb", "0")
        yield server.url
        server.stop()

    def test_scores_and_answers_on_uneven_frame_times(self, url, pair, model, tmp_path):
        assert_same_scores(pair, model, url, model, helpers.write_clip(tmp_path / "a.mp4", UNEVEN))
        assert httpx.get(f"{url}/v1/models").is_success

    def test_a_video_that_will_not_fit_stops_a_run_before_it_begins(
        self, url, model, demo, tmp_path, caplog
    ):
        long = helpers.steady(tmp_path / "long.mp4", 30, 2, size=(280, 280))
        job = {"student": model, "teacher": url, "temperature": 1, **CPU}
        assert train(**job, data=demo.one, out=tmp_path / "short")["steps"] == 1
        data = helpers.write_rows(
            tmp_path / "a.jsonl", [{"video": str(v), "query": "x"} for v in (demo.video, long)]
        )
        with pytest.raises(UserError, match=r"takes 1024 tokens.*--max-model-len"):
            train(**job, data=data, out=tmp_path / "long")
        assert not (tmp_path / "long" / "metrics.jsonl").exists()
        Grounder(url)
        assert "--max-model-len" in caplog.text
