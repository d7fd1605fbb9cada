"""A hurried user's mistake gets a line that names it, and never a traceback or a wrong result."""

import json
from typing import get_args

import helpers
import pytest
from helpers import flags

from video_opd import Grounder, TrainConfig, read_video
from video_opd.utils.errors import UserError

# These would set the window's title, clear the screen, and reverse the text after them.
TERMINAL_COMMANDS = "\x1b]0;title\x07\x9b2J\u202e"
CONTROL_CHARACTERS = set("\x1b\x07\x9b\u202e")

BAD_QUERIES = [
    pytest.param("x" * 10_001, "the limit is 10,000", id="too long"),
    pytest.param("caf\udce9", "not valid UTF-8", id="not text"),
]


@pytest.fixture
def job(demo, tmp_path):
    """Return the settings of a distillation on one video."""
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.one,
        "out": tmp_path / "out",
    }


@pytest.fixture
def no_weights(monkeypatch):
    """Fail the test if any model's weights are loaded."""
    monkeypatch.setattr(
        "video_opd.models.files.ModelFiles.load_weights", lambda *_: pytest.fail("loaded weights")
    )


@pytest.mark.parametrize(
    ("command", "mistake", "message"),
    [
        ("train", ["--answer-format", "{start:.0f}{end:.0f}"], "'1234', which is not read back"),
        ("train", ["--answer-format", "{end} - {start}"], "not read back"),
        ("train", ["--answer-format", "frames {start} to {end}"], "not read back"),
        ("train", ["--val-data", ""], "An empty path"),
        ("train", ["--method", "mixed", "--teacher", ""], "--teacher is empty"),
        ("select", ["--videos", ""], "An empty path"),
        ("compare", ["--test-data", ""], "--test-data is empty"),
        ("train", ["--steps", 10**30], "less than or equal to 1000000000"),
        ("train", ["--lora-rank", 10**12], "less than or equal to 8192"),
        ("train", ["--prompt", "\udcff {query}"], "'prompt'"),
        ("train", ["--val-data", "\udcff"], "'val_data'"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(command, mistake, message, job, cli, no_weights):
    done = cli(command, *flags(**job), *mistake)

    assert done.code == 2
    assert message in done.err


def test_compare_refuses_questions_before_it_trains(job, demo, cli, tmp_path, no_weights):
    question = {"question": "Which?\nA. up\nB. down", "answer": "A. up"}
    test_data = helpers.write_rows(
        tmp_path / "questions.json", [{"test-0000": {"speed": [question]}}]
    )

    done = cli("compare", *flags(**job, val_data=demo.one, test_data=test_data, videos=demo.folder))

    assert "only eval takes" in done.err


@pytest.mark.parametrize(("query", "message"), BAD_QUERIES)
def test_ground_refuses_a_query_that_a_file_could_not_have(query, message, demo, cli, no_weights):
    assert message in cli("ground", demo.video, query, "--model", demo.student).err


@pytest.mark.parametrize(("query", "message"), BAD_QUERIES)
def test_a_grounder_refuses_a_query_that_a_file_could_not_have(query, message, demo):
    with pytest.raises(UserError, match=message):
        Grounder(demo.student).ground(demo.video, query)


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        (
            "train {job} --dry-run --method sft --rollouts 3",
            "do nothing in this sft run: teacher, rollouts",
        ),
        (
            "train {job} --dry-run --method mixed --label-share 0.5",
            "only some samples have labels: label_share",
        ),
        (
            "train {job} --dry-run --steps 1 --steps 2",
            "--steps is given 2 times, and only the last counts",
        ),
        (
            "select {job} --count 1 --no-trpv --no-dbtp --temperature 2",
            "in this selection: teacher, temperature",
        ),
        (
            "eval --model {student} --data {data} --out {out} --feature-cache-gb 1",
            "in this evaluation: feature_cache_gb",
        ),
        (
            "eval --model {student} --data {data} --out {out} --videos {empty_folder}",
            "whose videos lie elsewhere",
        ),
        (
            "ground {video} x --model {smolvlm} --max-frame-tokens 9",
            "this model's frames: max_frame_tokens",
        ),
        (
            "compare {job} --val-data {val_data} --methods sft --seeds 1 --steps 1 "
            "--reward wasserstein",
            "variant: reward, teacher",
        ),
    ],
)
def test_a_flag_with_no_effect_says_so(command, warning, job, demo, cli, tmp_path, random_model):
    command = command.format(
        **job,
        job=" ".join(flags(**job)),
        val_data=demo.another,
        video=demo.video,
        empty_folder=tmp_path,
        smolvlm=random_model("smolvlm"),
    )

    done = cli(*command.split())

    assert done.code == 0
    assert warning in done.err


@pytest.mark.parametrize(
    "settings",
    [{"steps": 1}, {"steps": 3, "save_every": 1}, {"steps": 1, "lora_rank": 2}, {"val_every": 1}],
)
def test_weights_that_are_not_finite_are_not_saved(settings, job, demo, cli):
    if "val_every" in settings:
        job["val_data"] = demo.another

    done = cli("train", *flags(**job, **settings, learning_rate=1e30))

    assert done.code == 2
    assert "Lower --learning-rate" in done.err
    assert not list(job["out"].rglob("*.safetensors"))


def extreme_numbers():
    """Return each numeric setting of `train` with a huge value, and each float with a tiny one."""
    cases = []
    for name, field in TrainConfig.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        if float in types:
            cases += [(name, 1e308), (name, 1e-320)]
        if int in types:
            cases.append((name, 10**30))
    return cases


def test_no_number_however_large_or_small_ends_in_a_traceback(job, demo, cli, tmp_path):
    first_row = helpers.read_rows(demo.one)[0] | {"video": str(demo.video)}
    job |= {"data": helpers.write_rows(tmp_path / "first.jsonl", [first_row])}
    job |= {"max_frames": 2, "steps": 1}

    # Without these, the setting would be refused or dropped as unused.
    prerequisites = {
        "lora_alpha": {"lora_rank": 2},
        "reference_kl": {"method": "grpo"},
        "format_reward": {"method": "grpo"},
    }

    for index, (name, value) in enumerate(extreme_numbers()):
        settings = job | {"out": tmp_path / str(index), name: value} | prerequisites.get(name, {})

        # An error that is not a user's would pass through `cli`, and fail the test.
        done = cli("train", *flags(**settings))

        assert done.code in (0, 2), (name, value)
        if done.code == 2:
            assert done.err.splitlines()[-1].startswith("Error: "), (name, value)


def test_a_dry_run_of_a_billion_steps_answers_at_once(job, cli):
    done = cli("train", *flags(**job, steps=10**9), "--dry-run", "--json")

    assert json.loads(done.out)["steps"] == 10**9


def test_a_video_whose_frames_would_not_fit_in_memory_is_refused(tmp_path):
    # Two frames of 4K, nearly six days apart.
    video = helpers.write_clip(
        tmp_path / "a.mkv", [0, 500_000], size=(3840, 2160), options={"preset": "ultrafast"}
    )

    message = r"frames of .* at 3840×2160 would take 24,883 GB.*Take fewer"
    with pytest.raises(UserError, match=message):
        read_video(video)


@pytest.mark.parametrize("case", ["check", "train", "eval", "a video's name", "a query"])
def test_no_control_character_reaches_the_terminal(case, job, demo, cli, tmp_path):
    broken_video = tmp_path / f"{TERMINAL_COMMANDS}.mp4"
    broken_video.touch()

    rows = []
    for row in helpers.read_rows(demo.test)[:9]:
        rows.append(row | {"query": row["query"] + TERMINAL_COMMANDS, "source": TERMINAL_COMMANDS})
    rows.append(rows[0] | {"video": broken_video.name})
    data = helpers.write_rows(tmp_path / f"a{TERMINAL_COMMANDS}.jsonl", rows)

    files = {"data": data, "videos": demo.folder, "out": tmp_path / TERMINAL_COMMANDS}
    commands = {
        "check": ["check", data, "--videos", tmp_path],
        "train": ["train", *flags(**job | files, steps=1)],
        "eval": ["eval", *flags(model=demo.student, **files)],
        "a video's name": ["ground", broken_video, "x", "--model", demo.student],
        "a query": ["ground", demo.video, TERMINAL_COMMANDS, "--model", demo.student],
    }
    done = cli(*commands[case])

    printed = done.out + done.err
    assert "title" in printed
    assert not CONTROL_CHARACTERS.intersection(printed)
