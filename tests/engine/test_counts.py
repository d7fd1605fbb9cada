"""The work for a video of 120 s at real size, counted on the meta device."""

import weakref

import pytest
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.speed import counts
from benchmarks.speed.job import ANSWER_TOKENS
from benchmarks.speed.shapes import SHAPES, save_model
from video_opd.distributed import sharding
from video_opd.distributed.sharding import layers_of
from video_opd.engine.session import Completion
from video_opd.models.tuning import make_trainable


def test_the_work_for_a_32b_teacher_stays_within_its_bounds():
    """The student's depth changes none of these, so it is small."""
    tower, prefill, answer, batch, sharded, sharded_answers, _ = counts.table(
        SHAPES["toy"], SHAPES["32B"]._replace(vocabulary=2000)
    ).values()
    assert tower["attention"] == 27 and tower["syncs"] <= 8
    assert 50e9 < prefill["pointwise bytes"] < 250e9 and not prefill["syncs"]
    assert 0 < answer["decoder passes"] <= ANSWER_TOKENS / 2 and answer["shapes of keys"] == 1
    assert answer["syncs"] == answer["decoder passes"] == batch["decoder passes"]
    weights = 62e9
    assert sharded["collective bytes"] == pytest.approx(weights, rel=0.02)
    assert 0 < sharded_answers["collective bytes"] < weights / 4  # in all its passes


def test_a_sharded_student_holds_two_layers_gradients_at_most(load, watch, demo, tmp_path):
    save_model(tmp_path, SHAPES["toy"]._replace(layers=6), 0)
    (model,), gradients, alive = load(tmp_path), [], []

    def note(weight):
        gradients.append(weakref.ref(weight.grad))
        alive.append(sum(gradient() is not None for gradient in gradients))

    def watch_gathered(layer, *_):
        if not (weight := layer.mlp.up_proj.weight)._post_accumulate_grad_hooks:
            weight.register_post_accumulate_grad_hook(note)

    distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        model.placement = model.placement._replace(sharded=True)
        make_trainable(model, 0, 0, checkpointing=False)
        for layer in layers_of(model.network):
            layer.mlp.up_proj.register_forward_pre_hook(
                lambda *_, layer=layer: watch_gathered(layer)
            )
        watch(model, demo.video, train=True).backward(
            lambda _, scores: scores.sum(), [Completion("x", (5, 6))]
        )
    finally:
        distributed.destroy_process_group()
    assert len(alive) == 2 * 6 and max(alive) <= 2


@pytest.mark.parametrize("rank", [0, 4])
def test_sharding_holds_one_layers_whole_weights_at_a_time(rank, load, tmp_path, monkeypatch):
    save_model(tmp_path, SHAPES["toy"]._replace(layers=4), 0)
    (model,), alive, shard = load(tmp_path), [], sharding.fully_shard
    originals = [weakref.ref(layer.mlp.up_proj.weight) for layer in layers_of(model.network)]
    head = weakref.ref(model.network.get_output_embeddings().weight)

    def counted(*given, **named):
        shard(*given, **named)
        alive.append(sum(original() is not None for original in originals))

    monkeypatch.setattr(sharding, "fully_shard", counted)
    distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        model.placement = model.placement._replace(sharded=True)
        make_trainable(model, rank, 8, checkpointing=False)
    finally:
        distributed.destroy_process_group()
    assert all(count <= 4 - done for done, count in enumerate(alive)) and (head() is None) == (
        not rank
    )
