"""Drafts, static shapes, fused kernels and videos side by side, each against the plain path."""

from functools import partial

import helpers
import pytest
import torch
from torch.nn import functional

from video_opd import evaluate
from video_opd.engine.decoding import Decoder, SequenceState, decoder_of
from video_opd.engine.drafts import Drafter
from video_opd.engine.session import Completion
from video_opd.models import kernels
from video_opd.models.tuning import make_trainable
from video_opd.training.config import TrainConfig
from video_opd.training.optimizer import Optimizer
from video_opd.utils.batching import run_batched

DENSE = ["qwen3_vl", "qwen2_5_vl", "smolvlm"]
QUERIES = [
    "the red square",
    "the blue square",
    "a much longer query about what the green square does next",
]
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])


@pytest.fixture
def fast(load, device, monkeypatch):
    """With all that a GPU gets. On a CPU the compiler traces, but writes no kernels, which would take a minute."""
    if device == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    yield partial(load, device=device, dtype="float32", compile=True)
    kernels.compiled.cache_clear()
    torch.compiler.reset()  # past its limit of variants, it would run them uncompiled


@pytest.fixture
def plain(load, device):
    return partial(load, device=device, dtype="float32", engine="plain")


@pytest.fixture
def passes(monkeypatch):
    seen, run = [], Decoder._run
    monkeypatch.setattr(Decoder, "_run", lambda decoder, fed: seen.append(fed) or run(decoder, fed))
    return seen


@pytest.mark.parametrize("name", ["student", "searcher"])
def test_drafts_save_passes_and_change_no_token(name, demo, fast, plain, watch, passes):
    """At this temperature some answers leave the format."""
    queries, seeds = QUERIES * 4, [None] * 3 + list("abcdefghi")
    ours, theirs = (
        watch(how(demo.student.with_name(name), max_new_tokens=24)[0], demo.video)
        for how in (fast, plain)
    )
    assert ours.answer(queries, 1.6, seeds) == theirs.answer(queries, 1.6, seeds)
    passes.clear()
    assert len(ours.answer(QUERIES[:1])[0].answer) > len(passes) or name == "searcher"


@pytest.mark.parametrize("family", DENSE)
def test_any_draft_gives_the_tokens_of_plain_sampling(
    family, random_model, demo, fast, plain, watch, monkeypatch
):
    """Each draft is right for a while, and then wrong."""
    ours, theirs = (
        watch(how(random_model(family), max_new_tokens=12)[0], demo.video) for how in (fast, plain)
    )
    expected, taken, accept = theirs.answer(QUERIES, 0.9, QUERIES), [], SequenceState.accept

    def draft(_, written):
        at = len(written)
        answer = next(branch.answer for branch in expected if list(branch.answer[:at]) == written)
        return [*answer[at : at + (at + 2) % 4], 5, 6]

    def counted(answer, chosen):
        before = len(answer.tokens)
        accept(answer, chosen)
        taken.append(len(answer.tokens) - before)

    monkeypatch.setattr(Drafter, "draft", draft)
    monkeypatch.setattr(SequenceState, "accept", counted)
    assert ours.answer(QUERIES, 0.9, QUERIES) == expected
    assert min(taken) == 1 and max(taken) > 2


@pytest.mark.parametrize("family", DENSE)
def test_videos_side_by_side_share_passes_and_answer_as_alone(
    family, random_model, demo, fast, plain, watch, passes, tmp_path
):
    videos = [
        demo.video,
        helpers.steady(tmp_path / "a.mp4", 3, 5, size=(160, 96)),
        demo.other_video,
    ]
    (ours,), (theirs,) = (how(random_model(family), prompt="{query}") for how in (fast, plain))

    def work(model, index):
        return watch(model, videos[index]).answer(QUERIES[index:], 0.9, QUERIES[index:])

    together = list(run_batched((partial(work, ours, index) for index in range(3)), 3))
    assert len(passes) <= 6 and {len(fed) for fed in passes} == {3}
    assert together == [work(theirs, index) for index in range(3)]
    assert work(ours, 1) == together[1]  # in a cache that the others have used


def test_one_models_growing_cache_leaves_anothers_answers_alone(demo, fast, plain, watch):
    (student, teacher), (stock,) = fast(demo.student, demo.teacher), plain(demo.teacher)
    ours, right = watch(teacher, demo.video), watch(stock, demo.video).answer(QUERIES)
    for videos in (1, 2, 3):
        list(run_batched([partial(watch(student, demo.video).answer, QUERIES)] * videos, videos))
        assert ours.answer(QUERIES) == right


def test_a_search_is_the_same_with_windows_side_by_side(footage, device, passes):
    how, found = {"device": device, "dtype": "float32", "window": 8}, []
    for at_once in (1, 8):
        passes.clear()
        scores = evaluate(footage.model, footage.data, videos_at_once=at_once, **how)
        found.append((scores, len(passes)))
    assert found[0][0] == found[1][0] and found[1][1] < found[0][1] / 2


@pytest.mark.parametrize("family", DENSE)
def test_a_decoding_pass_compiles_whole_and_once(
    family, random_model, demo, load, plain, watch, device
):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    (model,) = load(
        random_model(family), device=device, dtype="float32", compile=False, prompt="{query}"
    )
    decoder, sessions = (
        decoder_of(model),
        [watch(model, video) for video in (demo.video, demo.other_video)],
    )
    decoder.static, decoder.step = (
        True,
        torch.compile(decoder.step, backend=backend, fullgraph=True, dynamic=False),
    )
    sessions[0].answer(["x"])
    shapes, (theirs,) = len(graphs), plain(random_model(family), prompt="{query}")
    assert sessions[1].answer(["y"]) == watch(theirs, demo.other_video).answer(["y"])
    assert len(graphs) == shapes <= 2  # the pass with the question, and all the others
    torch.compiler.reset()


@pytest.mark.parametrize(("family", "lora"), [("qwen3_vl", 0), ("qwen2_5_vl", 4)])
def test_fused_kernels_train_as_the_plain_path(
    family, lora, random_model, demo, fast, plain, watch
):
    """The second step's answers show that a replayed pass reads the new weights."""
    seen = []
    for how in (fast, plain):
        (model,) = how(random_model(family))
        watch(model, demo.video).answer(QUERIES)  # before a LoRA is there
        torch.manual_seed(0)
        weights = make_trainable(model, lora, 8, checkpointing=True)
        optimizer = Optimizer(
            model, TrainConfig(student="s", teacher="t", data="d", out="o").optimizer
        )
        found = []
        for _ in range(2):
            session = watch(model, demo.video, train=True)
            answers = session.answer(QUERIES, 0.9, QUERIES)
            session.backward(lambda _, log_probs: log_probs[:, 7].sum(), answers)
            found.append(
                (answers, torch.cat([weight.grad.to_dense().flatten() for weight in weights]))
            )
            optimizer.step(0.01, 1)
        seen.append(found)
    (first, second), (plain_first, plain_second) = seen
    assert (first[0], second[0]) == (plain_first[0], plain_second[0]) and first[0] != second[0]
    torch.testing.assert_close(first[1], plain_first[1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_the_towers_attention_calls_do_not_grow_with_the_frames(
    family, random_model, fast, plain, prefix, watch, tmp_path, monkeypatch
):
    (model,), (stock,) = fast(random_model(family)), plain(random_model(family))
    calls, attend, counts = [], functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(
        functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(1) or attend(*a, **k),
    )
    for seconds in (2, 5):
        video = helpers.steady(
            tmp_path / f"{seconds}.mp4", seconds, 5, size=(280, 168)
        )  # windows of several sizes
        calls.clear()
        model.features(prefix(model, video))
        counts.add(len(calls))
        scores = (watch(each, video).log_probs([Completion("x", (5,))]) for each in (model, stock))
        torch.testing.assert_close(*scores, atol=1e-3, rtol=0)
    assert len(counts) == 1
