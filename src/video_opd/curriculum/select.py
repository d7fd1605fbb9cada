"""`select`: one round of TVDF as a command of its own."""

import logging

from video_opd.backends.vllm import open_model_files
from video_opd.config.profiles import teacher_specs
from video_opd.config.teachers import TeacherOptions
from video_opd.curriculum.candidates import SelectionReport, make_pool
from video_opd.curriculum.config import SelectConfig
from video_opd.curriculum.score_cache import scores_folder
from video_opd.curriculum.scoring import ScoreCache
from video_opd.curriculum.selection_file import write_selection
from video_opd.curriculum.served_teachers import prepare_servers
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.tvdf import choose
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.data.failures import FailureTracker
from video_opd.data.filters import (
    apply_row_options,
    filter_by_confidence,
    mark_partial,
    valid_and_invalid,
)
from video_opd.data.plan import describe_plan, make_plan
from video_opd.data.samples import Sample, group_by_video
from video_opd.data.windows import split_into_windows
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.nodes import (
    require_same_data,
    require_same_settings,
    require_shared_folder,
)
from video_opd.distributed.rank0 import rank0_context
from video_opd.distributed.videos import attach_fingerprints, shared_durations
from video_opd.inference.checks import CHECKS
from video_opd.inference.model_set import load_model_set
from video_opd.inference.same_model import require_same_model
from video_opd.models.files import ModelFiles
from video_opd.storage.checksums import Checksums

log = logging.getLogger(__name__)


def run_selection(config: SelectConfig, rows: list[Sample]) -> SelectionReport:
    """Write the chosen samples, and return how many were dropped and why."""
    job = config.job
    options = config.selection
    folder = scores_folder(options.score_cache, job.out)

    device = pick_device(config.model.runtime.device)
    with world.process_group(device):
        require_same_settings(config)
        require_same_data(rows)
        require_shared_folder(job.out.parent)

        samples = filter_by_confidence(rows, config.labels)
        samples = apply_row_options(samples, config.rows)
        valid_samples, _ = valid_and_invalid(samples)
        failures = FailureTracker(group_by_video(valid_samples))
        attach_fingerprints(samples)

        # Long videos are cut as `train` would cut them, so that the scores are of what it sees.
        student = _planned_student(config, samples)
        if student.training_window:
            samples = mark_partial(samples, exhaustive=config.labels.exhaustive_labels)
            durations = shared_durations(samples)
            window = student.training_window
            samples = split_into_windows(
                window,
                samples,
                durations,
                sets=student.spec.sets,
                stride=student.spec.training_stride(window),
            )

        # Too small a pool is refused here, before the models load.
        will_check = bool(CHECKS[config.check_kind])
        pool = make_pool(samples, job.count, options, will_check=will_check)

        # Only the KL compares tokens. For IoUs, the teacher may have any tokenizer.
        paired = "kl" in options.measures
        teachers = config.teachers if config.asks_a_model else TeacherOptions()
        models = load_model_set(student, teachers, config.model, pool.samples, paired=paired)
        prepare_servers(models, pool.samples)

        # The check comes before the scoring, since its spans stand in for missing labels.
        checked = None
        if config.check_kind != "none":
            check = CheckConfig(
                config.check_kind,
                config.check.check_threshold,
                options.teacher_threshold,
                config.teachers.experts,
            )
            checked = check_teacher(models, samples, check, folder, failures)
            samples = checked.samples

        cache = ScoreCache(models, options, config.sampling.temperature, folder)
        first_round_seed = f"{config.sampling.seed} 1"  # so that `train` would choose the same
        selection = choose(samples, job.count, cache, failures, first_round_seed)

        checksums = Checksums(job.out.parent, job.out.name)
        with rank0_context(checksums.rewriting([job.out])):
            write_selection(job.out, selection.chosen, config.teachers.route_by)

    report = selection.report
    report["out"] = str(job.out)
    if checked:
        report["teacher_check"] = checked.report
    return report


def _planned_student(config: SelectConfig, samples: list[Sample]) -> ModelFiles:
    """Return the student with the choices that `train` would make for these samples."""
    student = open_model_files(config.job.student, config.model, config.served)
    require_same_model(student, config.model.runtime, "student")

    inputs = config.model.inputs
    teachers = teacher_specs(config.teachers, inputs)
    plan = make_plan(samples, student.limits, inputs, teachers)
    if not plan.settings():
        return student

    log.info("%s", describe_plan(plan.to_json()))
    # A model's spec is fixed when its files are opened, so they are opened again.
    planned_options = config.model.with_changes(**plan.settings())
    return open_model_files(config.job.student, planned_options, config.served)
