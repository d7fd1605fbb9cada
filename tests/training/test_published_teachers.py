"""Training with published models: each keeps its own inputs, and its licence is passed on."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
import yaml
from named_models import (
    TIMELENS2_PROMPT,
    TIMELENS_PROMPT,
    VIDEO_ORA_ANSWER,
    VIDEO_ORA_PROMPT,
    copy_as_published,
)
from storage.projects import train_and_stop

from video_opd import dry_run, train

pytestmark = pytest.mark.slow

ACADEMIC = "The licence of MCG-NJU/TimeLens2-4B is unclear"
QUICK = {"steps": 1, "batch_size": 1, "max_new_tokens": 2, "engine": "plain"}


@pytest.fixture(autouse=True)
def downloads(demo, tmp_path, monkeypatch):
    """Enter a folder with two published models, and with one that has no inputs of its own."""
    monkeypatch.chdir(tmp_path)
    for name in ("TimeLens2-4B", "Video-ORA-9B", "general"):
        copy_as_published(demo.student, Path(name))


def resolved(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["resolved"]


def teachers_inputs(run="run"):
    (inputs,) = resolved(run)["teachers"].values()
    return inputs


def saved_spec(run="run"):
    return json.loads(Path(run, "model", "video_opd.json").read_text())


def card(run="run"):
    return Path(run, "model", "README.md").read_text()


# A teacher's inputs


def test_a_published_teacher_keeps_its_inputs_beside_a_student_with_others(demo, pair):
    models = pair(demo.student, "Video-ORA-9B", prompt="{query}?", system_prompt="Be brief.")

    spec = models.teacher.prompt_builder.spec
    assert (spec.prompt, spec.system_prompt, spec.fps) == (VIDEO_ORA_PROMPT, "", 4)


def test_a_trained_teacher_keeps_its_prompt_too(demo, pair):
    models = pair(demo.student, str(demo.teacher), prompt="{query}?")

    assert models.teacher.prompt_builder.spec.prompt == "When is {query} shown?"


def test_an_average_of_the_student_follows_the_students_prompt(demo, pair):
    models = pair(demo.student, str(demo.student), prompt="{query}?", teacher_average=0.1)

    assert models.teacher.prompt_builder.spec.prompt == "{query}?"


def test_any_other_teacher_is_asked_as_the_student_is(demo, pair):
    models = pair(demo.student, "general", prompt="{query}?", system_prompt="Be brief.")

    spec = models.teacher.prompt_builder.spec
    assert (spec.prompt, spec.system_prompt) == ("{query}?", "Be brief.")


def test_a_teachers_flags_override_its_profile_and_leave_the_student(demo, pair):
    flags = {"teacher_prompt": "{query}?", "teacher_system_prompt": "Be brief.", "teacher_fps": 1}
    models = pair(demo.student, "Video-ORA-9B", **flags)

    spec = models.teacher.prompt_builder.spec
    assert (spec.prompt, spec.system_prompt, spec.fps) == ("{query}?", "Be brief.", 1)
    assert models.student.prompt_builder.spec.system_prompt == ""


# A student's inputs


def test_a_general_student_takes_the_wording_of_a_teacher_that_scores_it(demo):
    train(student="general", teacher="Video-ORA-9B", data=demo.one, out="run", **QUICK)

    spec = saved_spec()
    assert (spec["prompt"], spec["answer_format"]) == (VIDEO_ORA_PROMPT, VIDEO_ORA_ANSWER)
    assert spec["strip_full_stop"]


def test_a_student_that_keeps_another_wording_is_warned_of(demo, caplog):
    dry_run(student=demo.student, teacher="Video-ORA-9B", data=demo.one)

    assert "will mark down the student's" in caplog.text


def test_every_span_of_a_teacher_that_answers_with_sets_counts(demo):
    assert dry_run(student="general", teacher="TimeLens2-4B", data=demo.one)["plan"]["sets"]


def test_a_fine_tuned_model_stores_its_profile_and_the_flags(demo):
    settings = {"method": "sft", "system_prompt": "Be brief.", **QUICK}
    train(student="TimeLens2-4B", data=demo.one, out="run", **settings)

    spec = saved_spec()
    assert (spec["prompt"], spec["video_tokens"]) == (TIMELENS2_PROMPT, 16384)
    assert spec["system_prompt"] == "Be brief."
    assert "system\\nBe brief." in card()
    assert ACADEMIC in card()


# Licences


def test_a_teachers_licence_is_printed_once_and_reaches_the_students_own_students(demo, cli):
    job = {"student": "general", "data": demo.one, **QUICK}

    done = cli("train", *helpers.flags(teacher="TimeLens2-4B", out="run", **job))
    train(teacher="run", out="second", **job)

    assert done.err.count(ACADEMIC) == 1
    assert card("run").count(ACADEMIC) == 1
    assert card("second").count(ACADEMIC) == 1
    assert 'license: "other"' in card("second")


def test_a_run_that_continues_with_another_teacher_keeps_the_firsts_licence(demo):
    train(student="general", teacher="TimeLens2-4B", data=demo.one, out="run", **QUICK)

    train(continue_from="run", teacher="general", data=demo.one, steps=1, out="second")

    assert ACADEMIC in card("second")


def test_labels_that_a_model_wrote_pass_on_its_licence(demo):
    row = {"video": str(demo.video), "query": "x", "start": 1, "end": 2}
    data = helpers.write_rows(Path("a.jsonl"), [row | {"labelled_by": "model:TimeLens2-4B"}])

    train(student="general", method="sft", data=data, out="run", **QUICK)

    assert ACADEMIC in card()


def test_a_model_of_unrestricted_ones_has_no_licence_in_its_card(demo):
    train(student="Video-ORA-9B", method="sft", data=demo.one, out="run", **QUICK)

    assert "licen" not in card().lower()


# Resuming


def test_a_run_resumes_with_its_inputs_after_its_models_were_renamed(demo):
    job = {"student": "general", "data": demo.one, "out": "run", **QUICK, "steps": 2}
    train_and_stop(after_step=1, teacher="Video-ORA-9B", **job)
    first = teachers_inputs()

    train(teacher=Path("Video-ORA-9B").rename("renamed"), **job)

    assert teachers_inputs() == first
    assert saved_spec()["prompt"] == VIDEO_ORA_PROMPT


def store_as_before_profiles(run, **changes):
    """Rewrite a run's config.yaml as the release before profiles wrote it."""
    path = Path(run, "config.yaml")
    settings = yaml.safe_load(path.read_text()) | {"format_version": 1, **changes}
    del settings["resolved"]["provenance"]
    for name in ("system_prompt", "strip_full_stop", "teacher_prompt", "teacher_system_prompt"):
        del settings[name]
    path.write_text(yaml.safe_dump(settings))


def test_a_run_from_before_profiles_resumes_without_them_and_under_the_licence(demo):
    job = {"data": demo.one, "out": "run", **QUICK, "steps": 2}
    train_and_stop(after_step=1, student="general", teacher="general", **job)
    store_as_before_profiles("run")

    train(student="Video-ORA-9B", teacher="TimeLens2-4B", **job)

    for inputs in (saved_spec(), teachers_inputs()):
        assert (inputs["prompt"], inputs["video_tokens"]) == (TIMELENS_PROMPT, 8192)
    assert ACADEMIC in card()


def test_a_run_from_before_teacher_prompts_still_gives_its_prompt_to_the_teacher(demo):
    teacher = shutil.copytree(demo.teacher, "trained")
    job = {"student": demo.student, "teacher": teacher, "data": demo.one, "out": "run"}
    job |= {**QUICK, "steps": 2, "prompt": "{query}?"}
    train_and_stop(after_step=1, teacher_prompt="{query}?", **job)
    store_as_before_profiles("run")

    train(**job)

    assert teachers_inputs()["prompt"] == "{query}?"
