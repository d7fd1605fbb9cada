"""A trained model in stock transformers."""

import re

import helpers
import pytest
import torch
import transformers as hf
from transformers.video_utils import load_video

from video_opd import Grounder, load_samples, parse_spans, train
from video_opd.data.samples import Sample

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm", "qwen3_5", "llava_onevision"]


def trained(student, demo, out, **settings):
    return train(
        student=student,
        method="sft",
        data=demo.one,
        out=out,
        steps=1,
        learning_rate=1e-9,
        **settings,
    )["model"]


def run_snippet(model, video, query, capsys):
    """Returns what it prints, and its variables."""
    with open(f"{model}/README.md") as card:  # noqa: PTH123
        (code,) = re.findall(r"```python\n(.*?)\n```", card.read(), re.DOTALL)
    assert "video_opd" not in code
    code, names = (
        code.replace(
            '"THIS_FOLDER", "video.mp4", "a door opens"', repr((model, str(video), query))
        ),
        {},
    )
    capsys.readouterr()
    exec(code, names)
    return capsys.readouterr().out.removesuffix("\n"), names


def smooth(index, size):
    """So that two libraries' bicubic scalings agree."""
    return (
        torch.tensor([7 * index % 256, 90, 255 - 3 * index % 256], dtype=torch.uint8)
        .expand(size[1], size[0], 3)
        .numpy()
        .copy()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cards_snippet_gives_our_prompt_and_our_answers(
    family, random_model, demo, tmp_path, capsys
):
    settings = {
        "fps": 1.5,
        "video_tokens": 120,
        "max_frames": 9,
        "max_new_tokens": 5,
        "prompt": "Find '{query}'\n```",
    }
    settings |= {"qwen3_vl": {"min_frame_tokens": 30}, "qwen3_5": {"legacy_inputs": True}}.get(
        family, {}
    )
    model = trained(random_model(family), demo, tmp_path / "run", **settings)
    grounder = Grounder(model, window=0)
    for name, seconds, rate, size in [
        ("wide", 4.4, 25, (320, 180)),
        ("long", 20, 3, (90, 160)),
        ("short", 1, 2, (64, 64)),
    ]:
        video = helpers.steady(tmp_path / f"{name}.mp4", seconds, rate, size=size, draw=smooth)
        answer, names = run_snippet(model, video, "a door", capsys)
        student = grounder._models.student
        ours = grounder._models.load([Sample("", "", path=video)]).prefixes[student].inputs
        assert names["inputs"]["input_ids"][0].tolist() == ours["input_ids"][
            0
        ].tolist() + student.prompt_builder.question("a door")
        for key in (
            key for key in ours if key.startswith(("pixel_values", "second_per", "video_grid"))
        ):
            torch.testing.assert_close(
                names["inputs"][key],
                torch.as_tensor(ours[key]),
                atol=0.06,
                rtol=0,
                check_dtype=False,
            )
        assert answer == grounder.ground(video, "a door")[0].answer, name


def test_the_demos_teacher_answers_outside_as_it_does_inside(demo, tmp_path, capsys):
    model, samples = trained(demo.teacher, demo, tmp_path), load_samples(demo.test)[::3]
    inside = [Grounder(model).ground(sample.path, sample.query)[0].answer for sample in samples]
    assert [
        run_snippet(model, sample.path, sample.query, capsys)[0] for sample in samples
    ] == inside
    assert (
        sum(sample.iou(parse_spans(answer)) for sample, answer in zip(samples, inside, strict=True))
        > 5
    )


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_the_saved_processor_has_the_trainings_rate_and_sizes(family, random_model, demo, tmp_path):
    model = trained(
        random_model(family), demo, tmp_path / "run", fps=0.5, video_tokens=64, max_frame_tokens=36
    )
    videos, grounder = hf.AutoProcessor.from_pretrained(model).video_processor, Grounder(model)
    for seconds, side in [(8, 64), (16, 640), (8, 640)]:
        path = helpers.steady(
            tmp_path / f"{seconds}-{side}.mp4", seconds, 2, size=(side, side), draw=smooth
        )
        frames, metadata = load_video(str(path), backend="pyav")
        theirs = videos([frames], video_metadata=[metadata], return_tensors="pt")
        (ours,) = grounder._models.load([Sample("", "", path=path)]).prefixes.values()
        (key,) = (key for key in theirs if key.startswith("pixel_values"))
        assert theirs[key].shape == ours.inputs[key].shape


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_a_frame_size_is_stored_and_gives_the_same_answer_outside(
    family, random_model, demo, tmp_path, capsys
):
    settings = {"frame_size": 96, "fps": 4, "max_new_tokens": 5}
    model = trained(random_model(family), demo, tmp_path / "run", **settings)
    video = helpers.steady(tmp_path / "wide.mp4", 1.5, 20, size=(320, 180), draw=smooth)
    answer, names = run_snippet(model, video, "a door", capsys)

    grounder = Grounder(model)
    student = grounder._models.student
    prefix = (
        grounder._models.load([Sample("", "", path=video)])
        .prefixes[student]
        .inputs["input_ids"][0]
        .tolist()
    )
    assert student.prompt_builder.spec.frame_size == 96
    assert names["inputs"]["input_ids"][0].tolist() == prefix + student.prompt_builder.question(
        "a door"
    )
    assert answer == grounder.ground(video, "a door")[0].answer
