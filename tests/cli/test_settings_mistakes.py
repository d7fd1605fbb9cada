"""A wrong setting, on the command line or in a file, is refused with its cause. No model runs."""

import pytest

from video_opd import TrainConfig, load_samples
from video_opd.config.yaml_files import read_settings
from video_opd.utils.errors import UserError

BASICS = "--student s --teacher t --data d --out o"
SERVED = f"{BASICS} --teacher http://localhost"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(done, message):
    assert done.code == 2
    assert done.out == ""
    assert message in done.err.splitlines()[-1]


def doubling_aliases(first, template):
    """Return YAML in which each of 60 anchors holds the one before it twice."""
    lines = [f"a0: &a0 {first}"]
    for number in range(60):
        value = template.replace("PREVIOUS", f"*a{number}")
        lines.append(f"a{number + 1}: &a{number + 1} {value}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"train {BASICS} --stepz 3", "--steps"),
        (f"train {BASICS} --steps 0", "greater than 0"),
        (f"train {BASICS} --fps nan", "finite"),
        (f"train {BASICS} --prompt When?", "needs {query}"),
        (f"train {BASICS} --lora-alpha 3", "does nothing without --lora-rank"),
        (f"train {BASICS} --sampler dsus", "does nothing without --select"),
        (f"train {BASICS} --method grpo --rollouts 1", "--rollouts 2 or more"),
        (f"train {BASICS} --experts a=x,a=y", "'a' twice"),
        (f"train {BASICS} --experts nothing", "charades=MODEL"),
        (f"train {BASICS} --teacher-average 0.1", "the --student as --teacher"),
        (f"train {BASICS} --teacher-hint zoom --random-windows 1", "--teacher-hint marks"),
        (f"train {BASICS} --teacher-hint zoom --val-data v --val-metric kl", "--val-metric miou"),
        (f"train {BASICS} --teacher-model m", "without a served teacher"),
        (f"train {BASICS} --gpus 8", "for --dry-run"),
        (f"train {BASICS} --teacher-bits 5", "4 or 8"),
        (f"train {BASICS} --teacher-bits 4 --shard-teacher", "cannot be sharded"),
        (f"train {BASICS} --teacher-retries 1", "without a served teacher"),
        (f"train {BASICS} --teacher http://localhost:port", "is like http"),
        (f"train {SERVED} --teacher-loss forward-kl", "Leave --teacher-loss out"),
        (f"train {SERVED} --method op-fkd", "whole vocabulary"),
        (f"train {BASICS}", "Cannot read d"),
        ("train --student s --data d --out o", "give --teacher"),
        ("train --teacher t --data d --out o", "give --student"),
        ("train absent.yaml", "absent.yaml"),
        ("train singlegpu", "single-gpu, smolvlm2"),
        (f"select {BASICS} --check-threshold 0.1", "without --teacher-check"),
        (f"select {SERVED} --disagreement kl", "whole vocabulary"),
        ("select --student s --data d --out o", "needs a teacher"),
        (f"compare {BASICS}", "needs labelled --val-data"),
        ("report absent", "no folder at absent"),
        ("report .", "holds no run"),
        ("ground absent.mp4 query --model m", "no video file at absent.mp4"),
    ],
)
def test_a_mistake_on_the_command_line_exits_2_with_its_cause(command, message, cli):
    assert_refused(cli(*command.split()), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean 'learning_rate'?"),
        ("steps: [", "not valid YAML"),
        ("- a list", "one setting a line"),
    ],
)
def test_a_mistake_in_a_file_exits_2_with_its_cause(text, message, cli, tmp_path):
    (tmp_path / "a.yaml").write_text(text)

    assert_refused(cli("train", "a.yaml", *BASICS.split()), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(
            "steps: 1\nseed: 2\nsteps: 3", "'steps' is set twice, on lines 1 and 3", id="repeated"
        ),
        pytest.param("batch-size: 1\nbatch_size: 3", "set twice", id="spelt in two ways"),
        pytest.param(
            "variants:\n  a: {steps: 1}\n  a: {steps: 2}", "'a' is set twice", id="a variant"
        ),
        pytest.param(doubling_aliases("[x, x]", "[PREVIOUS, PREVIOUS]"), "the limit", id="lists"),
        pytest.param(
            doubling_aliases("{x: 1}", "{<<: [PREVIOUS, PREVIOUS]}"), "the limit", id="merges"
        ),
        pytest.param("data: &a [*a]", "the limit", id="a cycle"),
        pytest.param("# " + "x" * 300_000, "the limit for settings", id="too large"),
    ],
)
def test_a_file_of_settings_that_is_ambiguous_or_endless_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "name", ["2026-01-05", "2026-13-45", "2026", "1.10", "12:30", "010", "2026_01_05"]
)
def test_a_path_in_a_file_is_a_path_whatever_it_looks_like(name, tmp_path):
    (tmp_path / "a.yaml").write_text(f"out: {name}\ndata: {name}\nstudent: s\nmethod: sft")

    config = TrainConfig(**read_settings(tmp_path / "a.yaml"))

    assert str(config.out) == name
    assert str(config.data) == name


def test_a_number_in_a_file_is_read_as_a_person_would(tmp_path):
    text = "<<: {student: s, steps: 1.0e+3, seed: 010}\nlearning_rate: 1e-5"
    (tmp_path / "a.yaml").write_text(text)

    config = TrainConfig(**read_settings(tmp_path / "a.yaml"), method="sft", data="d", out="o")

    assert config.steps == 1000
    assert config.seed == 10  # which YAML 1.1 would read as octal
    assert config.learning_rate == 1e-5


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(UserError, match="name is empty"):
        load_samples("")
