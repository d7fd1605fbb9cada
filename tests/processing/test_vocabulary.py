"""Which tokens an answer can hold, and with what probability."""

import json
import shutil
from collections import Counter
from random import Random
from types import SimpleNamespace

import helpers
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from video_opd import train
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.processing.vocabulary import GREEDY, Vocabulary
from video_opd.utils.errors import UserError

ENGINES = ["auto", "plain"]

# Of a head's 7 rows, 0 is banned, 1 and 4 both end an answer, and 6 is padding.
SMALL = Vocabulary(size=6, ends=[4, 1], banned=[0])
LOGITS = st.lists(st.floats(-20, 20), min_size=7, max_size=7)
TEMPERATURES = st.floats(0.2, 3)


def expected_probabilities(logits, temperature):
    """Return the distribution that `SMALL` should make of one row of logits."""
    allowed = torch.tensor(logits[1:6]).double()
    one, two, three, four, five = (allowed / temperature).softmax(-1).tolist()
    return [0, 0, two, three, one + four, five]


def favour(model, token):
    """Bias a model's head so much that it wants to write nothing but this token."""
    head = model.network.lm_head
    bias = torch.zeros(head.out_features)
    bias[token] = 50.0
    head.bias = torch.nn.Parameter(bias, requires_grad=False)


# The distribution


@given(LOGITS, TEMPERATURES)
def test_end_tokens_are_pooled_and_banned_tokens_have_no_probability(logits, temperature):
    probabilities = SMALL.log_probs(torch.tensor([logits]), temperature).exp()[0].tolist()

    assert probabilities == pytest.approx(expected_probabilities(logits, temperature), abs=1e-4)


@given(LOGITS, TEMPERATURES)
def test_draws_hit_tokens_in_proportion_to_their_probabilities(logits, temperature):
    draws = [index / 500 for index in range(500)]

    hits = Counter(SMALL.choose(torch.tensor([logits]).expand(500, -1), temperature, draws))

    assert hits[0] == 0
    assert hits[1] == 0
    shares = [hits[token] / 500 for token in range(6)]
    assert shares == pytest.approx(expected_probabilities(logits, temperature), abs=0.003)


def test_greedy_and_sampled_rows_can_share_a_batch():
    logits = torch.tensor([[9.0, 0.0, 0.0, 1.0, 0.0, 0.0, 9.0]]).expand(2, -1)

    assert SMALL.choose(logits, 1.0, [GREEDY, 0.0]) == [3, 2]


@pytest.mark.parametrize("draw", [GREEDY, 0.5])
def test_logits_that_are_not_finite_are_refused(draw):
    with pytest.raises(UserError, match="not finite"):
        SMALL.choose(torch.full((1, 7), torch.nan), 1.0, [draw])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_never_writes_the_video_token(engine, random_model, demo, load, watch):
    (model,) = load(random_model("qwen3_vl"), engine=engine)
    video_token = model.network.config.video_token_id
    favour(model, video_token)
    session = watch(model, demo.video)

    (greedy,) = session.answer(["x"])
    (sampled,) = session.answer(["x"], 1.0, ["seed"])

    assert video_token not in greedy.answer
    assert video_token not in sampled.answer
    assert session.log_probs([greedy, sampled]).isfinite().all()


@pytest.mark.parametrize("engine", ENGINES)
def test_stored_generation_settings_do_not_touch_rollouts(
    engine, random_model, demo, copy, load, watch
):
    folder = copy(random_model("qwen3_vl"))
    helpers.edit_json(
        folder / "generation_config.json",
        do_sample=True,
        suppress_tokens=list(range(200)),
        top_k=1,
        top_p=0.1,
        repetition_penalty=9.0,
        temperature=0.1,
        no_repeat_ngram_size=1,
    )
    (model,) = load(folder, engine=engine)
    session = watch(model, demo.video)

    # Each token is the one that its draw hits in the distribution that the loss gets.
    for seed in "abc":
        (completion,) = session.answer(["x"], 0.7, [seed])
        probabilities = session.log_probs([completion], 0.7).exp()

        rng = Random(seed)
        for row, token in zip(probabilities, completion.answer, strict=True):
            assert row[:token].sum() - 1e-5 <= rng.random() <= row[: token + 1].sum() + 1e-5


# End tokens


@pytest.fixture
def pads_with_its_end_token(demo, copy):
    """Return a copy of the demo's teacher, whose answers are like "0-3" and then the end token."""
    folder = copy(demo.teacher)
    helpers.edit_json(folder / "tokenizer_config.json", pad_token="<|im_end|>")
    return folder


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("max_tokens", "length", "end_count"), [(8, 4, 1), (4, 4, 1), (2, 2, 0)])
def test_the_end_token_counts_once_and_padding_never(
    engine, max_tokens, length, end_count, pads_with_its_end_token, demo, load, watch
):
    (model,) = load(pads_with_its_end_token, engine=engine, max_new_tokens=max_tokens)
    (end,) = model.vocabulary.ends
    session = watch(model, demo.video)

    (completion,) = session.answer([helpers.read_rows(demo.test)[0]["query"]])

    assert len(completion.answer) == length
    assert completion.answer.count(end) == end_count
    assert len(session.log_probs([completion, Completion("x", (end,))])) == length + 1


@pytest.mark.parametrize("engine", ENGINES)
def test_an_answer_can_be_the_end_token_alone(engine, pads_with_its_end_token, demo, load, watch):
    (model,) = load(pads_with_its_end_token, engine=engine)
    (end,) = model.vocabulary.ends
    favour(model, end)

    assert watch(model, demo.video).answer(["x"], 1.0, ["seed"]) == [Completion("x", (end,))]


@pytest.fixture(scope="module")
def run_with_two_end_tokens(demo, tmp_path_factory):
    """Train the demo's teacher under a copy of itself that stops with another token."""
    processor = hf.AutoProcessor.from_pretrained(demo.teacher)
    student_end = processor.tokenizer.eos_token_id
    teacher_end = processor.tokenizer.pad_token_id

    def swap_ends(network):
        head = network.lm_head
        network.config.tie_word_embeddings = False
        head.weight = torch.nn.Parameter(head.weight.clone())
        head.weight[[student_end, teacher_end]] = head.weight[[teacher_end, student_end]]
        network.generation_config.eos_token_id = teacher_end

    folder = tmp_path_factory.mktemp("ends")
    teacher = shutil.copytree(demo.teacher, folder / "teacher")
    tiny.edit_network(teacher, swap_ends)
    helpers.edit_json(teacher / "tokenizer_config.json", eos_token="<|endoftext|>")

    out = folder / "run"
    summary = train(
        student=demo.teacher, teacher=teacher, data=demo.one, out=out, steps=4, learning_rate=1e-5
    )
    return SimpleNamespace(
        steps=helpers.read_rows(out / "metrics.jsonl"),
        model=summary["model"],
        ends=[student_end, teacher_end],
    )


def test_a_teacher_that_stops_with_another_token_agrees_on_when(run_with_two_end_tokens):
    for step in run_with_two_end_tokens.steps:
        assert step["loss"] < 0.01
        assert step["answer_tokens"] == 4 * step["answers"]


def test_the_saved_model_stops_at_either_models_end_token(run_with_two_end_tokens):
    generation_config = hf.GenerationConfig.from_pretrained(run_with_two_end_tokens.model)

    assert generation_config.eos_token_id == run_with_two_end_tokens.ends


# A student's and a teacher's tokens


@pytest.mark.parametrize("padded_role", ["student", "teacher"])
def test_padding_rows_in_one_head_make_no_difference(padded_role, demo, copy, tmp_path):
    def add_padding_rows(network):
        network.resize_token_embeddings(network.config.text_config.vocab_size + 128)

    padded = copy(demo.teacher)
    tiny.edit_network(padded, add_padding_rows)
    models = {"student": demo.teacher, "teacher": demo.teacher} | {padded_role: padded}

    train(**models, data=demo.one, out=tmp_path, steps=1)

    assert helpers.metrics(tmp_path, "loss") == pytest.approx([0], abs=1e-5)


def test_different_ids_are_refused_before_weights_load(demo, copy, load, monkeypatch):
    tokenizer_file = copy(demo.teacher) / "tokenizer.json"
    tokenizer = json.loads(tokenizer_file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids.update({"1": ids["2"], "2": ids["1"]})
    tokenizer_file.write_text(json.dumps(tokenizer))
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    with pytest.raises(UserError, match=r"different tokenizers: '[12]' is id"):
        load(demo.student, tokenizer_file.parent)


def test_a_teachers_extra_control_tokens_are_left_out(demo, copy, load):
    teacher = copy(demo.teacher)
    processor = hf.AutoProcessor.from_pretrained(teacher)
    shared_size = len(processor.tokenizer)
    processor.tokenizer.add_tokens(["<think>"])
    processor.save_pretrained(teacher)

    student, _ = load(demo.student, teacher)

    assert student.vocabulary.size == shared_size
