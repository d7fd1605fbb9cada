"""The rules by which labels correct a teacher, and decide where it helps."""

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.training.teacher_check import CheckedRun
from video_opd.training.vetting.comparison import Answer, compare
from video_opd.training.vetting.correction import Offsets, fit_offsets

LABEL = (Span(1, 2),)
NONE = ()


def answers(ious, *, query="x", spans=LABEL, is_consistent=True):
    """Return an answer with each IoU, to the videos 0, 1, 2 and so on."""
    results = []
    for index, iou in enumerate(ious):
        sample = Sample(f"{index}.mp4", query, LABEL)
        results.append(Answer(sample, spans, iou, is_consistent))
    return results


def test_offsets_undo_a_steady_error_despite_an_outlier():
    pairs = [(Sample("outlier.mp4", "x", LABEL), [Span(70, 80)])]
    for start in range(1, 6):
        sample = Sample(f"{start}.mp4", "x", (Span(start, start + 2),))
        pairs.append((sample, [Span(start - 0.5, start + 3)]))

    assert fit_offsets(pairs) == Offsets(start=0.5, end=-1.0)


def test_an_edge_at_the_videos_own_is_not_moved():
    assert Offsets(1, -1).corrected(Span(0, 8), duration=8) == Span(0, 8)


def test_a_teacher_that_is_worse_than_the_student_does_not_help():
    assert not compare(answers([0.7, 0.7]), answers([0.8, 0.8])).helps


def test_a_teacher_is_judged_only_by_its_consistent_answers():
    consistent, _ = answers([0.9, 0.9])
    _, inconsistent = answers([0.0, 0.0], is_consistent=False)
    assert compare([consistent, inconsistent], answers([0.8, 0.8])).helps


def test_a_teacher_loses_only_the_query_that_it_confuses():
    teacher = answers([0.9] * 4) + answers([0.1] * 4, query="y")
    student = answers([0.7] * 4) + answers([0.7] * 4, query="y")

    comparison = compare(teacher, student)
    assert comparison.helps
    assert comparison.weak_queries == ["y"]


def test_a_teacher_that_says_none_of_labelled_events_is_no_evidence_of_absence():
    assert not compare(answers([0, 0], spans=NONE), answers([0, 0])).finds_events


def test_a_teachers_none_does_not_count_for_a_query_that_it_misses():
    teacher = answers([1] * 12) + answers([0] * 2, query="y", spans=NONE)

    comparison = compare(teacher, [])
    assert comparison.trusts_none("x")
    assert not comparison.trusts_none("y")


def test_the_cost_of_a_check_includes_the_vetting():
    report = {"seconds": 2.0, "teacher_passes": 3, "vetting": {"seconds": 5.0}}
    assert CheckedRun([], report).cost == {"seconds": 7.0, "teacher_passes": 3}


def test_the_cost_of_a_check_with_no_vetting_is_its_own():
    report = {"seconds": 2.0, "teacher_passes": 3}
    assert CheckedRun([], report).cost == {"seconds": 2.0, "teacher_passes": 3}
