"""The results of `ground` and `label` as text."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from video_opd.grounding.spans import Span
from video_opd.labelling.ground_outputs import GroundEntry, footage_notes
from video_opd.labelling.label_outputs import Contradiction, LabelReport
from video_opd.utils.errors import printable, quote_names

_TIMELINE_WIDTH = 48  # in characters
_MAX_QUERY_LENGTH = 60

# By the status of an entry that has no span.
_NO_SPAN_REASONS = {
    "absent": "does not happen, says the model",
    "incomplete": "not found in the part that could be read",
    "reversed": "no span: the answer ends before it starts",
    "unparsed": "no span in the answer",
}


def format_groundings(entries: Sequence[GroundEntry]) -> str:
    """Return the answers about each video, with a timeline. One video's entries come together."""
    entries_by_video = []
    for _, video_entries in groupby(entries, key=lambda entry: entry["video"]):
        entries_by_video.append(list(video_entries))

    blocks = []
    for group in entries_by_video:
        block = _format_video(group)

        # A single video is the one that the user has just named.
        if len(entries_by_video) > 1:
            video = printable(group[0]["video"])
            block = f"{video}\n{block}"
        blocks.append(block)
    return "\n\n".join(blocks)


def format_labelling(report: LabelReport) -> str:
    """Return what `label` wrote, and the existing labels that the model contradicts."""
    written = f"Wrote {report['samples']} samples of {report['videos']} videos to {report['out']}."
    labelled = f"The model labelled {report['labelled']} of those, {report['absent']} as absent."
    unsure = f"Training leaves out {report['unsure']} of them, whose confidence is too low."

    lines = [f"{written} {labelled} {unsure}"]
    if "setup" in report:
        lines.append(f"Label Studio's labelling setup for them is {report['setup']}")
    if report["bad_videos"]:
        lines.append(f"Videos that could not be used: {len(report['bad_videos'])}.")

    if report["contradicted"]:
        lines.append(f"Labels that the model contradicts: {len(report['contradicted'])}.")
    for contradiction in report["contradicted"]:
        lines.append(_describe_contradiction(contradiction))
    return "\n".join(lines)


def _format_video(entries: Sequence[GroundEntry]) -> str:
    """Return each answer about one video, and then all of them on one timeline."""
    # If a video cannot be read, all of its entries have the same error.
    if "error" in entries[0]:
        return printable(entries[0]["error"])
    duration = entries[0]["duration"]
    assert duration is not None

    lines = []
    for entry in entries:
        answer = _describe_answer(entry, duration)
        lines.append(printable(f"{entry['query']}: {answer}"))
    lines += _notes(entries)

    # The timeline reaches to the end of what should have been there, even if reading stopped early.
    for _, unread_end in entries[0].get("unread", ()):
        duration = max(duration, unread_end)

    # 0 s                8.0 s
    # ......######............  the red square
    start_label = "0 s"
    end_label = f"{duration:.1f} s".rjust(_TIMELINE_WIDTH - len(start_label))
    lines += ["", start_label + end_label]
    for entry in entries:
        query = printable(entry["query"])[:_MAX_QUERY_LENGTH]
        lines.append(f"{_timeline(entry, duration)}  {query}")
    return "\n".join(lines)


def _notes(entries: Sequence[GroundEntry]) -> list[str]:
    """Return each note on a video once. One that is not about all of its queries names them."""
    queries_by_note = defaultdict(list)
    for entry in entries:
        unread = entry.get("unread", ())
        remarks = entry.get("remarks", ())
        for note in footage_notes(unread, remarks):
            queries_by_note[note].append(entry["query"])

    lines = []
    for note, queries in queries_by_note.items():
        if len(queries) < len(entries):
            lines.append(printable(f"{note} (For {quote_names(queries)}.)"))
        else:
            lines.append(printable(note))
    return lines


def _describe_answer(entry: GroundEntry, duration: float) -> str:
    """Return an entry's spans with their confidences, or why it has none."""
    if not entry["spans"]:
        return _explain_no_span(entry)

    # There is a confidence for every span, or for none.
    descriptions = [_format_span(span) for span in entry["spans"]]
    for index, confidence in enumerate(entry["confidences"]):
        descriptions[index] += f" ({confidence:.2f})"

    text = ", ".join(descriptions)
    latest_start, _ = max(entry["spans"])
    if latest_start >= duration:
        text += " (past the video's end)"
    return text


def _explain_no_span(entry: GroundEntry) -> str:
    # The model did give spans, but all are below the confidence threshold.
    if "held_back" in entry:
        return f"no span is sure enough; the best has a confidence of {entry['held_back']:.2f}"

    # The model's own words are added unless they say no more than the reason does.
    reason = _NO_SPAN_REASONS[entry["status"]]
    if entry["answer"] in ("", "none") or entry["status"] == "incomplete":
        return reason
    return f"{reason}: {entry['answer']!r}"


def _timeline(entry: GroundEntry, duration: float) -> str:
    """Return a line that stands for the whole video, with # for a span and ? for unread footage."""
    cells = ["."] * _TIMELINE_WIDTH

    # The spans come last, so that they are drawn over the unread footage.
    spans_by_sign = {
        "?": entry.get("unread", []),
        "#": entry["spans"],
    }
    for sign, spans in spans_by_sign.items():
        for span in spans:
            for cell in _cells_of(span, duration):
                cells[cell] = sign
    return "".join(cells)


def _cells_of(span: Span, duration: float) -> range:
    start, end = span
    first_cell = int(start / duration * _TIMELINE_WIDTH)
    end_cell = math.ceil(end / duration * _TIMELINE_WIDTH)

    # Even the shortest span gets one cell, and a span may reach beyond the video.
    end_cell = max(end_cell, first_cell + 1)
    return range(max(first_cell, 0), min(end_cell, _TIMELINE_WIDTH))


def _describe_contradiction(contradiction: Contradiction) -> str:
    # Data that was given in memory has no file.
    place = f"line {contradiction['line']}"
    if contradiction["file"]:
        place = f"{contradiction['file']}, {place}"

    query = contradiction["query"][:_MAX_QUERY_LENGTH]
    label = _format_spans(contradiction["label"])
    answer = _format_spans(contradiction["spans"])
    return printable(
        f"  {place}: {contradiction['video']}, {query!r} is labelled {label}, "
        f"and the model says {answer} ({contradiction['confidence']:.2f})"
    )


def _format_spans(spans: Sequence[Span]) -> str:
    if not spans:
        return "none"
    return ", ".join(_format_span(span) for span in spans)


def _format_span(span: Span) -> str:
    """Return a span to the millisecond, without needless zeros, such as "2 - 4.25 s"."""
    start, end = span
    start = round(start, 3)
    end = round(end, 3)
    return f"{start:.10g} - {end:.10g} s"
