"""Under a published name, a small model of that class is shown and asked what the real one is."""

import functools
import json

import helpers
import pytest
from named_models import (
    TIMELENS2_PROMPT,
    TIMELENS_7B_PROMPT,
    TIMELENS_PROMPT,
    VIDEO_ORA_PROMPT,
    copy_as_published,
)

from video_opd import evaluate
from video_opd.config.model import ModelOptions
from video_opd.config.profiles import all_profiles
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

pytestmark = pytest.mark.slow

CLASS_AND_PROMPT = {
    "TimeLens-8B": ("qwen3_vl", TIMELENS_PROMPT),
    "TimeLens-7B": ("qwen2_5_vl", TIMELENS_7B_PROMPT),
    "TimeLens2-2B": ("qwen3_vl", TIMELENS2_PROMPT),
    "TimeLens2-4B": ("qwen3_vl", TIMELENS2_PROMPT),
    "TimeLens2-8B": ("qwen3_vl", TIMELENS2_PROMPT),
    "Video-ORA-4B": ("qwen3_5", VIDEO_ORA_PROMPT),
    "Video-ORA-9B": ("qwen3_5", VIDEO_ORA_PROMPT),
}
HD = (1280, 720)


@pytest.fixture(scope="module")
def published(random_model, tmp_path_factory):
    """Return a function that gives the folder of a small model with a published name."""
    downloads = tmp_path_factory.mktemp("downloads")

    @functools.cache
    def published(name):
        family, _ = CLASS_AND_PROMPT[name]
        return copy_as_published(random_model(family), downloads / name)

    return published


def open_files(folder, **flags):
    return ModelFiles(str(folder), ModelOptions.from_flat(**flags))


def whole_prompt(model, video_prefix, query):
    """Return the text of all the tokens that a model reads before it answers."""
    tokens = video_prefix.inputs["input_ids"][0].tolist() + model.prompt_builder.question(query)
    return model.files.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", [profile.name.split("/")[1] for profile in all_profiles()])
def test_a_model_gets_its_own_prompt_to_the_letter(name, published):
    files = open_files(published(name))
    _, prompt = CLASS_AND_PROMPT[name]

    question = files.tokenizer.decode(files.prompt_builder.question("A door opens."))

    asked = prompt.replace("{query}", "A door opens")
    assert question == f"{asked}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "flags", "seconds", "frames", "frame_tokens"),
    [
        # TimeLens's own code gives 91 and 66 tokens on these two.
        ("TimeLens-8B", {}, 150, 300, 91),
        ("TimeLens-8B", {}, 380, 434, 66),
        ("TimeLens-7B", {}, 150, 300, 91),
        ("TimeLens-7B", {}, 380, 434, 66),
        ("TimeLens2-4B", {}, 150, 300, 104),
        ("TimeLens2-4B", {}, 1000, 512, 60),
        ("TimeLens2-4B", {"sets": False}, 30, 120, 390),
        # 390 tokens are the most under 409,600 pixels.
        ("Video-ORA-4B", {}, 30, 120, 390),
        ("Video-ORA-4B", {}, 1000, 2048, 112),
        # A smaller budget takes fewer frames, and not smaller ones.
        ("TimeLens-8B", {"video_tokens": 4096}, 380, 124, 66),
        ("Video-ORA-4B", {"video_tokens": 8192}, 1000, 130, 112),
    ],
)
def test_a_model_gets_its_own_frames(name, flags, seconds, frames, frame_tokens, published):
    prompt_builder = open_files(published(name), **flags).prompt_builder

    plan = prompt_builder.plan(seconds, HD)

    assert (len(plan.times), prompt_builder.geometry.frame_tokens(plan)) == (frames, frame_tokens)


@pytest.mark.parametrize(
    ("name", "frames", "side"), [("TimeLens-8B", 4, 256), ("Video-ORA-4B", 8, 64)]
)
def test_only_a_model_with_a_minimum_has_small_frames_enlarged(
    name, frames, side, published, load, prefix, tmp_path
):
    (model,) = load(published(name), engine="plain")

    video_prefix = prefix(model, helpers.steady(tmp_path / "a.mp4", 2, 8, size=(64, 64)))

    assert video_prefix.frames.shape == (frames // 2, 2, side, side, 3)


def test_frames_under_a_models_minimum_are_warned_of_once(published, caplog):
    prompt_builder = open_files(published("TimeLens-8B"), min_frame_tokens=16).prompt_builder

    prompt_builder.plan(384, HD)
    prompt_builder.plan(384, HD)

    assert caplog.text.count("needs at least 64 tokens a frame, and gets 60") == 1


# System prompts


def test_a_system_prompt_comes_before_the_video(demo, load, prefix):
    (model,) = load(demo.student, system_prompt="Be brief.")

    text = whole_prompt(model, prefix(model, demo.video), "x")

    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")


def test_a_template_that_drops_the_system_prompt_is_refused(demo, copy):
    template = copy(demo.student) / "chat_template.jinja"
    template.write_text(template.read_text().replace("in messages", "in messages[-1:]"))

    with pytest.raises(UserError, match="drops a system prompt"):
        _ = open_files(template.parent, system_prompt="Be brief.").prompt_builder


# Commands

QUICK = {"confidence": "none", "max_new_tokens": 2, "engine": "plain"}


def test_ground_prints_the_profile_and_the_licence_once(published, demo, cli):
    flags = helpers.flags(model=published("TimeLens2-4B"), **QUICK)

    done = cli("ground", demo.video, "red", *flags)

    assert done.err.count("profile of MCG-NJU/TimeLens2-4B") == 1
    assert done.err.count("academic use only") == 1


def test_a_licence_that_allows_commercial_use_is_not_printed(published, demo, cli):
    flags = helpers.flags(model=published("Video-ORA-4B"), **QUICK)

    assert "licence" not in cli("ground", demo.video, "red", *flags).err


def test_an_evaluation_resumes_with_its_profile_under_another_name(published, demo, tmp_path):
    model = copy_as_published(published("TimeLens2-4B"), tmp_path / "TimeLens2-4B")
    first = evaluate(model, demo.one, out=tmp_path / "scores", **QUICK)

    second = evaluate(
        model.rename(tmp_path / "renamed"), demo.one, out=tmp_path / "scores", **QUICK
    )

    assert first["protocol"]["profile"] == "MCG-NJU/TimeLens2-4B"
    assert second["protocol"]["prompt"] == TIMELENS2_PROMPT


def test_an_evaluation_of_a_release_without_profiles_keeps_its_inputs(published, demo, tmp_path):
    model = copy_as_published(published("TimeLens2-4B"), tmp_path / "unknown")
    out = tmp_path / "scores"
    evaluate(model, demo.one, out=out, **QUICK)
    helpers.edit_json(out / "protocol.json", format_version=1, answers_as_in="0.1.0")
    (out / ".eval.checksums").unlink()  # which that release did not write

    evaluate(model.rename(tmp_path / "TimeLens2-4B"), demo.one, out=out, **QUICK)

    protocol = json.loads((out / "protocol.json").read_text())
    assert (protocol["prompt"], protocol["video_tokens"]) == (TIMELENS_PROMPT, 8192)


def test_an_evaluation_is_not_resumed_without_its_system_prompt(demo, tmp_path):
    evaluate(demo.student, demo.one, out=tmp_path, system_prompt="Be brief.", **QUICK)

    with pytest.raises(UserError, match="differs in system_prompt"):
        evaluate(demo.student, demo.one, out=tmp_path, **QUICK)
