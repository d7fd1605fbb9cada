"""A made-up record in each published format, with the sample that it should give."""

from dataclasses import dataclass, field

from video_opd.grounding.prompts import DEFAULT_PROMPT

QUERY = "A man's door opens."


@dataclass(frozen=True)
class PublishedFile:
    """A file with one sample: QUERY about the video "a" from 5 to 10 s, apart from `fields`."""

    format: str
    content: dict | list  # {"a": record}, or [record]
    fields: dict = field(default_factory=dict)


def _chat(question, answer="The event happens in 5.0 - 10.0 seconds"):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "content": answer},
    ]
    return [{"messages": messages, "videos": ["a"]}]


PUBLISHED_FILES = [
    PublishedFile(
        "timelens-bench",
        {"a": {"duration": 31.0, "spans": [[5, 10]], "queries": [QUERY]}},
        {"duration": 31},
    ),
    PublishedFile(
        "timelens-100k",
        [
            {
                "source": "s",
                "video_path": "a",
                "duration": 40.2,
                "events": [{"query": QUERY, "span": [[5.0, 10.0]]}],
            }
        ],
        {"source": "s", "duration": 40.2},
    ),
    PublishedFile(
        "activitynet",
        {"a": {"duration": 9, "timestamps": [[5, 10]], "sentences": [" A man's\ndoor opens."]}},
    ),
    PublishedFile(
        "tacos",
        {"a": {"timestamps": [[100, 200]], "sentences": [QUERY], "fps": 20, "num_frames": 400}},
        {"duration": 20},
    ),
    PublishedFile(
        "qvhighlights",
        [
            {
                "qid": 7,
                "vid": "a",
                "query": QUERY,
                "duration": 150,
                "relevant_windows": [[5, 10], [20, 22]],
            }
        ],
        {"id": "7", "spans": ((5, 10), (20, 22))},
    ),
    PublishedFile(
        "didemo",
        [
            {
                "video": "a",
                "description": QUERY,
                "num_segments": 6,
                "times": [[0, 2], [1, 1], [1, 1]],
            }
        ],
        {"spans": ((5, 10), (5, 10), (0, 15)), "best_of": 3},
    ),
    PublishedFile(
        "time-r1",
        [
            {
                "video": "a",
                "sentence": QUERY,
                "timestamp": [5, 10],
                "qid": "my|s|a",
                "video_start": 60,
                "video_end": 90,
            }
        ],
        {"clip": (60, 90), "source": "s", "duration": 30},
    ),
    PublishedFile(
        "tvgbench",
        [
            {
                "path": "a",
                "question": QUERY,
                "answer": "5-10.0",
                "start": 0,
                "end": 30,
                "duration": 30,
                "source": "x",
            }
        ],
        {"clip": (0, 30), "source": ""},
    ),
    PublishedFile("messages", _chat("<video>" + DEFAULT_PROMPT.replace("{query}", QUERY))),
    PublishedFile(
        "messages",
        _chat(f'<video>\nTo pinpoint the event "{QUERY}" in the video, give "start to end".'),
    ),
    PublishedFile(
        "messages",
        _chat(f"<video>Find the moment.\nQuery: {QUERY}\nUse seconds.", "<answer>5 to 10</answer>"),
    ),
    PublishedFile(
        "messages",
        _chat("Find the event 'the kids' toys fall' in the video."),
        {"query": "the kids' toys fall"},
    ),
    PublishedFile("messages", _chat([{"type": "video"}, {"type": "text", "text": QUERY}])),
]
