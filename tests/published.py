"""A made-up record in each published format, with the fields that it should give."""

from video_opd.grounding.prompts import DEFAULT_PROMPT

QUERY = "A man's door opens."


def turns(asked, answer="The event happens in 5.0 - 10.0 seconds"):
    said = {"system": "Be brief.", "user": asked, "assistant": answer}
    return [
        {
            "messages": [{"role": role, "content": text} for role, text in said.items()],
            "videos": ["a"],
        }
    ]


RECORDS = [
    (
        "timelens-bench",
        {"a": {"duration": 31.0, "spans": [[5, 10]], "queries": [QUERY]}},
        {"duration": 31},
    ),
    (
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
    (
        "activitynet",
        {"a": {"duration": 9, "timestamps": [[5, 10]], "sentences": [" A man's\ndoor opens."]}},
        {},
    ),
    (
        "tacos",
        {"a": {"timestamps": [[100, 200]], "sentences": [QUERY], "fps": 20, "num_frames": 400}},
        {"duration": 20},
    ),
    (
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
    (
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
    (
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
    (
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
    ("messages", turns("<video>" + DEFAULT_PROMPT.replace("{query}", QUERY)), {}),
    (
        "messages",
        turns(f'<video>\nTo pinpoint the event "{QUERY}" in the video, give "start to end".'),
        {},
    ),
    (
        "messages",
        turns(f"<video>Find the moment.\nQuery: {QUERY}\nUse seconds.", "<answer>5 to 10</answer>"),
        {},
    ),
    (
        "messages",
        turns("Find the event 'the kids' toys fall' in the video."),
        {"query": "the kids' toys fall"},
    ),
    ("messages", turns([{"type": "video"}, {"type": "text", "text": QUERY}]), {}),
]
