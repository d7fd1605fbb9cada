"""What was written against a release keeps working, except for the changes that are named here."""

import pytest
from pydantic import TypeAdapter
from release import record
from release.releases import C135E01, RESULTS

from video_opd import TrainConfig

pytestmark = pytest.mark.slow

REMOVED_SETTING = "legacy_inputs"
REMOVED_FLAGS = {"--legacy-inputs", "--no-legacy-inputs"}

# Rows are joined by default, except in published sets. The changelog has the upgrade step.
CHANGED_DEFAULTS = {"join_rows": None}

# The attributes that the manual promises. A record also lists internal ones, which may change.
DOCUMENTED_ATTRIBUTES = {
    "grounding": {"query", "answer", "spans", "confidences", "status"},
    "sample": {"video", "query", "spans", "clip", "source", "absent", "line", "problem", "path"},
    "span": {"start", "end"},
    "video": {"frames", "times", "duration"},
}


@pytest.fixture(scope="module")
def current():
    with record.temporary_copy(C135E01) as workspace, record.enter(workspace):
        return record.interface()


@pytest.fixture(params=RESULTS)
def released(request):
    return RESULTS[request.param]["interface"]


def test_every_command_keeps_its_flags_but_the_removed_one(current, released):
    for command, flags in released["flags"].items():
        missing = set(flags) - set(current["flags"][command])
        assert missing == REMOVED_FLAGS.intersection(flags), command


def test_every_setting_is_an_attribute_of_the_config_but_the_removed_one(current, released):
    settings = released["defaults"].keys()
    missing = settings - set(current["attributes"]["TrainConfig"])
    assert missing == settings & {REMOVED_SETTING}


def test_every_setting_keeps_its_default(current, released):
    for name, default in released["defaults"].items():
        if name != REMOVED_SETTING:
            assert current["defaults"][name] == CHANGED_DEFAULTS.get(name, default), name


def test_every_setting_still_takes_its_choices(released):
    for name, choices in released["choices"].items():
        annotation = TrainConfig.model_fields[name].rebuild_annotation()
        assert TypeAdapter(list[annotation]).validate_python(choices) == choices


@pytest.mark.parametrize("kind", DOCUMENTED_ATTRIBUTES)
def test_every_documented_attribute_is_still_there(kind, current):
    assert DOCUMENTED_ATTRIBUTES[kind] <= set(current["attributes"][kind])


def test_every_function_can_be_called_as_before(current, released):
    for function, parameters in released["signatures"].items():
        current_parameters = current["signatures"][function]
        for position, (name, kind, default) in enumerate(parameters):
            if name in CHANGED_DEFAULTS:
                default = repr(CHANGED_DEFAULTS[name])

            if kind.startswith("POSITIONAL"):  # it keeps its place, and may become a keyword too
                allowed = ([name, kind, default], [name, "POSITIONAL_OR_KEYWORD", default])
                assert current_parameters[position] in allowed, function
            else:
                assert [name, kind, default] in current_parameters, function
