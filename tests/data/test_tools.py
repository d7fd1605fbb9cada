"""The exports of labelling tools, and other people's files, are known by their content."""

import helpers
import pytest
from exported_files import (
    BORIS_HEADER,
    DOOR,
    ELAN,
    EXPORTED_FILES,
    TIMELINE_REGION,
    label_studio_export,
    load_labels,
    save,
)

from video_opd import check, load_samples
from video_opd.utils.errors import UserError

JSON_LISTS = [name for name, file in EXPORTED_FILES.items() if isinstance(file.content, list)]


@pytest.mark.parametrize("name", EXPORTED_FILES)
def test_a_file_is_known_by_its_content(name, tmp_path):
    file = EXPORTED_FILES[name]
    path = save(tmp_path, file.content)

    assert check(path)["format"] == file.format
    assert load_labels(path) == file.samples


@pytest.mark.parametrize("name", JSON_LISTS)
def test_a_list_of_records_may_come_as_json_lines(name, tmp_path):
    file = EXPORTED_FILES[name]
    path = helpers.write_rows(tmp_path / "a.txt", file.content * 2)

    assert load_labels(path) == file.samples * 2


def test_label_studios_frames_need_a_rate(tmp_path):
    path = save(tmp_path, label_studio_export({"value": TIMELINE_REGION}))

    with pytest.raises(UserError, match="--columns fps=RATE"):
        load_samples(path)


def test_label_studios_rate_may_come_from_the_flag(tmp_path):
    path = save(tmp_path, label_studio_export({"value": TIMELINE_REGION}))

    assert load_labels(path, columns="fps=25") == [DOOR]


def test_a_point_event_of_boris_is_a_faulty_sample(tmp_path):
    path = save(tmp_path, f"{BORIS_HEADER}\n1\t\t25\then\tpecks\tPOINT\t2\t2\tNA\ta.mp4")

    (sample,) = load_samples(path)

    assert "point event" in sample.problem


def test_boris_events_that_are_not_aggregated_are_refused(tmp_path):
    path = save(tmp_path, "Time,Media file path,Subject,Behavior,Status\n2,a.mp4,hen,drinks,START")

    with pytest.raises(UserError, match="Export aggregated events"):
        load_samples(path)


def test_an_elan_tier_is_the_source(tmp_path):
    samples = load_samples(save(tmp_path, ELAN))

    assert [sample.source for sample in samples] == ["actions", "German"]


def test_an_elan_annotation_without_a_time_is_faulty_and_so_is_its_dependant(tmp_path):
    path = save(tmp_path, ELAN.replace(' TIME_VALUE="5500"', ""))

    annotation, dependant = load_samples(path)

    assert "not aligned" in annotation.problem
    assert "not aligned" in dependant.problem


def test_a_reversed_cue_is_named_with_the_line_of_its_times(tmp_path):
    cues = "1\n00:00:02,000 --> 00:00:06,000\nx\n\n2\n00:00:09,000 --> 00:00:08,000\ny\n"

    sound_cue, reversed_cue = load_samples(save(tmp_path, cues))

    assert sound_cue.line == 2
    assert reversed_cue.line == 6
    assert "not before its end" in reversed_cue.problem
