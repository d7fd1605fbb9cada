"""The engine's work and memory: counted at real size on the meta device, or on pretended ranks."""

import weakref
from contextlib import contextmanager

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

pytestmark = pytest.mark.slow

TEACHER_WEIGHT_BYTES = 62e9
# The rows of `counts.table`, in its order.
STAGES = ["tower", "prefill", "answer", "batch", "sharded prefill", "sharded answers", "backward"]


@pytest.fixture(scope="module")
def work():
    """Return the counts for a 32B teacher on a video of 120 s, by stage."""
    # The student's depth changes none of the counts that are checked, so it is small.
    table = counts.table(SHAPES["toy"], SHAPES["32B"]._replace(vocabulary=2000))
    return dict(zip(STAGES, table.values(), strict=True))


def test_the_vision_tower_attends_once_a_layer_and_seldom_waits(work):
    assert work["tower"]["attention"] == 27
    assert work["tower"]["syncs"] <= 8


def test_the_prefill_moves_a_bounded_amount_of_memory_and_never_waits(work):
    assert 50e9 < work["prefill"]["pointwise bytes"] < 250e9
    assert work["prefill"]["syncs"] == 0


def test_an_answer_takes_at_most_one_pass_for_two_tokens(work):
    assert 0 < work["answer"]["decoder passes"] <= ANSWER_TOKENS / 2


def test_decoding_waits_for_the_device_once_a_pass(work):
    assert work["answer"]["syncs"] == work["answer"]["decoder passes"]


def test_many_answers_about_many_videos_take_the_passes_of_one_answer(work):
    assert work["batch"]["decoder passes"] == work["answer"]["decoder passes"]


def test_a_sharded_prefill_gathers_the_weights_once(work):
    gathered_bytes = work["sharded prefill"]["collective bytes"]
    assert gathered_bytes == pytest.approx(TEACHER_WEIGHT_BYTES, rel=0.02)


def test_all_passes_of_sharded_answers_exchange_far_less_than_the_weights(work):
    assert 0 < work["sharded answers"]["collective bytes"] < TEACHER_WEIGHT_BYTES / 4


@contextmanager
def as_one_of_eight_ranks():
    """Make this process rank 0 of a group whose collectives send nothing."""
    distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        yield
    finally:
        distributed.destroy_process_group()


def load_for_sharding(load, folder, layer_count):
    save_model(folder, SHAPES["toy"]._replace(layers=layer_count), 0)
    (model,) = load(folder)
    model.placement = model.placement._replace(sharded=True)
    return model


def count_alive(references):
    return sum(reference() is not None for reference in references)


def test_a_sharded_student_holds_at_most_two_layers_gradients(load, watch, demo, tmp_path):
    layer_count = 6
    model = load_for_sharding(load, tmp_path, layer_count)
    gradients = []
    alive_counts = []

    def record_gradient(weight):
        gradients.append(weakref.ref(weight.grad))
        alive_counts.append(count_alive(gradients))

    def watch_gathered_weight(projection, _inputs):
        # The whole weight exists only while its layer runs.
        if not projection.weight._post_accumulate_grad_hooks:
            projection.weight.register_post_accumulate_grad_hook(record_gradient)

    with as_one_of_eight_ranks():
        make_trainable(model, 0, 0, checkpointing=False)
        for layer in layers_of(model.network):
            layer.mlp.up_proj.register_forward_pre_hook(watch_gathered_weight)

        session = watch(model, demo.video, train=True)
        session.backward(lambda _, log_probs: log_probs.sum(), [Completion("x", (5, 6))])

    # Each layer gets a gradient in each of the two stages of the backward pass.
    assert len(alive_counts) == 2 * layer_count
    assert max(alive_counts) <= 2


@pytest.mark.parametrize(("lora_rank", "head_is_sharded"), [(0, True), (4, False)])
def test_sharding_frees_each_layers_whole_weights_before_the_next(
    lora_rank, head_is_sharded, load, tmp_path, monkeypatch
):
    layer_count = 4
    model = load_for_sharding(load, tmp_path, layer_count)
    whole_weights = [weakref.ref(layer.mlp.up_proj.weight) for layer in layers_of(model.network)]
    whole_head = weakref.ref(model.network.get_output_embeddings().weight)

    fully_shard = sharding.fully_shard
    alive_counts = []

    def shard_and_count(*arguments, **options):
        fully_shard(*arguments, **options)
        alive_counts.append(count_alive(whole_weights))

    monkeypatch.setattr(sharding, "fully_shard", shard_and_count)
    with as_one_of_eight_ranks():
        make_trainable(model, lora_rank, 8, checkpointing=False)

    assert len(alive_counts) >= layer_count
    for earlier_calls, alive_count in enumerate(alive_counts):
        assert alive_count <= layer_count - earlier_calls
    assert (whole_head() is None) == head_is_sharded
