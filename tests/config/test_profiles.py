"""Which names select a profile, and what a profile comes to under the user's flags."""

import pytest
from named_models import TIMELENS2_PROMPT, TIMELENS_7B_PROMPT, TIMELENS_PROMPT, VIDEO_ORA_PROMPT

from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.config.profiles import all_profiles, find_profile
from video_opd.grounding.prompts import SETS_PROMPT, is_readable, write_answer
from video_opd.grounding.spans import Span
from video_opd.inference.predictor import search_window
from video_opd.storage.model_folder import SPEC_FILE, short_name
from video_opd.utils.errors import UserError

TIMELENS = "TencentARC/TimeLens-8B"
SNAPSHOT = "hub/models--TencentARC--TimeLens-8B/snapshots/0a1b2c"


def spec_of(name, **flags):
    return find_profile(name).spec(InputOptions(**flags))


# Names


@pytest.mark.parametrize(
    "name",
    [
        TIMELENS,
        "tencentarc/TIMELENS-8b",
        "/models/TimeLens-8B/",
        "~/TencentARC--TimeLens-8B",
        "models/TencentARC_TimeLens-8B",
        SNAPSHOT,
    ],
)
def test_a_hub_name_or_a_download_of_it_selects_the_profile(name):
    assert find_profile(name).name == TIMELENS


@pytest.mark.parametrize(
    "name", ["Qwen/Qwen3.5-4B", "my-TimeLens-8B", "TimeLens-80B", "TimeLens-8B/other-model"]
)
def test_another_name_selects_none(name):
    assert not find_profile(name)


@pytest.mark.parametrize(("link", "target"), [("TimeLens-8B", "a"), ("a", "TimeLens-8B")])
def test_either_name_of_a_link_selects_the_profile(link, target, tmp_path):
    (tmp_path / target).mkdir()
    (tmp_path / link).symlink_to(target)

    assert find_profile(str(tmp_path / link)).name == TIMELENS


def test_a_run_that_is_named_after_a_published_model_has_no_profile(tmp_path):
    model = tmp_path / "TimeLens-8B" / "model"
    model.mkdir(parents=True)
    (model / SPEC_FILE).write_text("{}")

    assert not find_profile(str(model.parent))


def test_a_snapshot_goes_by_its_hub_name_in_labels_and_cards(tmp_path):
    (tmp_path / SNAPSHOT).mkdir(parents=True)

    assert short_name(str(tmp_path / SNAPSHOT)) == TIMELENS


# Prompts and answers


@pytest.mark.parametrize("sets", [False, True])
@pytest.mark.parametrize("profile", all_profiles(), ids=lambda profile: profile.name)
def test_a_profiles_answers_are_parsed_back(profile, sets):
    assert is_readable(profile.spec(InputOptions(sets=sets)).answer_format, sets=sets)


def test_timelens2_answers_with_a_json_array_of_every_span():
    spec = spec_of("TimeLens2-4B")
    spans = [Span(0, 3.5), Span(10, 12)]

    assert spec.sets
    assert write_answer(spec.answer_format, spans) == "[[0.0, 3.5], [10.0, 12.0]]"


@pytest.mark.parametrize(
    ("name", "sets", "prompt"),
    [
        ("TimeLens-8B", True, SETS_PROMPT),
        ("TimeLens-7B", True, TIMELENS_7B_PROMPT.replace(TIMELENS_PROMPT, SETS_PROMPT)),
        ("TimeLens2-8B", True, TIMELENS2_PROMPT),
        ("TimeLens2-8B", False, TIMELENS_PROMPT),
        ("Video-ORA-4B", True, VIDEO_ORA_PROMPT),
    ],
)
def test_sets_choose_among_a_models_prompts(name, sets, prompt):
    assert spec_of(name, sets=sets).prompt == prompt


@pytest.mark.parametrize(
    "flags",
    [
        {"prompt": "When is {query}?"},
        {"system_prompt": "Be brief."},
        {"answer_format": "{start}-{end}"},
        {"strip_full_stop": False},
        {"fps": 1},
        {"video_tokens": 4096, "max_frames": 1000},
        {"window": 0},
    ],
)
def test_a_flag_overrides_the_profile(flags):
    assert flags.items() <= spec_of("Video-ORA-4B", **flags).to_flat().items()


def test_another_prompt_does_not_inherit_the_stripping_of_full_stops():
    assert spec_of("Video-ORA-4B", prompt="{query}").strip_full_stop is None


def test_another_window_does_not_inherit_the_stride():
    stored = InputSpec(window=2, window_stride=0.5)

    assert stored.overridden_by(InputOptions(window=2)).window_stride == 0.5
    assert stored.overridden_by(InputOptions(window=16)).window_stride == 0


def test_a_search_setting_is_no_part_of_the_cache_key_for_one_pass():
    spec = InputSpec(window_stride=0.5, single_span=True)

    assert spec.cache_settings() == InputSpec().cache_settings()
    assert spec.all_settings() != InputSpec().all_settings()


def test_a_system_prompt_has_no_place_for_the_query():
    with pytest.raises(UserError, match="all queries share"):
        InputOptions(system_prompt="Find {query}.")


@pytest.mark.parametrize(
    "flags", [{"prompt": "{query}?"}, {"system_prompt": "Be brief."}, {"strip_full_stop": False}]
)
def test_the_cache_key_changes_with_what_is_asked(flags):
    assert spec_of(TIMELENS, **flags).cache_settings() != spec_of(TIMELENS).cache_settings()


# Windows


@pytest.mark.parametrize(
    ("name", "flags", "seconds", "window"),
    [
        (TIMELENS, {}, 150, 0),
        (TIMELENS, {}, 380, 224),
        (TIMELENS, {"video_tokens": 4096}, 150, 64),
        (TIMELENS, {"video_tokens": 4096, "min_frame_tokens": 16}, 150, 0),
        ("TimeLens2-4B", {}, 3600, 256),
        ("Video-ORA-9B", {}, 500, 0),
        ("Video-ORA-9B", {"video_tokens": 8192, "fps": 2}, 150, 65),
    ],
)
def test_a_video_that_the_budget_does_not_hold_is_searched(name, flags, seconds, window):
    assert search_window(spec_of(name, **flags), seconds) == window
