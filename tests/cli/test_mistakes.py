"""A hurried user's mistakes get a line that names them, and neither a traceback nor a wrong result."""

import json
from typing import get_args

import helpers
import pytest
from helpers import flags

from video_opd import Grounder, TrainConfig, load_samples, read_video
from video_opd.config.yaml_files import read_settings
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture
def job(demo, tmp_path):
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.one,
        "out": tmp_path / "out",
    }


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))


@pytest.mark.parametrize(
    ("command", "more", "told"),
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
def test_it_is_refused_before_any_weights_load(command, more, told, job, cli, no_weights):
    done = cli(command, *flags(**job), *more)
    assert done.code == 2 and told in done.err


def test_compare_refuses_questions_before_it_trains(job, demo, cli, tmp_path, no_weights):
    questions = {
        "test-0000": {"speed": [{"question": "Which?\nA. up\nB. down", "answer": "A. up"}]}
    }
    test = helpers.write_rows(tmp_path / "questions.json", [questions])
    assert (
        "only eval takes"
        in cli("compare", *flags(**job, val_data=demo.one, test_data=test, videos=demo.folder)).err
    )


@pytest.mark.parametrize(
    ("query", "told"), [("x" * 10_001, "the limit is 10,000"), ("caf\udce9", "not valid UTF-8")]
)
def test_ground_holds_a_query_to_the_same_limits_as_a_file(query, told, demo, cli, monkeypatch):
    with pytest.raises(UserError, match=told):
        Grounder(demo.student).ground(demo.video, query)
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    assert told in cli("ground", demo.video, query, "--model", demo.student).err


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(UserError, match="name is empty"):
        load_samples("")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("steps: 1\nseed: 2\nsteps: 3", "'steps' is set twice, on lines 1 and 3"),
        ("batch-size: 1\nbatch_size: 3", "set twice"),
        ("variants:\n  a: {steps: 1}\n  a: {steps: 2}", "'a' is set twice"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "the limit",
        ),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "the limit",
        ),
        ("data: &a [*a]", "the limit"),
        ("# " + "x" * 300_000, "the limit for settings"),
    ],
    ids=range(7),
)
def test_a_file_of_settings_that_is_ambiguous_or_endless_is_refused(text, told, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=told):
        read_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "name", ["2026-01-05", "2026-13-45", "2026", "1.10", "12:30", "010", "2026_01_05"]
)
def test_a_path_is_a_path_whatever_it_looks_like(name, tmp_path):
    text = f"out: {name}\ndata: {name}\n<<: {{student: s, steps: 1.0e+3, seed: 010}}\nmethod: sft\nlearning_rate: 1e-5"
    (tmp_path / "a.yaml").write_text(text)
    config = TrainConfig(**read_settings(tmp_path / "a.yaml"))
    assert (str(config.out), str(config.data), config.steps, config.seed, config.learning_rate) == (
        name,
        name,
        1000,
        10,
        1e-5,
    )


@pytest.mark.parametrize(
    ("command", "told"),
    [
        (
            "train {pair} --dry-run --method sft --rollouts 3",
            "do nothing in this sft run: teacher, rollouts",
        ),
        (
            "train {pair} --dry-run --method mixed --label-share 0.5",
            "only some samples have labels: label_share",
        ),
        (
            "train {pair} --dry-run --steps 1 --steps 2",
            "--steps is given 2 times, and only the last counts",
        ),
        (
            "select {pair} --count 1 --no-trpv --no-dbtp --temperature 2",
            "in this selection: temperature, teacher",
        ),
        (
            "eval {model} --data {data} --out {out} --feature-cache-gb 1",
            "in this evaluation: feature_cache_gb",
        ),
        ("eval {model} --data {data} --out {out} --videos {empty}", "whose videos lie elsewhere"),
        (
            "ground {video} x --model {smol} --max-frame-tokens 9",
            "this model's frames: max_frame_tokens",
        ),
        (
            "compare {pair} --val-data {data} --methods sft --seeds 1 --steps 1 --reward wasserstein",
            "variant: reward, teacher",
        ),
    ],
)
def test_a_flag_that_has_no_effect_says_so(command, told, job, demo, cli, tmp_path, random_model):
    parts = {
        "pair": " ".join(flags(**job)),
        "model": f"--model {demo.student}",
        "video": demo.video,
        "empty": tmp_path,
    }
    done = cli(*command.format(**job | parts, smol=random_model("smolvlm")).split())
    assert done.code == 0 and told in done.err


@pytest.mark.parametrize(
    "more",
    [{"steps": 1}, {"steps": 3, "save_every": 1}, {"steps": 1, "lora_rank": 2}, {"val_every": 1}],
)
def test_weights_that_are_not_finite_are_not_saved(more, job, demo, cli):
    more = more | ({"val_data": demo.one} if "val_every" in more else {})
    done = cli("train", *flags(**job, **more, learning_rate=1e30))
    assert (
        done.code == 2
        and "Lower --learning-rate" in done.err
        and not list(job["out"].rglob("*.safetensors"))
    )


def numbers(kind):
    return [
        name
        for name, f in TrainConfig.model_fields.items()
        if kind in (f.annotation, *get_args(f.annotation))
    ]


def test_no_number_however_large_or_small_ends_in_a_traceback(job, demo, cli, tmp_path):
    """An error that is not a user's would pass through `cli`, and fail this."""
    cases = [(name, value) for name in numbers(float) for value in (1e308, 1e-320)] + [
        (n, 10**30) for n in numbers(int)
    ]
    job = job | {
        "data": helpers.write_rows(demo.folder / "first.jsonl", helpers.read_rows(demo.one)[:1]),
        "max_frames": 2,
    }
    for place, (name, value) in enumerate(cases):
        needs = {
            "lora_alpha": {"lora_rank": 2},
            "reference_kl": {"method": "grpo"},
            "format_reward": {"method": "grpo"},
        }
        settings = (
            job | {"steps": 1, "out": tmp_path / str(place), name: value} | needs.get(name, {})
        )
        done = cli("train", *flags(**settings))
        assert done.code == 0 or (
            done.code == 2 and done.err.splitlines()[-1].startswith("Error: ")
        ), (name, value)


def test_a_dry_run_of_a_billion_steps_answers_at_once(job, cli):
    assert (
        json.loads(cli("train", *flags(**job, steps=10**9), "--dry-run", "--json").out)["steps"]
        == 10**9
    )


def test_a_video_whose_frames_would_not_fit_in_memory_is_refused(tmp_path):
    path = helpers.write_clip(
        tmp_path / "a.mkv", [0, 500_000], size=(3840, 2160), options={"preset": "ultrafast"}
    )
    with pytest.raises(
        UserError, match=r"frames of .* at 3840×2160 would take 24,883 GB.*Take fewer"
    ):
        read_video(path)


def test_no_control_character_reaches_the_terminal(job, demo, cli, tmp_path):
    odd = "\x1b]0;title\x07\x9b2J\u202e"
    rows = [
        row | {"query": row["query"] + odd, "source": odd}
        for row in helpers.read_rows(demo.test)[:9]
    ]
    (tmp_path / f"{odd}.mp4").touch()
    data = helpers.write_rows(
        tmp_path / f"a{odd}.jsonl", [*rows, rows[0] | {"video": f"{odd}.mp4"}]
    )
    files = {"data": data, "videos": demo.folder, "out": tmp_path / odd}
    for command in [
        ["check", data, "--videos", tmp_path],
        ["train", *flags(**job | files, steps=1)],
        ["eval", *flags(model=demo.student, **files | {"out": tmp_path / f"e{odd}"})],
        ["ground", tmp_path / f"{odd}.mp4", "x", "--model", demo.student],
        ["ground", demo.video, odd, "--model", demo.student],
    ]:
        done = cli(*command)
        assert "title" in done.out + done.err and not {*"\x1b\x07\x9b\u202e"} & {
            *done.out,
            *done.err,
        }, command[0]
