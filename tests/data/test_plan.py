"""The window, the frame rate and the form of the answers follow from the data."""

from dataclasses import replace
from random import Random

import helpers
import pytest

from video_opd import check, split
from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.data.plan import ModelLimits, make_plan
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span

DEFAULT_MODEL = ModelLimits.default()


def videos(seconds, event_seconds, occurrences=1):
    """Return a sample for each of three videos, whose events are as far apart as they are long."""
    spans = []
    for index in range(occurrences):
        spans.append(Span(2 * index * event_seconds, (2 * index + 1) * event_seconds))

    samples = []
    for name in ("0.mp4", "1.mp4", "2.mp4"):
        samples.append(Sample(name, "a door opens", tuple(spans), duration=seconds))
    return samples


def planned_settings(samples, model=DEFAULT_MODEL, **overrides):
    """Return the settings that the plan changes, when the user has given these overrides."""
    options = InputOptions(**overrides)
    model = replace(model, spec=model.spec.overridden_by(options))
    return make_plan(samples, model, options).settings()


def test_short_videos_with_one_span_change_nothing():
    assert planned_settings(videos(30, 5)) == {}


def test_hour_long_videos_with_short_events_get_short_windows_and_sets():
    assert planned_settings(videos(3600, 3)) == {"window": 8.0, "sets": True}


def test_longer_events_get_longer_windows():
    assert planned_settings(videos(3600, 30))["window"] == 64


def test_a_video_that_one_event_fills_stays_whole():
    assert planned_settings(videos(200, 60)) == {}


def test_one_very_long_video_among_short_ones_brings_windows():
    long_video = Sample("long.mp4", "x", (Span(1, 4),), duration=7200)

    assert planned_settings([*videos(30, 3), long_video])["window"] == 8


def test_events_under_a_second_raise_the_frame_rate():
    assert planned_settings(videos(8, 0.8)) == {"fps": 4.0}


def test_a_trained_model_keeps_its_rate_while_every_event_gets_a_frame():
    trained_model = replace(DEFAULT_MODEL, is_trained=True)

    assert planned_settings(videos(8, 0.8), trained_model) == {}


def test_a_model_that_searches_keeps_its_window():
    searcher = ModelLimits(InputSpec(sets=True, window=20), max_frames=768, is_trained=True)

    plan = make_plan(videos(3600, 3), searcher, InputOptions())

    assert plan.window.value == 20


def test_a_model_that_learns_sets_is_cut_to_the_window_that_it_stores():
    model = ModelLimits(InputSpec(window=8), max_frames=768, is_trained=True)

    plan = make_plan(videos(30, 2, occurrences=2), model, InputOptions())

    assert plan.window.value == 8


def test_a_repeated_query_brings_sets():
    assert planned_settings(videos(30, 2, occurrences=2)) == {"sets": True}


def test_a_row_that_says_none_brings_sets():
    absent = Sample("0.mp4", "a dog barks", absent=True)

    assert planned_settings([*videos(30, 2), absent]) == {"sets": True}


def test_a_published_sets_several_spans_bring_sets_too():
    published = [replace(sample, published=True) for sample in videos(30, 2, occurrences=2)]

    assert planned_settings(published) == {"sets": True}


@pytest.mark.parametrize(
    ("name", "value"), [("window", 0), ("window", 60), ("fps", 1), ("sets", False)]
)
def test_a_flag_overrides_its_choice(name, value):
    samples = videos(3600, 0.5, occurrences=2)

    assert name in planned_settings(samples)
    assert name not in planned_settings(samples, **{name: value})


def test_a_model_that_rounds_times_gets_finer_ones_above_one_frame_a_second():
    model = replace(DEFAULT_MODEL, rounds_times=True)

    assert planned_settings(videos(8, 3), model) == {"subsecond_times": True}


def test_a_model_that_rounds_times_keeps_them_at_one_frame_a_second():
    model = replace(DEFAULT_MODEL, rounds_times=True)

    assert planned_settings(videos(8, 3), model, fps=1) == {}


@pytest.mark.parametrize("seed", range(40))
def test_a_planned_window_is_seen_at_the_planned_rate(seed):
    rng = Random(seed)
    model = ModelLimits(InputSpec(), max_frames=rng.choice([16, 128, 768]))
    samples = videos(seconds=rng.uniform(500, 20_000), event_seconds=10 ** rng.uniform(-1, 1.5))

    plan = make_plan(samples, model, InputOptions())

    frame_count = plan.window.value * plan.fps.value
    assert 0 < frame_count <= model.max_frames


def test_check_prints_the_plan_from_the_labels_alone(cli, tmp_path):
    rows = [
        {"video": "a.mp4", "query": "x", "start": 100, "end": 103},
        {"video": "a.mp4", "query": "x", "start": 3000, "end": 3003},
    ]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)

    assert "windows of 8 s" in cli("check", data).out


def test_check_plans_from_the_videos_lengths(tmp_path):
    helpers.steady(tmp_path / "a.mp4", seconds=200, rate=1)
    row = {"video": "a.mp4", "query": "x", "start": 1, "end": 4}
    data = helpers.write_rows(tmp_path / "a.jsonl", [row])

    assert check(data, tmp_path)["plan"]["window"] == 8


def test_a_published_sets_rows_stay_apart_after_a_split(tmp_path):
    lines = []
    for video in range(5):
        lines.append(f"V{video} 1 3##a door opens\n")
        lines.append(f"V{video} 5 7##a door opens\n")
    charades = tmp_path / "charades.txt"
    charades.write_text("".join(lines))

    split(charades, tmp_path / "parts", val=0.2, test=0.2)

    train = tmp_path / "parts" / "train.jsonl"
    assert check(train)["samples"] == len(helpers.read_rows(train))


# Published models

SMALL_BUDGET = InputSpec(max_frames=128, window=64)  # as TimeLens's profile is at 4,096 tokens


def test_a_published_student_gets_the_longest_windows_that_its_budget_holds():
    model = ModelLimits(InputSpec(), max_frames=128, is_trained=True, has_profile=True)

    assert planned_settings(videos(100, 30), model) == {"window": 64, "sets": True}


def test_so_does_the_student_of_a_published_teacher():
    plan = make_plan(videos(100, 30), DEFAULT_MODEL, InputOptions(), [SMALL_BUDGET])

    assert plan.settings() == {"window": 64, "sets": True}


def test_no_window_is_longer_than_a_published_teachers_budget_holds():
    plan = make_plan(videos(3600, 100), DEFAULT_MODEL, InputOptions(), [SMALL_BUDGET])

    assert plan.window.value == 64


def test_the_budget_gives_no_windows_to_a_student_that_must_name_a_span():
    plan = make_plan(videos(100, 30), DEFAULT_MODEL, InputOptions(sets=False), [SMALL_BUDGET])

    assert plan.settings() == {}
