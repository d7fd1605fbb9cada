"""A model that we trained keeps its inputs and its licences when it is named by the hub."""

import pytest

from video_opd.config.inputs import InputOptions
from video_opd.config.profiles import restrictions_of, teacher_specs
from video_opd.config.teachers import TeacherOptions
from video_opd.storage.schemas import INPUT_SPEC

NAME = "someone/searcher"
COMMIT = "0" * 40

pytestmark = pytest.mark.slow  # they import transformers


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Stand in for the hub, and return the function that puts the model's file into its cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--searcher"

    def download(_name, file_name):
        stored = {"sets": True, "restrictions": ["academic use only"]}
        INPUT_SPEC.write(repository / "snapshots" / COMMIT / file_name, stored)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)

    monkeypatch.setattr("transformers.utils.cached_file", download)
    return download


def test_the_plan_knows_that_such_a_teacher_answers_with_sets(download):
    (spec,) = teacher_specs(TeacherOptions(teacher=NAME), InputOptions())
    assert spec.sets


def test_its_licences_pass_on_once_it_has_been_downloaded(download):
    download(NAME, "video_opd.json")
    assert restrictions_of(NAME) == ["academic use only"]
