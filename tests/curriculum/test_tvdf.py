"""One round of TVDF with scripted models: what it scores, skips, stores and chooses."""

import shutil
from random import Random

import pytest
from scripted import ScriptedModel, failures_of, model_set, sample_of, write_video

from video_opd.config.selection import SelectionOptions
from video_opd.curriculum.scoring import ScoreCache
from video_opd.curriculum.tvdf import choose
from video_opd.data.samples import TeacherVerdict
from video_opd.data.windows import window_samples
from video_opd.distributed.videos import attach_fingerprints

VIDEO_COUNT = 12


def sample_with(video, teacher_iou, student_iou):
    """Return a sample labelled 0 to 1 s, whose query tells each model the IoU to answer with."""
    return sample_of(video, f"{teacher_iou} {student_iou}", (0, 1))


def absent_sample(video, teacher_answer, student_answer):
    """Return a sample that does not occur. Each model answers "none", or with a span's end."""
    return sample_of(video, f"{teacher_answer} {student_answer}", absent=True)


def answer_for(word):
    return word if word == "none" else f"0-{word}"


def teacher_script(question):
    return answer_for(question.query.split()[0])


def student_script(question):
    return answer_for(question.query.split()[1])


def count_absent(candidates):
    return sum(not candidate.sample.target for candidate in candidates)


def queries(candidates):
    return [candidate.sample.query for candidate in candidates]


@pytest.fixture
def videos(tmp_path):
    first = write_video(tmp_path / "first.mp4", "..")
    return [shutil.copy(first, tmp_path / f"{index}.mp4") for index in range(VIDEO_COUNT)]


@pytest.fixture
def pool(videos):
    """Return three samples on each video, with random IoUs for the teacher and the student."""
    rng = Random(0)
    samples = []
    for video in videos:
        for _ in range(3):
            samples.append(sample_with(video, rng.randint(30, 100) / 100, rng.randint(1, 99) / 100))
    return samples


@pytest.fixture
def run(tmp_path):
    """Return a function that selects from samples, with a cache that its calls share by default."""

    def run(samples, count, *, teacher=None, folder="scores", seed="0", **settings):
        models = model_set(
            ScriptedModel(student_script, "student"),
            teacher or ScriptedModel(teacher_script, "teacher"),
            videos_at_once=settings.pop("videos_at_once", 1),
        )
        is_trained = settings.pop("student_is_trained", False)
        cache = ScoreCache(models, SelectionOptions(**settings), 1.0, tmp_path / folder, is_trained)

        attach_fingerprints(samples)
        return choose(samples, count, cache, failures_of(samples), seed)

    return run


def test_the_largest_disagreements_are_chosen_among_what_the_teacher_gets_right(videos, run):
    ious = [(0.9, 0.8), (0.45, 0.01), (1.0, 0.6), (0.6, 0.1)]
    samples = [sample_with(videos[0], *pair) for pair in ious]

    selection = run(samples, 2)

    assert queries(selection.chosen) == ["0.6 0.1", "1.0 0.6"]
    assert queries(selection.others) == ["0.9 0.8"]
    assert selection.report["dropped"]["unreliable"] == 1


def test_the_teachers_iou_is_the_mean_of_its_sampled_answers(videos, run):
    teacher = ScriptedModel(lambda question: "0-1" if question.seed.endswith(" 0") else "0-0.5")

    selection = run([sample_with(videos[0], 1, 0.1)], 1, teacher=teacher, teacher_predictions=5)

    assert selection.chosen[0].teacher_iou == pytest.approx((1 + 4 * 0.5) / 5)


def test_the_teacher_stops_at_the_first_video_that_could_not_be_chosen(videos, run):
    # Even with a perfect teacher, the student's 0.7 leaves less disagreement than 0.8 - 0.1.
    ious = [(1.0, 0.7), (0.55, 0.05), (0.8, 0.1), (1.0, 0.9)]
    samples = [sample_with(video, *pair) for video, pair in zip(videos, ious, strict=False)]
    teacher = ScriptedModel(teacher_script)

    selection = run(samples, 1, teacher=teacher, teacher_predictions=1)

    assert [question.query for question in teacher.questions] == ["0.55 0.05", "0.8 0.1"]
    assert queries(selection.chosen) == ["0.8 0.1"]
    assert selection.report["dropped"]["skipped"] == 2


@pytest.mark.parametrize("settings", [{}, {"seed": "1"}, {"trpv": False}, {"dbtp": False}], ids=str)
def test_stopping_early_gives_the_same_choice_as_scoring_everything(
    settings, pool, run, monkeypatch
):
    stopped = run(pool, 3, **settings)
    monkeypatch.setattr("video_opd.curriculum.tvdf._can_stop_early", lambda options: False)
    complete = run(pool, 3, folder="other", **settings)

    assert stopped.report["dropped"]["skipped"] > 0
    assert stopped.report["teacher_passes"] < VIDEO_COUNT
    assert complete.report["teacher_passes"] == VIDEO_COUNT
    assert queries(stopped.chosen) == queries(complete.chosen)
    assert queries(stopped.others) == queries(complete.others)


@pytest.fixture
def pool_of_a_weak_student(videos):
    """Return three samples on each video, one of which the student misses entirely."""
    rng = Random(0)
    samples = []
    for video in videos:
        for student_iou in (0, rng.randint(1, 99) / 100, rng.randint(1, 99) / 100):
            samples.append(sample_with(video, rng.randint(30, 99) / 100, student_iou))
    return samples


@pytest.mark.parametrize("seed", "012")
def test_a_weak_student_scores_last_and_stops_early_with_the_same_choice(
    seed, pool_of_a_weak_student, run, monkeypatch
):
    stopped = run(pool_of_a_weak_student, 2, seed=seed)
    monkeypatch.setattr("video_opd.curriculum.tvdf._can_stop_early", lambda options: False)
    complete = run(pool_of_a_weak_student, 2, seed=seed, folder="other")

    assert stopped.report["student_passes"] < complete.report["student_passes"]
    assert stopped.report["teacher_passes"] == VIDEO_COUNT
    assert queries(stopped.chosen) == queries(complete.chosen)
    assert queries(stopped.others) == queries(complete.others)


def test_a_perfect_teacher_stops_early_even_for_a_student_that_is_always_wrong(videos, run):
    selection = run([sample_with(video, 1, 0) for video in videos], 1)

    assert selection.report["teacher_passes"] == 2  # the trial videos


@pytest.mark.parametrize("student_answer", ["none", "1"])
@pytest.mark.parametrize("settings", [{}, {"sampler": "gwds"}], ids=str)
def test_absent_queries_keep_their_share_whether_the_student_gets_them_right_or_wrong(
    settings, student_answer, pool, videos, run
):
    absent = [absent_sample(video, "none", student_answer) for video in videos]

    selection = run(pool + absent, 8, **settings)

    assert len(selection.chosen) == 8
    assert count_absent(selection.chosen) == 2  # they are 12 of 48


def test_without_a_label_the_teachers_none_makes_a_query_absent(pool, videos, run):
    verdict = TeacherVerdict(spans=(), score=1.0)
    unlabelled = [sample_of(video, "none 1", verdict=verdict) for video in videos]

    assert count_absent(run(pool + unlabelled, 8).chosen) == 2


def test_a_none_that_failed_the_check_adds_nothing_to_the_absent_share(pool, videos, run):
    passed = TeacherVerdict(spans=(), score=1.0)
    failed = TeacherVerdict(passed=False, spans=(), score=0.1)
    unlabelled = []
    for video in videos:
        unlabelled.append(sample_of(video, "none 1", verdict=passed))
        unlabelled.append(sample_of(video, "none 2", verdict=failed))

    assert count_absent(run(pool + unlabelled, 8).chosen) == 2


def test_coupling_keeps_its_tenth_of_solved_queries_beside_absent_ones(videos, run):
    failed = [sample_with(video, 1, 0.1) for video in videos]
    solved = [absent_sample(video, "none", "none") for video in videos]

    assert count_absent(run(failed + solved, 10, coupling=True).chosen) == 1


def test_a_weak_student_still_scores_last_beside_absent_queries(
    pool_of_a_weak_student, videos, run
):
    absent = [absent_sample(video, "none", "1") for video in videos]

    report = run(pool_of_a_weak_student + absent, 3).report

    assert report["student_passes"] < VIDEO_COUNT


@pytest.mark.parametrize(
    ("reliable_absent", "reliable_present", "chosen_absent"), [(1, 6, 1), (6, 1, 5)]
)
def test_one_kind_of_query_makes_up_for_the_other_running_short(
    reliable_absent, reliable_present, chosen_absent, videos, run
):
    samples = []
    for index, video in enumerate(videos[:6]):
        samples.append(absent_sample(video, "none" if index < reliable_absent else "1", "1"))
    for index, video in enumerate(videos[6:]):
        samples.append(sample_with(video, 1 if index < reliable_present else 0.1, 0.5))

    selection = run(samples, 6)

    assert len(selection.chosen) == 6
    assert count_absent(selection.chosen) == chosen_absent


@pytest.mark.parametrize("seed", range(8))
def test_stopping_early_among_both_kinds_gives_the_same_choice(
    seed, pool, videos, run, monkeypatch
):
    rng = Random(seed)
    samples = rng.sample(pool, 18)
    for video in rng.sample(videos, rng.randint(3, VIDEO_COUNT)):
        samples.append(absent_sample(video, rng.choice(["none", "1"]), rng.choice(["none", "1"])))
    count = rng.randint(2, 9)

    stopped = run(samples, count)
    monkeypatch.setattr("video_opd.curriculum.tvdf._can_stop_early", lambda options: False)
    complete = run(samples, count, folder="other")

    def keys(candidates):
        return [candidate.sample.key for candidate in candidates]

    assert keys(stopped.chosen) == keys(complete.chosen)
    assert keys(stopped.others) == keys(complete.others)


def test_a_random_choice_draws_each_window_by_itself(videos, run):
    rows = [sample_of(video, "1 1") for video in videos]
    windows = window_samples(rows, 0.25, {row.clip_id: 2 for row in rows})

    selection = run(windows, 24, trpv=False, dbtp=False)

    assert len({candidate.sample.video for candidate in selection.chosen}) > VIDEO_COUNT / 2


def test_the_next_round_does_not_depend_on_how_far_a_batch_ran_past_the_stop(pool, run):
    run(pool, 3, folder="single", videos_at_once=1)
    run(pool, 3, folder="batched", videos_at_once=VIDEO_COUNT)

    assert run(pool, 3, folder="batched").histogram == run(pool, 3, folder="single").histogram


def test_a_sample_that_the_teacher_gets_wrong_is_not_put_to_the_student(videos, run):
    samples = [sample_with(videos[0], 0.2, 0.1), sample_with(videos[1], 0.9, 0.1)]

    assert run(samples, 1, sampler="dsus").report["student_passes"] == 1


def test_a_stopped_scoring_resumes_even_after_half_a_line(pool, run, tmp_path):
    def stop_at_the_sixth_video(question):
        if len(stopped_teacher.videos_read) == 6:
            raise KeyboardInterrupt
        return teacher_script(question)

    expected = run(pool, 5, folder="other", sampler="dsus")
    stopped_teacher = ScriptedModel(stop_at_the_sixth_video, "teacher")
    with pytest.raises(KeyboardInterrupt):
        run(pool, 5, teacher=stopped_teacher, sampler="dsus")
    for file in (tmp_path / "scores").iterdir():
        file.write_text(file.read_text() + '\n{"half a li')

    resumed = run(pool, 5, sampler="dsus")

    assert resumed.report["teacher_passes"] == VIDEO_COUNT - 5
    assert queries(resumed.chosen) == queries(expected.chosen)


def test_a_trained_student_is_scored_again_and_its_teacher_is_not(pool, run):
    run(pool, 5, sampler="dsus", trpv=False)

    report = run(pool, 5, sampler="dsus", trpv=False, student_is_trained=True).report

    assert report["student_passes"] == VIDEO_COUNT
    assert report["teacher_passes"] == 0


def test_only_a_changed_video_is_scored_again(pool, videos, run):
    run(pool, 5, sampler="dsus")
    write_video(videos[0], "rr")

    assert run(pool, 5, sampler="dsus").report["teacher_passes"] == 1


def test_a_second_round_is_not_stopped_by_the_bad_videos_that_are_left(videos, run, tmp_path):
    # So many that the few videos that are opened at the start are outnumbered by the bad ones.
    samples = []
    for index in range(30):
        path = tmp_path / f"mixed-{index}.mp4"
        path.write_bytes(videos[0].read_bytes() if index < 18 else b"")
        samples.append(sample_with(path, 1, 0.5))

    for _ in range(2):
        assert run(samples, 1, sampler="dsus").report["dropped"]["bad_video"] == 12
