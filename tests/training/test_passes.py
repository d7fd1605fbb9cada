"""Each video is decoded once and read once by each model, however many answers it gets."""

from collections import Counter

import pytest

from video_opd import evaluate, select, train
from video_opd.engine.attention import PrefixPass
from video_opd.engine.language import LanguageModel
from video_opd.models.families import family_of
from video_opd.models.files import ModelFiles
from video_opd.video.container import Container

FAMILIES = ["qwen3_vl", "smolvlm"]
SHORT_ANSWERS = {"prompt": "{query}", "max_new_tokens": 3}


@pytest.fixture
def counts(monkeypatch):
    """Return a counter of decodes, and of each model's passes over pixels and over video tokens."""
    counts = Counter()
    name_of_decoder = {}
    load_weights = ModelFiles.load_weights
    run = LanguageModel.run
    frames_at = Container.frames_at

    def load_counted_weights(files, *arguments, **keywords):
        network = load_weights(files, *arguments, **keywords)
        vision_tower = family_of(files.config).vision(network)[0]
        vision_tower.register_forward_hook(lambda *_: counts.update([("vision", files.name)]))
        name_of_decoder[network.get_decoder()] = files.name
        return network

    def counted_run(model, hidden, positions, attention, *arguments, **keywords):
        # Several videos may share a pass, and only one over a video records keys and values.
        for part in getattr(attention, "_attentions", [attention]):
            if isinstance(part, PrefixPass):
                counts["prefix", name_of_decoder[model._decoder]] += 1
        return run(model, hidden, positions, attention, *arguments, **keywords)

    def counted_frames_at(*arguments, **keywords):
        counts["decode"] += 1
        return frames_at(*arguments, **keywords)

    monkeypatch.setattr(ModelFiles, "load_weights", load_counted_weights)
    monkeypatch.setattr(LanguageModel, "run", counted_run)
    monkeypatch.setattr(Container, "frames_at", counted_frames_at)
    return counts


def once_for_each_of_four_videos(*models):
    expected = {"decode": 4}
    for model in models:
        expected["vision", str(model)] = 4
        expected["prefix", str(model)] = 4
    return expected


@pytest.mark.parametrize("rollouts", [1, 20])
@pytest.mark.parametrize("family", FAMILIES)
def test_distillation_pays_once(family, rollouts, random_model, demo, counts, tmp_path):
    student = random_model(family)
    teacher = random_model(family, 1)
    job = {"student": student, "teacher": teacher, "data": demo.test, "out": tmp_path / "run"}

    train(**job, **SHORT_ANSWERS, rollouts=rollouts, activation_checkpointing=True, workers=0)
    assert counts == once_for_each_of_four_videos(student, teacher)


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluation_pays_once(family, random_model, demo, counts):
    evaluate(random_model(family), demo.test, **SHORT_ANSWERS, workers=0)
    assert counts == once_for_each_of_four_videos(random_model(family))


def test_selection_pays_once_and_reports_it(demo, counts, tmp_path):
    job = {"student": demo.student, "teacher": demo.teacher, "data": demo.test}
    report = select(**job, out=tmp_path / "chosen.jsonl", count=2, sampler="dsus", workers=0)

    assert counts == once_for_each_of_four_videos(demo.student, demo.teacher)
    assert report["student_passes"] == 4
    assert report["teacher_passes"] == 4


def test_grpo_pays_once(demo, counts, tmp_path):
    train(student=demo.student, method="grpo", data=demo.test, out=tmp_path / "run", workers=0)
    assert counts == once_for_each_of_four_videos(demo.student)
