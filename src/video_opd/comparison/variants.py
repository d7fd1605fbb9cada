"""Training the variants of a comparison, and measuring each run's quality and cost."""

import logging
from collections import defaultdict

from video_opd.comparison.records import RunOutcome, ScoresOnTestData
from video_opd.comparison.request import CompareRequest
from video_opd.config.model import EvalOptions
from video_opd.data.readers import DataSource, load_test_samples
from video_opd.evaluation.evaluate import EvalJob, run_evaluation
from video_opd.training.config import RunConfig
from video_opd.training.continuing import has_new_length
from video_opd.training.request import make_train_request
from video_opd.training.run import run_training, validate_run
from video_opd.training.run_folder import RunFolder
from video_opd.utils.files import read_log

log = logging.getLogger(__name__)

# The work before a step that counts towards a run's cost. Validation does not count.
_COSTS_BEFORE_A_STEP = ("selection", "teacher_check", "student_check", "label_check")


def validate_variants(request: CompareRequest) -> None:
    """Raise what any run would raise before it loads weights, so that none has started by then."""
    for config in request.all_runs:
        # Further seeds can only fail where their folder holds a run that they cannot resume.
        if config.sampling.seed == 0 or config.job.out.exists():
            validate_run(config)


def train_variants(request: CompareRequest) -> dict[str, list[RunOutcome]]:
    """Train or resume every run, and return each variant's outcomes in the order of the seeds."""
    outcomes: dict[str, list[RunOutcome]] = defaultdict(list)

    # The variants take turns, so that a drift in the machine's speed falls on all alike.
    for seed in range(request.seeds):
        for name, configs in request.runs.items():
            config = configs[seed]
            folder = RunFolder(config.job.out)

            # A finished run is kept, unless it has been given more steps.
            if not folder.is_finished() or has_new_length(folder, config):
                log.info("%s, seed %d:", name, seed)
                run_training(make_train_request(config))

            test_scores = None
            if request.test_data:
                test_scores = _score_last_step(config, request.test_data)
            outcomes[name].append(RunOutcome(_cost_curve(folder), test_scores))
    return outcomes


def _cost_curve(folder: RunFolder) -> list[dict[str, float]]:
    """Return each validation's mIoU, with the steps, prompt passes and seconds spent until then."""
    cost = {"steps": 0, "passes": 0, "seconds": 0.0}
    start_scores = folder.read_summary()["start"]
    curve = [cost | {"miou": start_scores["miou"]}]

    for metrics in read_log(folder.metrics):
        # A step's own figures leave out the work before it, which its line holds by name.
        all_work = [metrics]
        for name in _COSTS_BEFORE_A_STEP:
            all_work.append(metrics.get(name, {}))

        for work in all_work:
            cost["passes"] += work.get("student_passes", 0)
            cost["passes"] += work.get("teacher_passes", 0)
            cost["seconds"] += work.get("seconds", 0)
        cost["steps"] = metrics["step"]

        if "val_miou" in metrics:
            curve.append(cost | {"miou": metrics["val_miou"]})
    return curve


def _score_last_step(config: RunConfig, test_data: DataSource) -> ScoresOnTestData:
    """Evaluate a finished run on the test data, into the run's folder test/."""
    # model/ holds the best step, but it is the last step that the run's whole cost has bought.
    folder = RunFolder(config.job.out)
    last_step = folder.read_summary()["steps"]
    model = folder.checkpoint(last_step)
    if not model.exists():
        model = folder.model

    # The test data is read, and its videos are shown, as in training.
    columns = config.rows.columns
    options = EvalOptions.from_flat(
        **config.model.to_flat(), columns=columns, join_rows=config.rows.join_rows
    )
    rows = load_test_samples(test_data, config.job.videos, columns)
    job = EvalJob(str(model), test_data, rows, options, folder.path / "test")
    scores = run_evaluation(job)

    overall = {"miou": scores["miou"], "r@0.7": scores["r@0.7"]}
    miou_by_source = {}
    for source, source_scores in scores["by"].get("source", {}).items():
        miou_by_source[source] = source_scores["miou"]
    return ScoresOnTestData(overall, miou_by_source)
