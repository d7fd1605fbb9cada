"""Writing the report: from folders to one HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from video_opd.comparison.plot import draw_plot
from video_opd.comparison.summary import comparison_rows
from video_opd.curriculum.candidates import explain_drops
from video_opd.curriculum.check_report import FAILURE_REASONS
from video_opd.report.charts import svg_url
from video_opd.report.evaluations import evaluation_section
from video_opd.report.failures import MAX_STRIPS, FailureSection, failure_section
from video_opd.report.runs import run_section
from video_opd.report.sources import Evaluation, Sources, read_sources
from video_opd.storage.checksums import Checksums
from video_opd.storage.overwrite import check_overwrite
from video_opd.utils.files import write_text

# The title of every report ends like this, near the start of its file.
_TITLE_ENDING = " · video-opd</title>".encode()
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class _ComparisonSection:
    """What the report shows of one comparison."""

    name: str
    rows: list[dict[str, str]]  # each maps a column's title to its cell
    chart: str


def write_report(folders: Sequence[Path], videos: Path | None = None) -> Path:
    """Write report.html, about all the folders, into the first, and return its path."""
    sources = read_sources(folders, videos)
    path = folders[0] / "report.html"
    check_overwrite([path], [], is_own_output=_is_report(path))

    with Checksums(folders[0], path.name).rewriting([path]):
        page = _render(folders[0].resolve().name, sources)

        # Text from a JSON file may hold half of a surrogate pair, which UTF-8 cannot store.
        write_text(path, [page.encode(errors="replace").decode()])
    return path


def _is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _TITLE_ENDING in file.read(_HEAD_BYTES)
    except OSError:
        return False


def _render(title: str, sources: Sources) -> str:
    comparisons = []
    for name, comparison in sources.comparisons.items():
        chart = svg_url(draw_plot(comparison))
        comparisons.append(_ComparisonSection(name, comparison_rows(comparison), chart))

    # Queries, answers and names are the user's text, so every value is escaped.
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    page = templates.get_template("page.html")

    tests = [evaluation_section(test) for test in sources.tests]
    runs = [run_section(run) for run in sources.runs]
    return page.render(
        title=title,
        tests=tests,
        comparisons=comparisons,
        runs=runs,
        failures=_failures_of_first_test(sources.tests),
        max_strips=MAX_STRIPS,
        failure_reasons=FAILURE_REASONS,
        explain_drops=explain_drops,
    )


def _failures_of_first_test(tests: Sequence[Sequence[Evaluation]]) -> FailureSection | None:
    for test in tests:
        # A test of multiple-choice questions has no spans to draw.
        for prediction in test[0].predictions:
            if prediction.sample.labelled:
                return failure_section(test)
    return None
