"""Why samples are not chosen."""

DROPPED = {
    "faulty": "are faulty",
    "unlabelled": "have no label to check the teacher by",
    "bad_video": "have a missing or unreadable video",
    "unreliable": "are ones that the teacher gets wrong, or that fail its check",
    "skipped": "could not be chosen whatever the teacher's score, so it skipped them",
    "passed_over": "were passed over for others",
}


def explain(dropped: dict[str, int]) -> str:
    return "; ".join(f"{number} {DROPPED[reason]}" for reason, number in dropped.items() if number)
