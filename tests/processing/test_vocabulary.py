"""Which tokens an answer can hold, and with what probability."""

import json
from collections import Counter
from random import Random

import helpers
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from video_opd import train
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.processing.vocabulary import Vocabulary
from video_opd.utils.errors import UserError


def favour(model, token, by=50.0):
    head = model.network.lm_head
    head.bias = torch.nn.Parameter(
        by * (torch.arange(head.out_features) == token), requires_grad=False
    )


@given(st.lists(st.floats(-20, 20), min_size=7, max_size=7), st.floats(0.2, 3))
def test_ends_are_pooled_and_draws_hit_tokens_in_proportion(logits, temperature):
    vocabulary, logits = Vocabulary(size=6, ends=[4, 1], banned=[0]), torch.tensor([logits])
    weights = (logits[0, 1:6].double() / temperature).softmax(-1).tolist()
    expected = [0, 0, weights[1], weights[2], weights[0] + weights[3], weights[4]]
    assert vocabulary.log_probs(logits, temperature).exp()[0].tolist() == pytest.approx(
        expected, abs=1e-4
    )
    hits = Counter(
        vocabulary.choose(logits.expand(500, -1), temperature, [i / 500 for i in range(500)])
    )
    assert hits[0] == hits[1] == 0
    assert [hits[token] / 500 for token in range(6)] == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_head_biased_to_the_video_token(engine, random_model, demo, load, watch):
    (model,) = load(random_model("qwen3_vl"), engine=engine)
    video_token = model.network.config.video_token_id
    favour(model, video_token)
    session = watch(model, demo.video)
    branches = session.answer(["x"]) + session.answer(["x"], 1.0, ["seed"])
    assert all(video_token not in branch.answer for branch in branches)
    assert session.log_probs(branches).isfinite().all()


def test_heads_that_differ_by_padding_rows(demo, copy, tmp_path):
    padded = copy(demo.teacher)
    tiny.edit_network(
        padded, lambda net: net.resize_token_embeddings(net.config.text_config.vocab_size + 128)
    )
    for student, teacher in [(demo.teacher, padded), (padded, demo.teacher)]:
        out = tmp_path / student.name
        train(student=student, teacher=teacher, data=demo.one, out=out, steps=1)
        assert helpers.read_rows(out / "metrics.jsonl")[0]["loss"] == pytest.approx(0, abs=1e-5)


def test_different_ids_are_refused_before_weights_load(demo, copy, load, monkeypatch):
    teacher = copy(demo.teacher)
    stored = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    (teacher / "tokenizer.json").write_text(json.dumps(stored))
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    with pytest.raises(UserError, match=r"different tokenizers: '[12]' is id"):
        load(demo.student, teacher)


def test_a_teacher_with_more_control_tokens(demo, copy, load):
    (plain,) = load(demo.teacher)
    teacher, size = copy(demo.teacher), len(plain.source.tokenizer)
    plain.source.tokenizer.add_tokens(["<think>"])
    plain.source.processor.save_pretrained(teacher)
    assert load(demo.student, teacher)[0].vocabulary.size == size


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_the_end_token_counts_once_and_padding_never(engine, demo, copy, load, watch):
    folder = copy(demo.teacher)
    helpers.edit_json(folder / "tokenizer_config.json", pad_token="<|im_end|>")
    query = helpers.read_rows(demo.test)[0]["query"]
    for cap, length, stops in [(8, 4, 1), (4, 4, 1), (2, 2, 0)]:  # an answer is like "0-3"
        (model,) = load(folder, engine=engine, max_new_tokens=cap)
        session, (end,) = watch(model, demo.video), model.vocabulary.ends
        (branch,) = session.answer([query])
        assert (len(branch.answer), branch.answer.count(end)) == (length, stops)
        assert len(session.log_probs([branch, Completion("x", (end,))])) == length + 1
    favour(model, end)
    assert watch(model, demo.video).answer([query], 1.0, ["seed"]) == [Completion(query, (end,))]


def test_a_teacher_that_stops_with_another_token(demo, copy, load, tmp_path):
    tokenizer = load(demo.teacher)[0].source.tokenizer
    ours, theirs = tokenizer.eos_token_id, tokenizer.pad_token_id

    def swap_ends(network):
        network.config.tie_word_embeddings = False
        network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone())
        network.lm_head.weight[[ours, theirs]] = network.lm_head.weight[[theirs, ours]]
        network.generation_config.eos_token_id = theirs

    teacher = copy(demo.teacher)
    tiny.edit_network(teacher, swap_ends)
    helpers.edit_json(teacher / "tokenizer_config.json", eos_token="<|endoftext|>")
    summary = train(
        student=demo.teacher,
        teacher=teacher,
        data=demo.one,
        out=tmp_path,
        steps=4,
        learning_rate=1e-5,
    )
    for row in helpers.read_rows(tmp_path / "metrics.jsonl"):
        assert row["loss"] < 0.01
        assert row["answer_tokens"] == 4 * row["answers"]
    assert load(summary["model"])[0].network.generation_config.eos_token_id == [ours, theirs]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_stored_generation_settings_do_not_touch_rollouts(
    engine, random_model, demo, copy, load, watch
):
    folder = copy(random_model("qwen3_vl"))
    settings = {
        "top_k": 1,
        "top_p": 0.1,
        "repetition_penalty": 9.0,
        "temperature": 0.1,
        "no_repeat_ngram_size": 1,
    }
    helpers.edit_json(
        folder / "generation_config.json",
        do_sample=True,
        suppress_tokens=list(range(200)),
        **settings,
    )
    session = watch(load(folder, engine=engine)[0], demo.video)
    for (
        seed
    ) in "abc":  # each token is the one that its draw hits in the distribution that the loss gets
        (branch,), rng = session.answer(["x"], 0.7, [seed]), Random(seed)
        for row, token in zip(session.log_probs([branch], 0.7).exp(), branch.answer, strict=True):
            assert row[:token].sum() - 1e-5 <= rng.random() <= row[: token + 1].sum() + 1e-5
