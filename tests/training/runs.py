"""Ways to make a training run, and to read what it did."""

import json
import logging
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest import mock

import helpers
import torch
import yaml
from tiny import weights

from video_opd import train
from video_opd.backends.local import LocalBackend
from video_opd.engine.session import Completion
from video_opd.training import step


@dataclass(frozen=True)
class Run:
    """A run's folder, and the messages that were logged while it trained."""

    out: Path
    log: str = ""

    @property
    def model(self):
        return self.out / "model"

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def teacher_check(self):
        return self.summary["teacher_check"]

    @property
    def config(self):
        return yaml.safe_load((self.out / "config.yaml").read_text())

    @property
    def input_spec(self):
        return json.loads((self.model / "video_opd.json").read_text())

    def metric(self, name):
        """Return one metric of each step."""
        return helpers.metrics(self.out, name)

    def checkpoint(self, step):
        return self.out / "checkpoints" / f"step-{step}"

    def checkpoint_names(self):
        return sorted(path.name for path in (self.out / "checkpoints").iterdir())

    def copy_to(self, out, *, without=()):
        """Return a copy of the run that lacks the files and folders of these names."""
        return Run(shutil.copytree(self.out, out, ignore=shutil.ignore_patterns(*without)))


def train_in(out, job, **changes):
    """Train with the job's settings and the changes to them, and return the `Run`.

    The score cache lies beside `out`, so runs in one parent folder share it.
    """
    logger = logging.getLogger("video_opd")
    previous_level = logger.level
    handler = logging.StreamHandler(StringIO())

    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        train(**job | changes, out=out)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
    return Run(out, handler.stream.getvalue())


def without_labels(rows):
    """Return copies of the rows that have no start and no end."""
    unlabelled = []
    for row in rows:
        unlabelled.append({name: row[name] for name in row if name not in ("start", "end")})
    return unlabelled


def assert_same_weights(model, other_model):
    """Assert that two model folders hold the same weights, to the last bit."""
    torch.testing.assert_close(weights(model), weights(other_model), atol=0, rtol=0)


def changed_weights(model, other_model):
    """Return the names of the weights in which two model folders differ."""
    before = weights(model)
    after = weights(other_model)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@contextmanager
def recorded_answers():
    """Yield a list that gains every `Answer` that a training step is given."""
    answers = []
    collect_rollouts = step.collect_rollouts

    def collect_and_record(*arguments):
        collected = collect_rollouts(*arguments)
        answers.extend(rollout.answer for rollout in collected.rollouts)
        return collected

    with mock.patch.object(step, "collect_rollouts", collect_and_record):
        yield answers


@contextmanager
def stuck_teacher(teacher, queries):
    """Make the teacher answer these queries with 5-7, wherever their events are."""
    open_session = LocalBackend.open_session

    def open_stuck_session(backend, *arguments, **keywords):
        session = open_session(backend, *arguments, **keywords)
        if backend.name == str(teacher):
            tokens = (*backend.prompt_builder.answer("5-7"), backend.vocabulary.ends[0])
            session.answer = _with_fixed_answer(session.answer, queries, tokens)
        return session

    with mock.patch.object(LocalBackend, "open_session", open_stuck_session):
        yield


def _with_fixed_answer(answer, queries, tokens):
    def answer_with_fixed(*arguments):
        completions = answer(*arguments)
        for index, completion in enumerate(completions):
            if completion.query in queries:
                completions[index] = Completion(completion.query, tokens)
        return completions

    return answer_with_fixed
