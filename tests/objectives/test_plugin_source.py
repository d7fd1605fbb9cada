"""A run knows its plug-ins by their source, and a stored run can be opened without them."""

import sys
from functools import partial

import pytest
from helpers import flags, metrics

from video_opd import train, write_report
from video_opd.config.plugins import is_plugin, load_plugin, plugin_name, source_hash

PLUGINS = """
import math
from functools import partial

SCALE = 2
WEIGHTS = {"red": 1.5}
history = []
call_count = 0
steps = 10
text = "a global that is named like an attribute"


def scaled(value):
    return SCALE * math.sqrt(value)


def unused_helper():
    return "unused"


def reward(answer, query, floor=0.25):
    global call_count
    call_count += 1
    history.append(answer)
    return max(floor, scaled(len(answer)) * WEIGHTS.get(query, 1))


def make_closure(offset):
    return lambda answer: len(answer) + offset


class Rewarder:
    def __init__(self, bonus):
        self.bonus = bonus

    def __call__(self, answer):
        return self.bonus + len(answer)


def loss(inputs):
    return -scaled(len(inputs.answers[0].text)) * inputs.student_log_probs[:, 0]


def sampler(candidates, count):
    return candidates[:count]


closure = make_closure(3)
bound = partial(reward, floor=0.75)
instance = Rewarder(bonus=4)
inline, epochs = (lambda answer: 5 * len(answer)), 20
"""


@pytest.fixture
def hash_of(write_plugins):
    """Return a function that gives the hash of a plug-in in a module with this source."""

    def hash_of(name, source):
        write_plugins(source)
        return source_hash(load_plugin(f"my_plugins:{name}", "--reward"))

    return hash_of


def edited(old, new):
    assert PLUGINS.count(old) == 1
    return PLUGINS.replace(old, new)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("reward", "max(floor,", "min(floor,"),
        ("reward", "floor=0.25", "floor=0.5"),
        ("reward", "math.sqrt", "math.exp"),
        ("reward", "SCALE = 2", "SCALE = 3"),
        ("reward", '"red": 1.5', '"red": 2.5'),
        ("closure", "make_closure(3)", "make_closure(4)"),
        ("bound", "floor=0.75", "floor=0.5"),
        ("bound", "SCALE = 2", "SCALE = 3"),
        ("instance", "bonus=4", "bonus=5"),
        ("instance", "self.bonus +", "self.bonus -"),
        ("inline", "5 * len", "6 * len"),
    ],
)
def test_the_hash_changes_with_the_function_and_with_what_it_uses(name, old, new, hash_of):
    assert hash_of(name, edited(old, new)) != hash_of(name, PLUGINS)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("reward", "steps = 10", "steps = 20\n\n\n"),
        ("reward", '"unused"', '"changed"'),
        ("loss", "named like an attribute", "changed"),
        ("inline", ", 20", ", 30"),
    ],
)
def test_the_hash_ignores_the_rest_of_the_file(name, old, new, hash_of):
    assert hash_of(name, edited(old, new)) == hash_of(name, PLUGINS)


def test_the_hash_ignores_what_the_function_records_as_it_is_called(hash_of):
    hash_before = hash_of("reward", PLUGINS)
    reward = load_plugin("my_plugins:reward", "--reward")

    reward("0-2", "red")

    assert source_hash(reward) == hash_before


def test_a_function_typed_at_a_prompt_is_known_by_its_bytecode():
    def typed(source):
        return eval(source, {"__name__": "__main__"})

    assert source_hash(typed("lambda answer: 1")) == source_hash(typed("lambda answer: 1"))
    assert source_hash(typed("lambda answer: 1")) != source_hash(typed("lambda answer: 2"))


@pytest.mark.parametrize("module", ["__main__", "<run_path>", "my-script"])
def test_the_stored_name_of_any_function_is_valid_when_the_run_is_opened(module):
    def reward(answer):
        return 1

    reward.__module__ = module

    assert is_plugin(plugin_name(partial(reward)))


@pytest.mark.parametrize(
    ("flag", "name", "old", "new", "settings"),
    [
        ("--teacher-loss", "loss", "math.sqrt", "math.exp", {}),
        ("--sampler", "sampler", "[:count]", "[-count:]", {"select": 2}),
        ("--reward", "reward", "SCALE = 2", "SCALE = 3", {"method": "grpo", "teacher": None}),
    ],
)
def test_a_run_resumes_only_while_its_plugin_is_the_same(
    flag, name, old, new, settings, demo, cli, write_plugins, tmp_path
):
    models = {"student": demo.student, "teacher": demo.teacher}
    job = [*flags(**models | settings, data=demo.one, out="run"), flag, f"my_plugins:{name}"]
    write_plugins(PLUGINS)
    assert cli("train", *job, "--steps", 1).code == 0

    write_plugins(edited(old, new))
    refused = cli("train", *job, "--steps", 2)
    assert refused.code == 2
    assert f"differs in the source of {flag}" in refused.err

    write_plugins(edited("steps = 10", "steps = 20"))
    assert cli("train", *job, "--steps", 2).code == 0
    assert metrics(tmp_path / "run", "step") == [1, 2]


def test_the_report_of_a_stored_run_imports_no_plugin(demo, write_plugins, tmp_path):
    write_plugins(PLUGINS)
    train(
        student=demo.student,
        teacher=demo.teacher,
        data=demo.one,
        out=tmp_path / "run",
        method="grpo",
        teacher_weight=1,
        select=2,
        reward="my_plugins:reward",
        teacher_loss="my_plugins:loss",
        sampler="my_plugins:sampler",
    )
    write_plugins("open('imported', 'w').close()")

    report = write_report(tmp_path / "run")

    assert report.exists()
    assert "my_plugins:loss" in (tmp_path / "run" / "config.yaml").read_text()
    assert not (tmp_path / "imported").exists()
    assert "my_plugins" not in sys.modules
