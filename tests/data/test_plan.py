"""The window, the frame rate and the form of the answers follow from the data."""

from dataclasses import replace
from random import Random

import helpers
import pytest

from video_opd import check, split
from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.data.filters import as_occurrences
from video_opd.data.plan import ModelLimits, make_plan
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span


def videos(seconds, event_seconds, occurrences=1):
    spans = tuple(
        Span(2 * index * event_seconds, (2 * index + 1) * event_seconds)
        for index in range(occurrences)
    )
    return [Sample(f"{index}.mp4", "a door opens", spans, duration=seconds) for index in range(3)]


def settings(samples, model=None, **given):
    model = model or ModelLimits.default()
    options = InputOptions(**given)
    return make_plan(
        samples, replace(model, spec=model.spec.overridden_by(options)), options
    ).settings()


def test_short_videos_with_one_span_change_nothing():
    assert settings(videos(30, 5)) == {}


def test_hour_long_videos_with_short_events_get_short_windows_and_sets():
    assert settings(videos(3600, 3)) == {"window": 8.0, "sets": True}


def test_longer_events_get_longer_windows():
    assert settings(videos(3600, 30))["window"] == 64


def test_a_video_that_one_event_fills_stays_whole():
    assert settings(videos(200, 60)) == {}


def test_one_very_long_video_among_short_ones_brings_windows():
    assert "window" in settings(
        [*videos(30, 3), Sample("long.mp4", "x", (Span(1, 4),), duration=7200)]
    )


def test_events_under_a_second_raise_the_frame_rate():
    assert settings(videos(8, 0.8)) == {"fps": 4.0}


def test_a_trained_model_keeps_its_rate_while_every_event_gets_a_frame():
    assert settings(videos(8, 0.8), replace(ModelLimits.default(), is_trained=True)) == {}


def test_a_model_that_searches_keeps_its_window():
    searcher = ModelLimits(InputSpec(sets=True, window=20), 768, is_trained=True)
    assert make_plan(videos(3600, 3), searcher, InputOptions()).window.value == 20


def test_a_repeated_query_brings_sets():
    assert settings(videos(30, 2, occurrences=2)) == {"sets": True}


def test_a_row_that_says_none_brings_sets():
    assert settings([*videos(30, 2), Sample("0.mp4", "a dog barks", absent=True)]) == {"sets": True}


def test_a_published_sets_several_windows_do_not_bring_sets():
    assert (
        settings([replace(sample, published=True) for sample in videos(30, 2, occurrences=2)]) == {}
    )


@pytest.mark.parametrize(
    "given", [{"window": 0}, {"window": 60}, {"fps": 1}, {"sets": False}], ids=str
)
def test_a_flag_overrides_its_choice(given):
    assert not given.keys() & settings(videos(3600, 0.5, occurrences=2), **given).keys()


def test_a_model_that_rounds_times_gets_finer_ones_above_one_frame_a_second():
    model = replace(ModelLimits.default(), rounds_times=True)
    assert settings(videos(8, 3), model) == {"subsecond_times": True}
    assert settings(videos(8, 3), model, fps=1) == {}


@pytest.mark.parametrize("seed", range(40))
def test_a_planned_window_is_seen_at_the_planned_rate(seed):
    rng = Random(seed)
    model = ModelLimits(InputSpec(), rng.choice([16, 128, 768]))
    plan = make_plan(
        videos(rng.uniform(500, 20_000), 10 ** rng.uniform(-1, 1.5)), model, InputOptions()
    )
    assert 0 < plan.window.value * plan.fps.value <= model.max_frames


@pytest.mark.parametrize(
    ("published", "join_rows", "count"),
    [(False, None, 1), (True, None, 2), (False, False, 2), (True, True, 1)],
)
def test_rows_are_occurrences_except_in_a_published_set(published, join_rows, count):
    rows = [
        Sample("a.mp4", "x", (Span(start, start + 1),), published=published) for start in (1, 5)
    ]
    assert len(as_occurrences(rows, join_rows=join_rows)) == count


def test_check_prints_the_plan_from_the_labels_alone(cli, tmp_path):
    rows = [
        {"video": "a.mp4", "query": "x", "start": start, "end": start + 3} for start in (100, 3000)
    ]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    assert "windows of 8 s" in cli("check", data).out


def test_check_plans_from_the_videos_lengths(tmp_path):
    helpers.steady(tmp_path / "a.mp4", 200, 1)
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [{"video": "a.mp4", "query": "x", "start": 1, "end": 4}]
    )
    assert check(data, tmp_path)["plan"]["window"] == 8


def test_a_published_sets_rows_stay_apart_after_a_split(tmp_path):
    lines = [
        f"V{video} {start} {start + 2}##a door opens\n" for video in range(5) for start in (1, 5)
    ]
    (tmp_path / "charades.txt").write_text("".join(lines))
    split(tmp_path / "charades.txt", tmp_path / "parts", val=0.2, test=0.2)
    train = tmp_path / "parts" / "train.jsonl"
    assert check(train)["samples"] == len(helpers.read_rows(train))


def test_a_model_that_learns_sets_is_cut_to_the_window_that_it_stores():
    model = ModelLimits(InputSpec(window=8), 768, is_trained=True)
    assert make_plan(videos(30, 2, occurrences=2), model, InputOptions()).window.value == 8
