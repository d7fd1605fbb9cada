"""The fast path against the plain one, and the engine against transformers used directly."""

from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from video_opd import read_video
from video_opd.engine.attention import PackedPass
from video_opd.engine.session import Completion
from video_opd.engine.shared import SharedSession
from video_opd.models.repairs import repair_chat, repair_time
from video_opd.models.tuning import make_trainable
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode

# The families with a fast path.
FAST = ["qwen3_vl", "qwen2_5_vl", "smolvlm", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
QUERIES = ["the red square", "a much longer query about what the blue square does next", "x"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Outcome(NamedTuple):
    """What a session gives when it samples answers, scores them and backpropagates a loss."""

    answers: list[Completion]
    log_probs: torch.Tensor
    gradients: list[torch.Tensor]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def trainable_weights(model, lora_rank=0, *, checkpointing):
    torch.manual_seed(0)
    weights = make_trainable(model, lora_rank, 8, checkpointing=checkpointing)

    # Half of a new LoRA is zero, which would hide the other half's gradient.
    if lora_rank:
        for weight in weights:
            torch.nn.init.normal_(weight, std=0.05)
    return weights


def backpropagate(session, completions):
    """Backpropagate a loss that touches the whole distribution at every answer token."""
    factors = torch.randn(session.vocabulary.size, generator=torch.Generator().manual_seed(0))

    def loss(_slice, log_probs):
        return (log_probs.exp() * factors.to(log_probs.device)).sum()

    session.backward(loss, completions, 0.9)


def dense_gradients(weights):
    return [weight.grad.to_dense() for weight in weights]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", FAST)
def test_the_fast_path_equals_the_plain_one(
    family, lora_rank, checkpointing, random_model, demo, load, watch, monkeypatch
):
    # With these limits, each kind of work takes several passes, whose results must add up.
    monkeypatch.setattr(SharedSession, "scored_at_once", 4)
    monkeypatch.setattr(SharedSession, "answered_at_once", 4)
    monkeypatch.setattr("video_opd.models.families.qwen_vl._PATCHES_AT_ONCE", {"cpu": 50})
    repeated_queries = [QUERIES[index // 2] for index in range(6)]

    def run(engine):
        (model,) = load(random_model(family), engine=engine)
        weights = trainable_weights(model, lora_rank, checkpointing=checkpointing)
        session = watch(model, demo.video, train=True)
        assert isinstance(session, SharedSession) == (engine == "auto")

        greedy = session.answer(QUERIES)
        sampled = session.answer(repeated_queries, 0.9, list("012345"))
        assert len(set(sampled)) == 6

        of_all_lengths = []
        for length, (query, answer) in enumerate(sampled, 1):
            of_all_lengths.append(Completion(query, answer[:length]))
        log_probs = session.log_probs(of_all_lengths)
        backpropagate(session, of_all_lengths)
        return Outcome(greedy + sampled, log_probs, dense_gradients(weights))

    fast = run("auto")
    plain = run("plain")

    assert fast.answers == plain.answers
    assert_close(fast.log_probs, plain.log_probs)
    assert_close(fast.gradients, plain.gradients)
    # Two zeros would be close, whatever the fast path did.
    assert all(gradient.abs().max() > 1e-4 for gradient in plain.gradients)


@pytest.mark.parametrize("family", FAST)
def test_long_queries_need_no_large_mask_and_equal_the_plain_path(
    family, random_model, demo, load, watch, monkeypatch
):
    max_row_tokens = 80
    queries = ["x", "y", "long " * 99, "long " * 99, "z", "wide " * 80]
    masks = []

    def recording_pass(prefix, visible, runs):
        masks.append(visible)
        return PackedPass(prefix, visible, runs)

    monkeypatch.setattr("video_opd.engine.passes.PackedPass", recording_pass)
    monkeypatch.setattr("video_opd.engine.packing.MAX_ROW_TOKENS", max_row_tokens)
    monkeypatch.setattr("video_opd.engine.decoding._MAX_QUESTION_TOKENS", 50)

    def run(engine):
        (model,) = load(random_model(family), engine=engine, prompt="{query}")
        weights = trainable_weights(model, checkpointing=engine == "auto")
        session = watch(model, demo.video, train=True)

        sampled = session.answer(queries, 0.9, list("abcdef"))
        log_probs = session.log_probs(sampled)
        backpropagate(session, sampled)
        return Outcome(sampled, log_probs, dense_gradients(weights))

    fast = run("auto")
    plain = run("plain")

    assert fast.answers == plain.answers
    assert_close(fast.log_probs, plain.log_probs)
    assert_close(fast.gradients, plain.gradients)

    mask_sizes = [len(mask) for mask in masks if mask is not None]
    assert len(mask_sizes) < len(masks)
    assert 10 < max(mask_sizes) <= max_row_tokens


@pytest.mark.parametrize("family", FAST)
def test_answers_that_end_at_different_times_equal_the_plain_path(
    family, random_model, demo, load, watch, monkeypatch
):
    # The cache starts too small, and so must grow.
    monkeypatch.setattr("video_opd.engine.decoding._SLOT_STEP", 3)
    monkeypatch.setattr("video_opd.engine.sequences._USUAL_ANSWER_TOKENS", 1)

    def answers(engine):
        (model,) = load(random_model(family), engine=engine, max_new_tokens=12)
        model.vocabulary.ends.extend(range(40))
        return watch(model, demo.video).answer(QUERIES * 3, 1.0, list("abcdefghi"))

    fast = answers("auto")

    assert fast == answers("plain")
    assert len({len(completion.answer) for completion in fast}) > 3


def stock_inputs(folder, video, prompt):
    """Return a prompt about a video as the model's own processor makes it."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": prompt}]}
    chat = processor.apply_chat_template([message], add_generation_prompt=True)

    milliseconds = [round(1000 * time) for time in video.times]
    metadata = VideoMetadata(8000, fps=1000, duration=video.duration, frames_indices=milliseconds)
    return processor(
        text=[repair_chat(processor, chat)],
        videos=[[video.frames]],
        video_metadata=[[metadata]],
        do_sample_frames=False,
        do_resize=False,
        return_tensors="pt",
    )


@pytest.mark.parametrize("family", FAST)
def test_the_engine_equals_stock_transformers(family, random_model, demo, load, watch):
    folder = random_model(family)
    (model,) = load(folder, prompt="Find {query}, please.")

    video = read_video(demo.video)
    if family == "qwen2_5_vl":  # its tokens are 28 pixels wide
        plan = FramePlan(tuple(video.times), (56, 56))
        (video,) = decode(ClipRef(demo.video), [lambda *_: plan])
    inputs = stock_inputs(folder, video, "Find the cat, please.")

    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    repair_time(network)
    stock = network.generate(
        **inputs,
        max_new_tokens=6,
        suppress_tokens=model.vocabulary.banned,
        output_logits=True,
        return_dict_in_generate=True,
    )
    stock_answer = stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    stock_log_probs = model.vocabulary.log_probs(torch.cat(stock.logits), 1)

    session = watch(model, demo.video)
    (completion,) = session.answer(["the cat"])

    assert list(completion.answer) == stock_answer
    assert_close(session.log_probs([completion]), stock_log_probs)


@pytest.mark.parametrize("family", FAST)
def test_checkpointing_keeps_fewer_activations(family, random_model, demo, load, watch):
    def saved_values(*, checkpointing):
        (model,) = load(random_model(family))
        trainable_weights(model, checkpointing=checkpointing)
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda _: None):
            watch(model, demo.video, train=True)
        return sum(sizes)

    assert saved_values(checkpointing=True) < saved_values(checkpointing=False) / 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("family", FAST)
def test_the_fast_path_in_bf16_follows_the_plain_one_in_fp32(
    family, device, random_model, demo, load, watch, flat_gradient
):
    completions = [Completion(query, (5, 6, 7)) for query in QUERIES]

    def run(**settings):
        (model,) = load(random_model(family), device=device, **settings)
        weights = trainable_weights(model, checkpointing=True)
        session = watch(model, demo.video, train=True)
        assert len(session.answer(QUERIES, 0.9, QUERIES)) == 3

        log_probs = session.log_probs(completions)
        backpropagate(session, completions)
        return log_probs, flat_gradient(weights)

    log_probs, gradient = run(dtype="bfloat16")
    exact_log_probs, exact_gradient = run(dtype="float32", engine="plain")

    assert log_probs.dtype == torch.float32
    # Rounding can send a token to another expert, which changes more than the rounding itself.
    tolerance = 0.2 if family.endswith("moe") else 0.1
    torch.testing.assert_close(log_probs, exact_log_probs, atol=tolerance, rtol=0)
    assert torch.cosine_similarity(gradient, exact_gradient, dim=0) > 0.99


@pytest.mark.parametrize("family", FAST)
def test_queries_give_the_same_together_as_one_by_one(family, random_model, demo, load, watch):
    (model,) = load(random_model(family))
    session = watch(model, demo.video)

    together = session.answer(QUERIES, 1.0, seeds=QUERIES)
    one_by_one = [session.answer([query], 1.0, seeds=[query])[0] for query in QUERIES]
    assert together == one_by_one

    log_probs_one_by_one = [session.log_probs([completion]) for completion in together]
    assert_close(session.log_probs(together), torch.cat(log_probs_one_by_one))


@pytest.mark.parametrize("family", [*FAST, "llava_onevision"])
def test_the_video_changes_the_log_probabilities(family, random_model, demo, load, watch):
    (model,) = load(random_model(family))
    completions = [Completion("x", (5,))]

    log_probs = watch(model, demo.video).log_probs(completions)
    other_log_probs = watch(model, demo.other_video).log_probs(completions)

    assert (log_probs - other_log_probs).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5"])
def test_patches_are_embedded_without_a_convolution(
    family, random_model, demo, load, watch, monkeypatch
):
    completions = [Completion("x", (5,))]
    (plain_model,) = load(random_model(family), engine="plain")
    expected = watch(plain_model, demo.video).log_probs(completions)

    monkeypatch.delattr(torch.nn.functional, "conv3d")
    (model,) = load(random_model(family))

    assert_close(watch(model, demo.video).log_probs(completions), expected)
