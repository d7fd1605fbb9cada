"""The fast path against the plain one, and the plain one against transformers used directly."""

import helpers
import pytest
import torch
import transformers as hf
from transformers.video_utils import VideoMetadata

from video_opd import read_video
from video_opd.data.samples import Sample
from video_opd.engine.attention import Branches
from video_opd.engine.session import Completion
from video_opd.engine.shared import SharedSession
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of
from video_opd.models.repairs import repair_chat, repair_time
from video_opd.models.tuning import make_trainable
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode

FAST = ["qwen3_vl", "qwen2_5_vl", "smolvlm", "qwen3_vl_moe"]
QUERIES = ["the red square", "a much longer query about what the blue square does next", "x"]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def trainable(model, lora, checkpointing):
    torch.manual_seed(0)
    parameters = make_trainable(model, lora, 8, checkpointing=checkpointing)
    if lora:  # half of a new LoRA is zero, which would hide the other half's gradient
        for parameter in parameters:
            torch.nn.init.normal_(parameter, std=0.05)
    return parameters


def learn(session, branches):
    """Backpropagates a loss that touches the whole distribution at every answer token."""
    weights = torch.randn(session.vocabulary.size, generator=torch.Generator().manual_seed(0))
    return session.backward(
        lambda _, log_probs: (log_probs.exp() * weights.to(log_probs.device)).sum(), branches, 0.9
    )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("family", FAST)
def test_fast_path_equals_plain(
    family, lora, checkpointing, random_model, demo, load, watch, monkeypatch
):
    monkeypatch.setattr(
        SharedSession, "scored_at_once", 4
    )  # so that gradients add up over several passes
    monkeypatch.setattr(SharedSession, "answered_at_once", 4)
    monkeypatch.setattr("video_opd.models.families.qwen_vl._PATCHES_AT_ONCE", {"cpu": 50})
    queries = [query for query in QUERIES for _ in range(2)]
    seen = {}
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine)
        parameters = trainable(model, lora, checkpointing)
        session = watch(model, demo.video, train=True)
        assert isinstance(session, SharedSession) == (engine == "auto")
        greedy = session.answer(QUERIES)
        sampled = session.answer(queries, 0.9, [str(seed) for seed in range(6)])
        branches = [
            Completion(query, answer[: 1 + index]) for index, (query, answer) in enumerate(sampled)
        ]
        log_probs = session.log_probs(branches)
        learn(session, branches)
        seen[engine] = (
            greedy,
            sampled,
            log_probs,
            [parameter.grad.to_dense() for parameter in parameters],
        )
    fast, plain = seen["auto"], seen["plain"]
    assert fast[:2] == plain[:2]
    assert len(set(fast[1])) == 6
    close(fast[2], plain[2])
    assert all(gradient.abs().max() > 1e-4 for gradient in plain[3])
    close(fast[3], plain[3])


@pytest.mark.parametrize("family", FAST)
def test_long_queries_take_no_mask_of_their_square_and_equal_the_plain_path(
    family, random_model, demo, load, watch, monkeypatch
):
    masks, seen = [], []
    monkeypatch.setattr(
        "video_opd.engine.shared.Branches",
        lambda *given: masks.append(given[1]) or Branches(*given),
    )
    monkeypatch.setattr("video_opd.engine.decoding._QUESTION_TOKENS", 50)
    queries = ["x", "y", "long " * 99, "long " * 99, "z", "wide " * 80]
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine, prompt="{query}")
        monkeypatch.setattr("video_opd.engine.shared._ROW_TOKENS", 80)
        parameters, session = (
            trainable(model, 0, engine == "auto"),
            watch(model, demo.video, train=True),
        )
        sampled = session.answer(queries, 0.9, list("abcdef"))
        log_probs = session.log_probs(sampled)
        learn(session, sampled)
        seen.append((sampled, log_probs, [parameter.grad.to_dense() for parameter in parameters]))
    assert seen[0][0] == seen[1][0]
    close(seen[0][1:], seen[1][1:])
    assert (
        any(mask is None for mask in masks)
        and 10 < max(len(mask) for mask in masks if mask is not None) <= 80
    )


@pytest.mark.parametrize("family", FAST)
def test_answers_that_stop_at_different_times(family, random_model, demo, load, watch, monkeypatch):
    monkeypatch.setattr(
        "video_opd.engine.decoding._SLOTS_AT_A_TIME", 3
    )  # so that the cache must grow
    monkeypatch.setattr("video_opd.engine.decoding._USUAL_ANSWER", 1)
    answers = []
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine, max_new_tokens=12)
        model.vocabulary.ends.extend(range(40))
        answers.append(watch(model, demo.video).answer(QUERIES * 3, 1.0, list("abcdefghi")))
    assert answers[0] == answers[1]
    assert len({len(branch.answer) for branch in answers[0]}) > 3


@pytest.mark.parametrize("family", [*FAST, "qwen3_5"])
def test_engine_equals_stock_transformers(family, random_model, demo, load, watch):
    folder, video = random_model(family), read_video(demo.video)
    processor = hf.AutoProcessor.from_pretrained(folder)
    network = hf.AutoModelForImageTextToText.from_pretrained(folder)
    turn = {
        "role": "user",
        "content": [{"type": "video"}, {"type": "text", "text": "Find the cat, please."}],
    }
    repair_time(network)
    if family == "qwen2_5_vl":  # its tokens are 28 pixels wide
        video = decode(ClipRef(demo.video), [lambda *_: FramePlan(tuple(video.times), (56, 56))])[0]
    indices = [round(1000 * time) for time in video.times]
    inputs = processor(
        text=[
            repair_chat(
                processor, processor.apply_chat_template([turn], add_generation_prompt=True)
            )
        ],
        videos=[[video.frames]],
        video_metadata=[
            [VideoMetadata(8000, fps=1000, duration=video.duration, frames_indices=indices)]
        ],
        do_sample_frames=False,
        do_resize=False,
        return_tensors="pt",
    )
    (model,) = load(folder, prompt="Find {query}, please.")
    stock = network.generate(
        **inputs,
        max_new_tokens=6,
        suppress_tokens=model.vocabulary.banned,
        output_logits=True,
        return_dict_in_generate=True,
    )
    session = watch(model, demo.video)
    (branch,) = session.answer(["the cat"])
    assert list(branch.answer) == stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    close(session.log_probs([branch]), model.vocabulary.log_probs(torch.cat(stock.logits), 1))


@pytest.mark.parametrize("family", FAST)
def test_checkpointing_keeps_fewer_activations(family, random_model, demo, load, watch):
    def kept(checkpointing):
        (model,) = load(random_model(family))
        trainable(model, 0, checkpointing)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()), lambda _: None
        ):
            watch(model, demo.video, train=True)
        return sum(sizes)

    assert kept(True) < kept(False) / 4


CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("family", FAST)
def test_bf16_follows_fp32(family, device, random_model, demo, load, watch):
    branches = [Completion(query, (5, 6, 7)) for query in QUERIES]
    seen = []
    for settings in ({"dtype": "bfloat16"}, {"dtype": "float32", "engine": "plain"}):
        (model,) = load(random_model(family), device=device, **settings)
        parameters = trainable(model, 0, True)
        session = watch(model, demo.video, train=True)
        assert len(session.answer(QUERIES, 0.9, QUERIES)) == 3
        log_probs = session.log_probs(branches)
        learn(session, branches)
        seen.append(
            (
                log_probs,
                torch.cat(
                    [parameter.grad.to_dense().float().flatten() for parameter in parameters]
                ),
            )
        )
    assert seen[0][0].dtype == torch.float32
    torch.testing.assert_close(seen[0][0], seen[1][0], atol=0.1, rtol=0)
    assert torch.cosine_similarity(seen[0][1], seen[1][1], 0) > 0.99


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_earlier_videos_leave_no_state(engine, random_model, demo, load, watch, tmp_path):
    wide = helpers.steady(tmp_path / "wide.mp4", 2, 10, size=(160, 96))
    (used,), (fresh,) = (load(random_model("qwen3_vl"), engine=engine) for _ in range(2))
    earlier = watch(used, wide)
    earlier.log_probs(earlier.answer(["x"] * 8, 1.0, list("abcdefgh"))[:1])
    after, before = watch(used, demo.video), watch(fresh, demo.video)
    branches = [Completion("x", (5, 6, 7))]
    assert torch.equal(after.log_probs(branches), before.log_probs(branches))
    assert after.answer(QUERIES) == before.answer(QUERIES)


@pytest.mark.parametrize("family", FAST)
def test_queries_together_and_one_by_one(family, random_model, demo, load, watch):
    session = watch(load(random_model(family))[0], demo.video)
    together = session.answer(QUERIES, 1.0, QUERIES)
    assert together == [session.answer([query], 1.0, [query])[0] for query in QUERIES]
    close(
        session.log_probs(together), torch.cat([session.log_probs([branch]) for branch in together])
    )


@pytest.mark.parametrize("family", [*FAST, "qwen3_5", "llava_onevision"])
def test_the_video_matters(family, random_model, demo, load, watch):
    (model,) = load(random_model(family))
    one, other = (
        watch(model, video).log_probs([Completion("x", (5,))])
        for video in (demo.video, demo.other_video)
    )
    assert (one - other).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5"])
def test_patches_are_embedded_without_a_convolution(
    family, random_model, demo, load, watch, monkeypatch
):
    branches = [Completion("x", (5,))]
    expected = watch(load(random_model(family), engine="plain")[0], demo.video).log_probs(branches)
    monkeypatch.delattr(torch.nn.functional, "conv3d")
    close(watch(load(random_model(family))[0], demo.video).log_probs(branches), expected)


def test_long_answers_are_scored_fewer_at_a_time(demo, load, watch, monkeypatch):
    session = watch(load(demo.student)[0], demo.video)
    monkeypatch.setattr(
        "video_opd.engine.session.LOGITS_AT_ONCE", {"cpu": 6 * session.vocabulary.size}
    )
    lengths, seen = [9, 2, 4, 1, 6], []
    total = session.total(
        lambda some, _: seen.append(lengths[some]) or torch.tensor(1.0),
        [Completion("x", (5,) * n) for n in lengths],
    )
    assert (seen, total) == ([[9], [2, 4], [1], [6]], 4)


def test_models_share_their_inputs_only_if_they_would_be_the_same(demo, copy, load):
    other = copy(demo.teacher)
    processor = hf.AutoProcessor.from_pretrained(other)
    processor.video_processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained(other)
    student, teacher, expert = load(demo.student, demo.teacher, other)
    samples = [Sample("", "", route=route, path=demo.video) for route in "ab"]
    first, alike, unlike = ModelSet(student, teacher, {"b": expert}).load(samples).prefixes.values()
    assert first.inputs is alike.inputs
    assert not torch.equal(
        first.inputs["pixel_values_videos"], unlike.inputs["pixel_values_videos"]
    )


def test_sliding_windows_take_the_plain_path(random_model):
    config = hf.AutoConfig.from_pretrained(random_model("qwen2_5_vl"))
    assert family_of(config)
    config.text_config.layer_types = ["full_attention", "sliding_attention"]
    assert not family_of(config)
