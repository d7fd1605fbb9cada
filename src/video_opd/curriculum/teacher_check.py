"""The check: which queries a model can be trusted with. The teacher's is worked out once, and kept with the scores."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.backends.chat import ChatModel
from video_opd.backends.routing import Teacher
from video_opd.curriculum.store import ScoreStore
from video_opd.curriculum.verdicts import (
    LOOKS,
    Finding,
    Overruling,
    Rule,
    Verdict,
    judge,
    said,
    summarize,
)
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.distributed import world
from video_opd.grounding.spans import Span
from video_opd.inference import consistency
from video_opd.inference.generation import Role
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.utils.errors import VideoError

_AUDITED_VIDEOS = 200  # labelled ones that are checked only to see how well the check does
_NO_OVERRULING = Overruling()


class Checked(NamedTuple):
    samples: list[Sample]  # all, each with what was found
    report: dict[str, Any]


def check_teacher(
    models: ModelSet,
    samples: Sequence[Sample],
    rule: Rule,
    folder: Path,
    bad: FailureTracker,
    labelled: bool = True,
    overruling: Overruling = _NO_OVERRULING,
) -> Checked:
    """`labelled` says whether the teacher is to teach labelled samples too."""
    started, passes = time.perf_counter(), Counter[str]()
    usable = [
        sample
        for sample in samples
        if sample.path and not sample.problem and models.has_teacher(sample)
    ]
    ruled_out = [
        sample for sample in usable if overruling.rules_out(sample) and not sample.labelled
    ]
    usable = [sample for sample in usable if not overruling.rules_out(sample)]
    groups = group_by_video(sample for sample in usable if labelled or not sample.labelled)
    audit = (
        group_by_video(sample for sample in usable if sample.labelled)
        if LOOKS[rule.kind] and not labelled
        else []
    )
    asked = [
        sample for group in groups + audit[:: 1 + len(audit) // _AUDITED_VIDEOS] for sample in group
    ]
    rule = rule._replace(hinted=bool(models.hint), sets=models.sets)
    stores = _Stores(models, folder)
    found: dict[str, Finding] = world.run_on_rank0_and_broadcast(
        lambda: {sample.key: stores.recall(sample) for sample in asked}
    )

    def work(group: VideoSamples, video: LoadedVideo) -> tuple[dict[str, Finding], Counter[str]]:
        alike: dict[tuple[Teacher, frozenset[str]], VideoSamples] = defaultdict(list)
        for sample in group:
            alike[models.teacher_of(sample), rule.looks(sample)].append(sample)
        findings = (_look(video, its, looks, "teacher") for (_, looks), its in alike.items())
        return {key: finding for some in findings for key, finding in some.items()}, video.close()

    for sample in (sample for sample in asked if found[sample.key]):
        bad.record(sample, None)  # or a second run would try the bad videos alone, and stop
    waiting = group_by_video(
        sample for sample in asked if not rule.looks(sample) <= found[sample.key].keys()
    )
    results = models.map_videos(
        "Checking the teacher", waiting, work, bad, student=False, windows=True, hints=True
    )
    for group, result in results:
        if not isinstance(result, VideoError):
            world.run_on_rank0(stores.keep, group, result[0])
            found |= result[0]
            passes += result[1]

    corrected = []
    for sample in asked:
        finding = found[sample.key]
        if rule.looks(sample) <= finding.keys():
            corrected.append(
                (sample, finding | {"spans": overruling.corrected(sample, said(finding))})
            )
    verdicts = judge(corrected, rule) + [
        Verdict(sample, None, None, "no help") for sample in ruled_out
    ]
    report = summarize(
        [verdict for verdict in verdicts if labelled or not verdict.sample.labelled], verdicts, rule
    )
    report |= {
        "teacher_passes": passes["teacher_passes"],
        "seconds": round(time.perf_counter() - started, 3),
    }
    marked = {
        v.sample.key: replace(v.sample, guess=v.guess, trusted=v.passed, confidence=v.score)
        for v in verdicts
    }
    unseen = (replace(sample, trusted=sample.labelled and not labelled) for sample in samples)
    return Checked([marked.get(sample.key, sample) for sample in unseen], report)


def ask(
    models: ModelSet, samples: Sequence[Sample], rule: Rule, role: Role, bad: FailureTracker
) -> list[tuple[Sample, Finding]]:
    """Return each sample, with its video's duration, and what the rule's checks find. Nothing is cached."""
    checks = frozenset(LOOKS[rule.kind])

    def work(group: VideoSamples, video: LoadedVideo) -> tuple[dict[str, Finding], float]:
        return _look(video, group, checks, role), video.duration

    is_student = role == "student"
    title = f"Measuring the {role}"
    results = models.map_videos(
        title, group_by_video(samples), work, bad, is_student, not is_student, windows=True
    )

    findings = []
    for group, result in results:
        if not isinstance(result, VideoError):
            findings_by_key, duration = result
            findings += [
                (replace(sample, duration=duration), findings_by_key[sample.key])
                for sample in group
            ]
    return findings


def check_student(
    models: ModelSet, samples: Sequence[Sample], rule: Rule, bad: FailureTracker
) -> tuple[dict[str, tuple[Span, ...]], dict[str, Any]]:
    """The student's answers that pass, by their samples' keys, and a report."""
    started, passes, findings = time.perf_counter(), 0, []

    def work(group: VideoSamples, video: LoadedVideo) -> tuple[dict[str, Finding], int]:
        found = _look(video, group, rule.looks(group[0]), "student")
        inside = {key: its for key, its in found.items() if consistency.is_inside(said(its), video)}
        return inside, video.close()["student_passes"]

    results = models.map_videos(
        "Checking the student", group_by_video(samples), work, bad, teachers=False, windows=True
    )
    for group, result in results:
        if not isinstance(result, VideoError):
            findings += [
                (sample, result[0][sample.key]) for sample in group if sample.key in result[0]
            ]
            passes += result[1]
    passed = {
        v.sample.key: v.guess or ()
        for v in judge(findings, rule._replace(sets=models.sets))
        if v.passed
    }
    seconds = round(time.perf_counter() - started, 3)
    return passed, {
        "samples": len(samples),
        "passed": len(passed),
        "student_passes": passes,
        "seconds": seconds,
    }


def _look(
    video: LoadedVideo, samples: VideoSamples, looks: frozenset[str], by: Role
) -> dict[str, Finding]:
    sets = video.models.sets
    answers = consistency.greedy(video, samples, by, sets)
    columns: dict[str, Sequence[Any]] = {"spans": answers}
    if "agreement" in looks:
        columns["agreement"] = consistency.agreement(video, samples, by, sets)
    if "shift" in looks:
        columns["shift"] = consistency.shift(video, samples, answers, by, sets)
    return {
        s.key: {look: column[at] for look, column in columns.items()}
        for at, s in enumerate(samples)
    }


class _Stores:
    """What a teacher says does not depend on a label, unless that is its hint, so it stays when a sample gets one."""

    def __init__(self, models: ModelSet, folder: Path) -> None:
        self._models, self._folder = models, folder
        self._open: dict[tuple[Teacher, str | None], ScoreStore] = {}

    def recall(self, sample: Sample) -> Finding:
        return self._of(sample).get(sample) or {}

    def keep(self, samples: VideoSamples, findings: dict[str, Finding]) -> None:
        for sample in samples:
            self._of(sample).add([(sample, self.recall(sample) | findings[sample.key])])

    def _of(self, sample: Sample) -> ScoreStore:
        teacher, hint = self._models.teacher_of(sample), self._models.hint if sample.spans else None
        if (teacher, hint) not in self._open:
            address = (
                teacher.name if isinstance(teacher, ChatModel) else None
            )  # its name alone could be any model's
            protocol = [
                teacher.cache_settings(),
                consistency.DRAWS,
                address,
                hint,
                self._models.sets,
            ]
            self._open[teacher, hint] = ScoreStore(
                self._folder, "teacher_check", protocol, by_label=bool(hint)
            )
        return self._open[teacher, hint]
