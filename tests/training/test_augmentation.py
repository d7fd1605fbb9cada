"""Random windows shift a video in time, and its labels with it."""

from dataclasses import replace

import pytest

from video_opd import load_samples
from video_opd.backends.local import LocalBackend
from video_opd.demo.videos import COLOURS
from video_opd.inference.model_set import ModelSet
from video_opd.training.augmentation import SeededSamples, load_for_step
from video_opd.training.config import RunConfig


@pytest.fixture(scope="module")
def samples(demo):
    """Return a video's four labelled samples, and then an unlabelled one."""
    labelled = load_samples(demo.one)
    return [*labelled, replace(labelled[0], spans=())]


@pytest.fixture(scope="module")
def load_step(samples, demo, load):
    """Return a function that loads the samples' video as the step with this seed would."""
    (student,) = load(demo.student)
    models = ModelSet(LocalBackend(student))

    def load_step(seed, random_windows):
        job = {"student": "s", "data": "d", "out": "o", "method": "sft"}
        config = RunConfig.from_flat(**job, random_windows=random_windows)
        seeded = SeededSamples(samples, seed)
        return load_for_step(models, config.resolved_method, config.batches, seeded)

    return load_step


@pytest.fixture(scope="module")
def shifted_videos(load_step):
    return [load_step(str(step), random_windows=1) for step in range(8)]


def shows_colour(frame, colour):
    centre = frame[32, 32].astype(int)
    return abs(centre - colour).max() < 30


def test_the_labels_move_with_the_frames(shifted_videos):
    for loaded in shifted_videos:
        (video,) = loaded.videos.values()
        for sample in loaded.samples[:-1]:
            start, end = sample.spans[0]
            colour = COLOURS[sample.query.split()[1]]

            is_shown = [shows_colour(frame, colour) for frame in video.frames]
            assert is_shown == [start <= time < end for time in video.times]


def test_a_shift_cuts_one_event_at_most(shifted_videos):
    assert min(len(loaded.samples) for loaded in shifted_videos) >= 4


def test_an_unlabelled_sample_stays_unlabelled(shifted_videos):
    assert not any(loaded.samples[-1].labelled for loaded in shifted_videos)


def test_steps_have_different_shifts(shifted_videos):
    assert len({loaded.samples[0].spans for loaded in shifted_videos}) > 3


def test_without_random_windows_nothing_moves(load_step, samples):
    assert load_step("", random_windows=0).samples == samples
