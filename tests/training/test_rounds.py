"""Selection inside a run shares the untrained student's scores, and no others."""

import helpers
import pytest
from training.runs import train_in, without_labels

from video_opd.curriculum.scoring import ScoreCache


@pytest.fixture(scope="module")
def job(demo):
    """Return a job of `mixed` that selects among the queries of its one unlabelled video."""
    rows = helpers.read_rows(demo.train)
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "method": "mixed",
        "data": rows[:12] + without_labels(rows[12:16]),
        "videos": demo.folder,
        "select": 2,
        "steps": 1,
        "batch_size": 2,
    }


def test_a_warmed_up_students_scores_stay_out_of_the_shared_cache(job, tmp_path, monkeypatch):
    known_measures = set()
    known_scores = ScoreCache.known_scores

    def record_and_look_up(cache, sample):
        scores = known_scores(cache, sample)
        known_measures.update(scores)
        return scores

    # With no labels there is no warm-up, so this run stores the untrained student's scores.
    train_in(tmp_path / "unwarmed", job, data=job["data"][12:])
    (cache_file,) = (tmp_path / "video-opd-scores").glob("student_iou-*")
    untrained_scores = cache_file.read_text()

    monkeypatch.setattr(ScoreCache, "known_scores", record_and_look_up)
    warmed = train_in(tmp_path / "warmed", job)

    assert warmed.metric("selection")[0]["student_passes"] == 1
    assert "student_iou" not in known_measures
    assert list((tmp_path / "video-opd-scores").glob("student_iou-*")) == [cache_file]
    assert cache_file.read_text() == untrained_scores
