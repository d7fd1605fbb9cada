"""`select`, and the file that it writes for `train`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from video_opd import ranks
from video_opd.curriculum.choice import choose, disagreement, eligible
from video_opd.curriculum.config import CurriculumOptions, SelectConfig
from video_opd.curriculum.scoring import Candidate
from video_opd.data.annotations import load_queries
from video_opd.data.loading import BadVideos
from video_opd.data.samples import by_video
from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, write_jsonl
from video_opd.models.cast import load_cast
from video_opd.models.devices import pick_device


def select(config: SelectConfig) -> dict[str, Any]:
    """Writes the chosen samples, and returns how many were dropped and why."""
    if config.out.exists() and (
        config.out.is_dir() or not _is_selection(config.out) or config.out.samefile(config.data)
    ):
        raise UserError(f"{config.out} exists, and only an earlier selection is replaced. Give another --out.")
    with ranks.joined(pick_device(config.device)):
        samples = load_queries(config.data, config.videos, config.route_by)
        bad = BadVideos(by_video(sample for sample in samples if not sample.problem))
        pool, _ = eligible(samples, config.count, config)
        selection = choose(load_cast(config, pool), samples, config.count, config, config.out, bad)
        if ranks.leads():
            write_selection(config.out, selection.chosen, [], config)
    return {"out": str(config.out), **selection.report}


def write_selection(
    path: Path, chosen: Iterable[Candidate], others: Iterable[Candidate], options: CurriculumOptions
) -> None:
    rows = (_row(c, options, is_chosen) for part, is_chosen in ((chosen, True), (others, False)) for c in part)
    write_jsonl(path, rows)


def _row(candidate: Candidate, options: CurriculumOptions, chosen: bool) -> dict[str, Any]:
    """The project's own data format. video_path lets the file be read from any folder."""
    s = candidate.sample
    row: dict[str, Any] = {"format_version": FORMAT_VERSION, "chosen": chosen, "video": s.video, "query": s.query}
    row |= s.spans[0]._asdict() if len(s.spans) == 1 else {"spans": s.spans} if s.spans else {}
    row |= {"clip_start": s.clip.start, "clip_end": s.clip.end} if s.clip else {}
    row |= sorted(candidate.scores.items())
    if options.dbtp and not options.coupling:
        row["disagreement"] = disagreement(candidate, options)
    more = {options.route_by: s.route, "source": s.source, "duration": s.duration, "fps": s.frame_rate, "id": s.id}
    more |= {"best_of": s.best_of > 1 and s.best_of, "video_path": str(s.footage.path.absolute())}
    return row | {name: value for name, value in more.items() if value}


def _is_selection(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return not start or (b'"format_version"' in start and b'"chosen"' in start)
