"""Weights that are quantised, and weights that wait to be sharded."""

import sys
from pathlib import Path

import pytest
import torch

from video_opd import load_samples
from video_opd.config.model import ModelOptions
from video_opd.engine.prefill import load_models
from video_opd.models.files import ModelFiles
from video_opd.models.model import Placement
from video_opd.objectives.losses import reverse_kl


@pytest.fixture(scope="module")
def teachers(demo, pair):
    """Return the demo's teacher by its bits: in 32 as it is stored, in 8, and in 4."""
    return {
        32: pair(demo.student, demo.teacher).teacher.local_model,
        8: pair(demo.student, demo.teacher, teacher_bits=8).teacher.local_model,
        4: pair(demo.student, demo.teacher, teacher_bits=4).teacher.local_model,
    }


def test_a_quantised_teacher_scores_nearly_alike(teachers, demo, watch):
    queries = [sample.query for sample in load_samples(demo.test)[:4]]
    completions = watch(teachers[32], demo.video).answer(queries)

    log_probs = {}
    for bits, teacher in teachers.items():
        log_probs[bits] = watch(teacher, demo.video).log_probs(completions, 2)

    kl_in_8_bits = reverse_kl(log_probs[32], log_probs[8]).sum()
    kl_in_4_bits = reverse_kl(log_probs[32], log_probs[4]).sum()
    assert 0 < kl_in_8_bits < kl_in_4_bits
    assert kl_in_4_bits < 0.5 * len(completions)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_layer_takes_only_its_bits(bits, teachers):
    def layer_bytes(teacher):
        return teacher.network.get_decoder().layers[0].mlp.up_proj.weight.nbytes

    assert layer_bytes(teachers[bits]) == layer_bytes(teachers[32]) * bits // 32


def test_the_vision_tower_is_not_quantised(teachers):
    assert type(teachers[4].network.model.visual.blocks[0].attn.qkv) is torch.nn.Linear


def test_scores_of_each_precision_are_cached_apart(teachers):
    cache_keys = {str(teacher.cache_settings()) for teacher in teachers.values()}

    assert len(cache_keys) == len(teachers)


def mapped_addresses(file_name):
    """Return the ranges of this process's memory that are maps of files of this name."""
    ranges = []
    # A line begins as "7f3a00000000-7f3a00021000 r--p", and ends in the file's path.
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(file_name):
            start, end = line.split()[0].split("-")
            ranges.append(range(int(start, 16), int(end, 16)))
    return ranges


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_wait_to_be_sharded_are_only_mapped(demo, copy):
    options = ModelOptions.from_flat(device="cpu", dtype="bfloat16")
    # A folder that has been loaded before would come from the tests' memory.
    files = ModelFiles(str(copy(demo.teacher)), options)

    (model,) = load_models([files], options.runtime, [Placement(sharded=True)])

    ranges = mapped_addresses("model.safetensors")
    for name, weight in model.network.named_parameters():
        assert any(weight.data_ptr() in addresses for addresses in ranges), name
