"""How many steps a round has, which videos each step takes, and when the student is checked."""

import pytest

from video_opd.data.samples import Sample, TeacherVerdict
from video_opd.grounding.spans import Span
from video_opd.training.batches import plan_round, steps_of_round
from video_opd.training.config import RunConfig

SEED = 0


def plan(samples, **settings):
    config = RunConfig.from_flat(student="s", teacher="t", data="d", out="o", **settings)
    return plan_round(samples, config.batches, config.resolved_method, config.batches.steps)


def six_videos_of_four_queries():
    samples = []
    for video in "abcdef":
        samples += [Sample(video, query) for query in "wxyz"]
    return samples


def forty_videos(*, labelled, passed=40):
    """Return a sample for each video. The first ones are labelled, and pass the teacher check."""
    samples = []
    for index in range(40):
        spans = (Span(1, 2),) if index < labelled else ()
        samples.append(Sample(str(index), "x", spans, verdict=TeacherVerdict(index < passed)))
    return samples


def batch_sizes(round_):
    return [len(batch) for batch in round_.batches(SEED)]


def video_names(batch):
    return tuple(video[0].video for video in batch)


def labelled_counts(round_):
    """Return the number of labelled videos in each step."""
    counts = []
    for batch in round_.batches(SEED):
        counts.append(sum(video[0].labelled for video in batch))
    return counts


def test_an_epoch_ends_with_a_short_batch():
    round_ = plan(six_videos_of_four_queries(), epochs=2, batch_size=4)
    assert batch_sizes(round_) == [4, 2, 4, 2]


def test_steps_repeat_the_data():
    round_ = plan(six_videos_of_four_queries(), steps=5, batch_size=4)
    assert batch_sizes(round_) == [4, 2, 4, 2, 4]
    assert round_.video_passes == 16


def test_a_video_with_too_many_queries_counts_as_several():
    round_ = plan(six_videos_of_four_queries(), queries_per_video=2, batch_size=3)
    assert batch_sizes(round_) == [3, 3, 3, 3]
    assert [len(video) for video in round_.videos] == [2] * 12


def test_every_epoch_takes_every_video_once():
    round_ = plan(six_videos_of_four_queries(), epochs=3, batch_size=6)
    for batch in round_.batches(SEED):
        assert sorted(video_names(batch)) == list("abcdef")


def test_every_epoch_has_its_own_order():
    round_ = plan(six_videos_of_four_queries(), epochs=3, batch_size=6)
    assert len({video_names(batch) for batch in round_.batches(SEED)}) == 3


def test_earlier_rounds_take_the_steps_that_do_not_divide_evenly():
    assert [steps_of_round(8, number, 3) for number in (1, 2, 3)] == [3, 3, 2]


def test_without_a_total_a_round_has_no_fixed_steps():
    assert steps_of_round(None, 1, 3) is None


@pytest.mark.parametrize(
    ("label_share", "batch_size", "counts"),
    [(0.25, 8, [2] * 6), (0.5, 4, [2] * 18), (0.25, 1, [1, 0, 0, 0] * 12)],
)
def test_labelled_videos_get_their_share_of_each_batch(label_share, batch_size, counts):
    settings = {"method": "mixed", "label_share": label_share, "batch_size": batch_size}
    assert labelled_counts(plan(forty_videos(labelled=4), **settings)) == counts


def test_labelled_videos_that_exceed_their_share_are_not_repeated():
    round_ = plan(forty_videos(labelled=4), method="mixed", label_share=0.05, batch_size=10)
    assert round_.steps == 4
    assert sum(labelled_counts(round_)) == 4


@pytest.mark.parametrize(
    ("label_share", "batch_size"), [(0.25, 8), (0.5, 4), (0.25, 1), (0.05, 10)]
)
class TestAnEpochOfMixed:
    @pytest.fixture
    def round_(self, label_share, batch_size):
        samples = forty_videos(labelled=4)
        return plan(samples, method="mixed", label_share=label_share, batch_size=batch_size)

    def test_it_reaches_every_video(self, round_):
        seen = set()
        for batch in round_.batches(SEED):
            seen.update(video_names(batch))
        assert len(seen) == 40

    def test_it_resumes_with_the_batches_that_were_to_come(self, round_):
        all_batches = list(round_.batches(SEED))
        assert list(round_.batches(SEED, steps_done=2)) == all_batches[2:]


@pytest.mark.parametrize(
    ("labelled", "steps", "checks"),
    [
        (0, 10, [0]),
        (0, 30, [0, 10, 20]),
        (0, 100, [0, 25, 50, 75]),
        (20, 5, []),
        (20, 100, [25, 50, 75]),
    ],
)
def test_the_student_is_checked_each_quarter_but_at_most_once_an_epoch(labelled, steps, checks):
    samples = forty_videos(labelled=labelled, passed=30)
    round_ = plan(samples, method="mixed", batch_size=4, steps=steps)
    assert list(round_.student_checks) == checks


@pytest.mark.parametrize("labelled", [0, 20])
def test_the_student_is_not_checked_without_self_teaching(labelled):
    samples = forty_videos(labelled=labelled, passed=30)
    round_ = plan(samples, method="mixed", batch_size=4, steps=100, self_teaching=False)
    assert not round_.student_checks


@pytest.mark.parametrize("labelled", [0, 20])
def test_the_student_is_not_checked_if_the_teacher_passed_everywhere(labelled):
    round_ = plan(forty_videos(labelled=labelled), method="mixed", batch_size=4, steps=100)
    assert not round_.student_checks
