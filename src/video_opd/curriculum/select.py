"""`select`, and the file that it writes for `train`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from video_opd.backends.vllm import open_model_files
from video_opd.config.groups import SelectionOptions
from video_opd.config.settings import warn_of_unused
from video_opd.curriculum.config import SelectConfig
from video_opd.curriculum.scoring import Candidate
from video_opd.curriculum.store import scores_folder
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.tvdf import choose, disagreement, eligible
from video_opd.curriculum.verdicts import LOOKS, Rule
from video_opd.data.filters import (
    apply_row_options,
    filter_by_confidence,
    mark_partial,
    split_into_windows,
)
from video_opd.data.loading import FailureTracker, measure_durations
from video_opd.data.plan import describe_plan, make_plan
from video_opd.data.readers import ReaderOptions, annotation_files, load_queries
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.videos import attach_fingerprints
from video_opd.inference.model_set import load_model_set
from video_opd.models.files import ModelFiles
from video_opd.storage.overwrite import check_overwrite
from video_opd.storage.schemas import SELECTION
from video_opd.utils.files import write_jsonl

log = logging.getLogger(__name__)


def select(config: SelectConfig) -> dict[str, Any]:
    """Writes the chosen samples, and returns how many were dropped and why."""
    warn_of_unused(config.unused_settings(), "in this selection")
    basics, teachers, options, out = config.basics, config.teachers, config.selection, config.out
    check_overwrite([out], annotation_files(basics.data), _is_selection(out))
    with world.process_group(pick_device(config.model.runtime.device)):
        samples = apply_row_options(
            filter_by_confidence(
                load_queries(
                    basics.data,
                    basics.videos,
                    ReaderOptions(config.rows.columns, teachers.route_by),
                ),
                config.labels,
            ),
            config.rows,
        )
        bad = FailureTracker(group_by_video(sample for sample in samples if not sample.problem))
        attach_fingerprints(samples)
        student = _planned_student(config, samples)
        if student.training_window:
            samples = mark_partial(samples, config.labels.exhaustive_labels)
            samples = split_into_windows(
                student.training_window,
                samples,
                world.run_on_rank0_and_broadcast(measure_durations, samples),
                student.spec.sets,
            )
        kind = config.check_kind
        pool, _ = eligible(samples, config.count, options, bool(LOOKS[kind]))
        models = load_model_set(
            student, teachers, config.model, pool, paired="kl" in options.measures
        )
        check: dict[str, Any] = {}
        if kind != "none":
            rule = Rule(
                kind, config.check.check_threshold, options.teacher_threshold, teachers.experts
            )
            samples, check["teacher_check"] = check_teacher(
                models, samples, rule, scores_folder(options.score_cache, out), bad
            )
        selection = choose(models, samples, config.count, options, config.sampling, out, bad)
        world.run_on_rank0(write_selection, out, selection.chosen, options, teachers.route_by)
    return {"out": str(out), **selection.report, **check}


def _planned_student(config: SelectConfig, samples: list[Sample]) -> ModelFiles:
    """Return the student with the choices that `train` would make for these samples."""
    student = open_model_files(config.basics.student, config.model, config.served)
    plan = make_plan(samples, student.limits, config.model.inputs)
    if not plan.settings():
        return student

    log.info("%s", describe_plan(plan.to_json()))
    return open_model_files(
        config.basics.student, config.model.model_copy(update=plan.settings()), config.served
    )


def write_selection(
    path: Path, candidates: Iterable[Candidate], options: SelectionOptions, route_by: str
) -> None:
    write_jsonl(
        path,
        (SELECTION.with_version(_row(candidate, options, route_by)) for candidate in candidates),
    )


def _row(candidate: Candidate, options: SelectionOptions, route_by: str) -> dict[str, Any]:
    s = candidate.sample
    row: dict[str, Any] = {"chosen": candidate.fate == "chosen", **s.row(route_by)}
    row |= {} if s.guess is None else {"teacher_span": s.guess[0] if len(s.guess) == 1 else s.guess}
    row |= sorted(candidate.scores.items())
    return row | (
        {"disagreement": disagreement(candidate, options)}
        if options.dbtp and not options.coupling
        else {}
    )


def _is_selection(path: Path) -> bool:
    """With no row of the user's in it."""
    if not path.is_file():
        return False
    with path.open("rb") as lines:
        return all(
            line.startswith(b'{"format_version"') and b'"chosen"' in line[:64]
            for line in lines
            if line.strip()
        )
