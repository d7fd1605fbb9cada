"""The teacher check and the student's, with scripted models whose faults are known."""

import pytest
from scripted import (
    ScriptedModel,
    failures_of,
    find_colour,
    in_turn,
    model_set,
    sample_of,
    write_video,
)

from video_opd.curriculum.teacher_check import check_student, check_teacher
from video_opd.curriculum.verdicts import CheckConfig, Overruling
from video_opd.data.samples import TeacherVerdict
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.spans import Span


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Return a video of 8 s that is red from 0 to 2 s, and blue from 5 to 6 s."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", "rr...b..")


@pytest.fixture
def check(tmp_path):
    """Return a function that checks a teacher on samples. All its calls share one cache."""

    def check(teacher, samples, kind="both", threshold=0.6, hint=None, **options):
        attach_fingerprints(samples)
        models = model_set(teacher=teacher, hint=hint)
        config = CheckConfig(kind, threshold, label_threshold=0.5)
        return check_teacher(models, samples, config, tmp_path, failures_of(samples), **options)

    return check


def test_a_right_teacher_passes_and_its_answers_become_the_verdicts(check, video):
    checked = check(ScriptedModel(), [sample_of(video, "red"), sample_of(video, "green")])

    assert [sample.verdict for sample in checked.samples] == [
        TeacherVerdict(passed=True, spans=(Span(0, 2),), score=1),
        TeacherVerdict(passed=True, spans=(), score=1),
    ]
    assert checked.report["teacher_passes"] == 2


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (lambda question: "what?", "no span"),
        (lambda question: "6-8" if question.seed else find_colour(question), "agreement"),
        (lambda question: "0-2", "shift"),
        (lambda question: "9-10", "shift"),
        (lambda question: "0-8", "shift"),
    ],
)
def test_each_kind_of_unreliable_teacher_fails_for_its_reason(script, reason, check, video):
    checked = check(ScriptedModel(script), [sample_of(video, "red")])

    assert not checked.samples[0].verdict.passed
    assert checked.report["failed"] == {reason: 1}


@pytest.mark.parametrize("seconds", ["rrrrrrrr", ".rrrrrr.", "..rrrrrr"])
def test_a_teacher_that_is_right_about_a_long_event_passes(seconds, check, tmp_path):
    sample = sample_of(write_video(tmp_path / "long.mp4", seconds), "red")

    checked = check(ScriptedModel(), [sample])

    assert checked.samples[0].verdict.passed


def test_agreement_is_the_mean_iou_of_eight_sampled_answers_with_the_greedy_one(check, video):
    teacher = ScriptedModel(in_turn("0-4", "0-4", "0-4", *["0-2"] * 6))

    checked = check(teacher, [sample_of(video, "red")], "agreement")

    assert checked.samples[0].verdict.score == (2 * 1 + 6 * 0.5) / 8


def test_a_label_overrules_a_consistent_teacher(check, video):
    checked = check(ScriptedModel(), [sample_of(video, "red", (4, 8))])

    assert checked.report["failed"] == {"label": 1}


@pytest.mark.parametrize(
    ("label", "changes"), [([], {"threshold": 0.9}), ([], {"kind": "shift"}), ([(0, 2)], {})]
)
def test_stored_answers_serve_another_threshold_fewer_checks_and_a_new_label(
    label, changes, check, video
):
    check(ScriptedModel(), [sample_of(video, "red")])
    teacher = ScriptedModel()

    checked = check(teacher, [sample_of(video, "red", *label)], **changes)

    assert checked.samples[0].verdict.passed
    assert not teacher.questions


def test_a_further_check_asks_again_and_keeps_the_first_ones_score(check, video):
    check(ScriptedModel(), [sample_of(video, "red")], "agreement")

    shift_report = check(ScriptedModel(), [sample_of(video, "red")], "shift").report
    both_report = check(ScriptedModel(), [sample_of(video, "red")], "both").report

    assert shift_report["teacher_passes"] == 2
    assert both_report["teacher_passes"] == 0


def test_another_teacher_does_not_reuse_the_answers(check, video):
    check(ScriptedModel(), [sample_of(video, "red")])

    checked = check(ScriptedModel(lambda question: "0-8", "other"), [sample_of(video, "red")])

    assert not checked.samples[0].verdict.passed


def test_a_teacher_that_is_shown_the_label_gets_no_consistency_check(check, video):
    teacher = ScriptedModel(lambda question: "5-6")

    checked = check(teacher, [sample_of(video, "blue", (5, 6))], hint="marks")

    (question,) = teacher.questions
    marked_frame = question.video.frames[question.video.times.index(5)]
    assert marked_frame[0, 0].tolist() == [255, 0, 0]
    assert checked.samples[0].verdict == TeacherVerdict(True, (Span(5, 6),), score=None)


def test_labelled_samples_only_audit_a_teacher_that_does_not_supervise_them(check, video):
    samples = [sample_of(video, "red", (4, 8)), sample_of(video, "blue")]

    report = check(ScriptedModel(), samples, supervises_labelled=False).report

    assert (report["samples"], report["passed"]) == (1, 1)
    assert report["on_labels"]["wrong"] == 1


def test_what_the_labels_have_shown_rules_out_or_corrects_the_teacher(check, video):
    class NoBlueAndLater(Overruling):
        def rules_out(self, sample):
            return sample.query == "blue"

        def corrected(self, sample, spans):
            return tuple(span.shifted(1) for span in spans)

    teacher = ScriptedModel()
    samples = [sample_of(video, "red"), sample_of(video, "blue")]

    checked = check(teacher, samples, overruling=NoBlueAndLater())

    assert checked.samples[0].verdict.spans == (Span(1, 3),)
    assert checked.report["failed"] == {"no help": 1}
    assert "blue" not in teacher.greedy_queries


def test_a_sample_on_a_bad_video_does_not_pass(check, video, tmp_path):
    bad_video = tmp_path / "bad.mp4"
    bad_video.write_text("no video")

    checked = check(ScriptedModel(), [sample_of(video, "red"), sample_of(bad_video, "red")])

    assert [sample.verdict.passed for sample in checked.samples] == [True, False]


def test_only_the_students_consistent_answers_inside_the_video_become_pseudo_labels(video):
    def script(question):
        answers = {"red": "0-2", "blue": "5-6" if question.seed else "0-1", "green": "9-10"}
        return answers[question.query]

    samples = [sample_of(video, query) for query in ("red", "blue", "green")]
    config = CheckConfig("agreement", threshold=0.6, label_threshold=0.5)

    result = check_student(model_set(ScriptedModel(script)), samples, config, failures_of(samples))

    assert result.spans == {samples[0].key: (Span(0, 2),)}
    assert result.report["student_passes"] == 1
