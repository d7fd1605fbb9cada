"""Drafts, static shapes, fused kernels and batched videos, each against the plain path."""

from functools import partial

import helpers
import pytest
import torch
from torch.nn import functional

from video_opd import evaluate
from video_opd.config.training import OptimizerOptions
from video_opd.engine.decoding import Decoder, decoder_of
from video_opd.engine.drafts import Drafter
from video_opd.engine.sequences import SequenceState
from video_opd.engine.session import Completion
from video_opd.models import kernels
from video_opd.models.tuning import make_trainable
from video_opd.training.optimizer import Optimizer
from video_opd.utils.batching import run_batched

DENSE = ["qwen3_vl", "qwen2_5_vl", "smolvlm"]  # the families with a fast path and no experts
QUERIES = [
    "the red square",
    "the blue square",
    "a much longer query about what the green square does next",
]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


@pytest.fixture
def load_fast(load, device, monkeypatch):
    """Return a function that loads models with all the shortcuts that a GPU gets."""
    if device == "cpu":
        # The compiler then traces, but writes no kernels, which would take a minute.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    yield partial(load, device=device, dtype="float32", compile=True)

    # Past its limit of variants, the compiler would run the kernels uncompiled.
    kernels.compiled.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def load_plain(load, device):
    return partial(load, device=device, dtype="float32", engine="plain")


@pytest.fixture
def passes(monkeypatch):
    """Return a list that gets, for each decoding pass, the number of videos in it."""
    video_counts = []
    run_pass = Decoder._run_pass

    def counted(decoder, tokens_by_row):
        video_counts.append(len(tokens_by_row))
        return run_pass(decoder, tokens_by_row)

    monkeypatch.setattr(Decoder, "_run_pass", counted)
    return video_counts


@pytest.mark.parametrize("name", ["student", "searcher"])
def test_the_formats_drafts_change_no_token(name, demo, load_fast, load_plain, watch):
    folder = demo.student.with_name(name)
    (fast_model,) = load_fast(folder, max_new_tokens=24)
    (plain_model,) = load_plain(folder, max_new_tokens=24)

    queries = QUERIES * 4
    seeds = [None] * 3 + list("abcdefghi")
    temperature = 1.6  # so high that some answers leave the format

    expected = watch(plain_model, demo.video).answer(queries, temperature, seeds)
    assert watch(fast_model, demo.video).answer(queries, temperature, seeds) == expected


def test_the_formats_drafts_save_passes(demo, load, watch, passes, device):
    (model,) = load(demo.student, device=device, dtype="float32", max_new_tokens=24)

    (completion,) = watch(model, demo.video).answer(QUERIES[:1])

    assert 0 < len(passes) < len(completion.answer)


@pytest.mark.parametrize("family", DENSE)
def test_any_draft_gives_the_tokens_of_plain_sampling(
    family, random_model, demo, load_fast, load_plain, watch, monkeypatch
):
    (fast_model,) = load_fast(random_model(family), max_new_tokens=12)
    (plain_model,) = load_plain(random_model(family), max_new_tokens=12)
    expected = watch(plain_model, demo.video).answer(QUERIES, 0.9, QUERIES)

    def partly_right_draft(_drafter, written):
        """Return 0 to 3 of the tokens that will follow, and then two that will not."""
        start = len(written)
        right_count = (start + 2) % 4
        for _, answer in expected:
            if list(answer[:start]) == written:
                return [*answer[start : start + right_count], 5, 6]
        pytest.fail(f"No expected answer begins with {written}.")

    accept = SequenceState.accept
    accepted_counts = []

    def counted_accept(answer, chosen):
        length_before = len(answer.tokens)
        accept(answer, chosen)
        accepted_counts.append(len(answer.tokens) - length_before)

    monkeypatch.setattr(Drafter, "draft", partly_right_draft)
    monkeypatch.setattr(SequenceState, "accept", counted_accept)

    assert watch(fast_model, demo.video).answer(QUERIES, 0.9, QUERIES) == expected
    assert min(accepted_counts) == 1
    assert max(accepted_counts) > 2


@pytest.mark.parametrize("family", DENSE)
def test_batched_videos_share_passes_and_answer_as_they_would_alone(
    family, random_model, demo, load_fast, load_plain, watch, passes, tmp_path
):
    wide_video = helpers.steady(tmp_path / "a.mp4", 3, 5, size=(160, 96))
    videos = [demo.video, wide_video, demo.other_video]
    (fast_model,) = load_fast(random_model(family), prompt="{query}")
    (plain_model,) = load_plain(random_model(family), prompt="{query}")

    def answers(model, index):
        queries = QUERIES[index:]  # a different number for each video
        return watch(model, videos[index]).answer(queries, 0.9, seeds=queries)

    tasks = [partial(answers, fast_model, index) for index in range(3)]
    batched = list(run_batched(tasks, 3))

    assert len(passes) <= 6
    assert set(passes) == {3}
    assert batched == [answers(plain_model, index) for index in range(3)]

    # Alone, this video takes a row of the cache that another video has used.
    assert answers(fast_model, 1) == batched[1]


def test_one_models_growing_cache_leaves_anothers_answers_alone(demo, load_fast, load_plain, watch):
    student, teacher = load_fast(demo.student, demo.teacher)
    (plain_teacher,) = load_plain(demo.teacher)
    teacher_session = watch(teacher, demo.video)
    expected = watch(plain_teacher, demo.video).answer(QUERIES)

    for batch_size in (1, 2, 3):
        student_task = partial(watch(student, demo.video).answer, QUERIES)
        list(run_batched([student_task] * batch_size, batch_size))

        assert teacher_session.answer(QUERIES) == expected


def test_batched_windows_give_the_same_scores_in_fewer_passes(footage, device, passes):
    settings = {"device": device, "dtype": "float32", "window": 8}

    unbatched_scores = evaluate(footage.model, footage.data, videos_at_once=1, **settings)
    unbatched_passes = len(passes)

    passes.clear()
    batched_scores = evaluate(footage.model, footage.data, videos_at_once=8, **settings)

    assert batched_scores == unbatched_scores
    assert len(passes) < 0.6 * unbatched_passes


@pytest.mark.parametrize("family", DENSE)
def test_a_decoding_pass_compiles_whole_and_serves_the_next_video(
    family, random_model, demo, load, load_plain, watch, device
):
    folder = random_model(family)
    (model,) = load(folder, device=device, dtype="float32", compile=False, prompt="{query}")
    (plain_model,) = load_plain(folder, prompt="{query}")
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    # A pass that compiles as one graph of fixed shapes can also be captured as a CUDA graph.
    decoder = decoder_of(model)
    decoder.static = True
    decoder.step = torch.compile(decoder.step, backend=record_graph, fullgraph=True, dynamic=False)

    watch(model, demo.video).answer(["x"])
    first_video_graphs = len(graphs)
    answers = watch(model, demo.other_video).answer(["y"])
    torch.compiler.reset()

    assert answers == watch(plain_model, demo.other_video).answer(["y"])
    # One is for the pass that reads the question, and one for all the others.
    assert 0 < first_video_graphs <= 2
    assert len(graphs) == first_video_graphs


@pytest.mark.parametrize(("family", "lora_rank"), [("qwen3_vl", 0), ("qwen2_5_vl", 4)])
def test_fused_kernels_train_as_the_plain_path_does(
    family, lora_rank, random_model, demo, load_fast, load_plain, watch, flat_gradient
):
    def train_two_steps(load_model):
        """Return the answers and the gradient of each step."""
        (model,) = load_model(random_model(family))
        # The decoder is made before there is a LoRA, and must notice when one is added.
        watch(model, demo.video).answer(QUERIES)

        torch.manual_seed(0)
        weights = make_trainable(model, lora_rank, 8, checkpointing=True)
        optimizer = Optimizer(model, OptimizerOptions())

        answers = []
        gradients = []
        for _ in range(2):
            session = watch(model, demo.video, train=True)
            answers.append(session.answer(QUERIES, 0.9, QUERIES))
            session.backward(lambda _, log_probs: log_probs[:, 7].sum(), answers[-1])
            gradients.append(flat_gradient(weights))
            optimizer.step(0.01, 1)
        return answers, gradients

    fast_answers, fast_gradients = train_two_steps(load_fast)
    plain_answers, plain_gradients = train_two_steps(load_plain)

    assert fast_answers == plain_answers
    # The second step's answers differ, so a replayed pass has read the new weights.
    assert fast_answers[0] != fast_answers[1]
    torch.testing.assert_close(fast_gradients[0], plain_gradients[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_the_towers_attention_calls_do_not_grow_with_the_frames(
    family, random_model, load_fast, load_plain, prefix, watch, tmp_path, monkeypatch
):
    (fast_model,) = load_fast(random_model(family))
    (plain_model,) = load_plain(random_model(family))
    completions = [Completion("x", (5,))]

    attend = functional.scaled_dot_product_attention
    call_count = 0

    def counted_attend(*arguments, **options):
        nonlocal call_count
        call_count += 1
        return attend(*arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", counted_attend)

    calls_by_seconds = {}
    for seconds in (2, 5):
        # Frames of this size have attention windows of several sizes.
        video = helpers.steady(tmp_path / f"{seconds}.mp4", seconds, 5, size=(280, 168))
        call_count = 0
        fast_model.features(prefix(fast_model, video))
        calls_by_seconds[seconds] = call_count

        log_probs = watch(fast_model, video).log_probs(completions)
        expected = watch(plain_model, video).log_probs(completions)
        torch.testing.assert_close(log_probs, expected, atol=1e-3, rtol=0)

    assert calls_by_seconds[5] == calls_by_seconds[2]
