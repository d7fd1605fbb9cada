"""A trained model in stock transformers: its card's snippet, and its saved processor."""

import io
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import helpers
import numpy as np
import pytest
import torch
import transformers as hf
from transformers import video_utils

from video_opd import Grounder, load_samples, parse_spans, train
from video_opd.data.samples import Sample
from video_opd.inference.loaded_video import load_video

FAST_FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm", "qwen3_5"]
FAMILIES = [*FAST_FAMILIES, "llava_onevision"]
QUERY = "a door"


def train_briefly(student, demo, out, **settings):
    """Return the folder of a model that has been saved by a run, with its weights all but kept."""
    summary = train(
        student=student,
        method="sft",
        data=demo.one,
        out=out,
        steps=1,
        learning_rate=1e-9,
        **settings,
    )
    return summary["model"]


def read_snippet(model):
    card = Path(model, "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)\n```", card, re.DOTALL)
    return code


def run_snippet(model, video, query):
    """Run a card's snippet, and return the `answer` that it prints and the `inputs` it makes."""
    placeholders = '"THIS_FOLDER", "video.mp4", "a door opens"'
    code = read_snippet(model).replace(placeholders, repr((model, str(video), query)))

    variables = {}
    with redirect_stdout(io.StringIO()) as output:
        exec(code, variables)
    return SimpleNamespace(answer=output.getvalue().removesuffix("\n"), inputs=variables["inputs"])


def prefix_inputs(grounder, video):
    """Return the model's inputs up to the end of the video, as video-opd makes them."""
    loaded = load_video(grounder.models, [Sample("", "", path=video)])
    return loaded.prepared[grounder.models.student].inputs


def prompt_ids(grounder, inputs):
    """Return the tokens of video-opd's whole prompt for `QUERY`, given its prefix's inputs."""
    question = grounder.models.student.prompt_builder.question(QUERY)
    return inputs["input_ids"][0].tolist() + question


def flat_colour(index, size):
    """Return a frame of one colour, on which two libraries' bicubic scalings agree."""
    width, height = size
    colour = (7 * index % 256, 90, 255 - 3 * index % 256)
    return np.full((height, width, 3), colour, np.uint8)


# The card's snippet


@pytest.fixture(scope="module", params=FAMILIES)
def saved_model(request, random_model, demo, tmp_path_factory):
    """Return the folder of a model of each family, with a tight budget and an awkward prompt."""
    settings = {
        "fps": 1.5,
        "video_tokens": 120,
        "max_frames": 9,
        "max_new_tokens": 5,
        "prompt": "Find '{query}'\n```",
    }
    if request.param == "qwen3_vl":
        settings["min_frame_tokens"] = 30
    out = tmp_path_factory.mktemp("run")
    return train_briefly(random_model(request.param), demo, out, **settings)


@pytest.fixture(scope="module")
def grounder(saved_model):
    return Grounder(saved_model, window=0)


def test_the_snippet_needs_nothing_of_video_opd(saved_model):
    assert "video_opd" not in read_snippet(saved_model)


@pytest.mark.parametrize(
    ("seconds", "rate", "size"),
    [(4.4, 25, (320, 180)), (20, 3, (90, 160)), (1, 2, (64, 64))],
    ids=["wide", "long", "short"],
)
def test_the_snippet_gives_the_same_prompt_frames_and_answer(
    seconds, rate, size, saved_model, grounder, tmp_path
):
    video = helpers.steady(tmp_path / "a.mp4", seconds, rate, size=size, draw=flat_colour)
    inputs = prefix_inputs(grounder, video)

    snippet = run_snippet(saved_model, video, QUERY)

    assert snippet.inputs["input_ids"][0].tolist() == prompt_ids(grounder, inputs)
    for name, expected in inputs.items():
        if name.startswith(("pixel_values", "second_per", "video_grid")):
            torch.testing.assert_close(
                snippet.inputs[name], expected, atol=0.06, rtol=0, check_dtype=False
            )
    assert snippet.answer == grounder.ground(video, QUERY)[0].answer


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_the_snippet_follows_a_stored_frame_size(family, random_model, demo, tmp_path):
    settings = {"frame_size": 96, "fps": 4, "max_new_tokens": 5}
    model = train_briefly(random_model(family), demo, tmp_path / "run", **settings)
    grounder = Grounder(model)
    video = helpers.steady(tmp_path / "wide.mp4", 1.5, 20, size=(320, 180), draw=flat_colour)

    snippet = run_snippet(model, video, QUERY)

    assert grounder.models.student.prompt_builder.spec.frame_size == 96
    expected_ids = prompt_ids(grounder, prefix_inputs(grounder, video))
    assert snippet.inputs["input_ids"][0].tolist() == expected_ids
    assert snippet.answer == grounder.ground(video, QUERY)[0].answer


def test_the_demos_teacher_finds_the_same_events_through_its_snippet(demo, tmp_path):
    model = train_briefly(demo.teacher, demo, tmp_path)
    grounder = Grounder(model)

    total_iou = 0.0
    for sample in load_samples(demo.test)[::3]:  # 6 samples
        answer = run_snippet(model, sample.path, sample.query).answer
        assert answer == grounder.ground(sample.path, sample.query)[0].answer
        total_iou += sample.iou(parse_spans(answer))
    assert total_iou > 5


# The saved processor


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_the_saved_processor_has_the_trainings_rate_and_sizes(family, random_model, demo, tmp_path):
    settings = {"fps": 0.5, "video_tokens": 64, "max_frame_tokens": 36}
    model = train_briefly(random_model(family), demo, tmp_path / "run", **settings)
    video_processor = hf.AutoProcessor.from_pretrained(model).video_processor
    grounder = Grounder(model)

    for seconds, side in [(8, 64), (16, 640), (8, 640)]:
        path = tmp_path / f"{seconds}-{side}.mp4"
        video = helpers.steady(path, seconds, 2, size=(side, side), draw=flat_colour)
        frames, metadata = video_utils.load_video(str(video), backend="pyav")

        stock_inputs = video_processor([frames], video_metadata=[metadata], return_tensors="pt")

        (pixels,) = [name for name in stock_inputs if name.startswith("pixel_values")]
        assert stock_inputs[pixels].shape == prefix_inputs(grounder, video)[pixels].shape


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_model_to_publish_holds_no_path_query_or_videos_name(lora_rank, demo, tmp_path):
    folder = tmp_path / "secret-folder"
    student = shutil.copytree(demo.student, folder / "student")
    teacher = shutil.copytree(demo.teacher, folder / "teacher")
    data_files = {}
    for name, video in {"data": demo.video, "val_data": demo.other_video}.items():
        video_copy = shutil.copy(video, folder / f"secret-{name}.mp4")
        row = {"video": str(video_copy), "query": "a secret query", "start": 1, "end": 2}
        data_files[name] = helpers.write_rows(folder / f"{name}.jsonl", [row])
    run = folder / "run"

    train(student=student, teacher=teacher, **data_files, lora_rank=lora_rank, steps=1, out=run)

    # A step that did not beat the start is only a checkpoint, which has the files of a model.
    (checkpoint,) = (run / "checkpoints").iterdir()
    files = [*(run / "model").rglob("*.*"), *checkpoint.glob("*.*"), *checkpoint.glob("adapter/*")]
    assert any(file.name == "adapter_config.json" for file in files) == bool(lora_rank)
    assert [file for file in files if b"secret" in file.read_bytes()] == []
