"""Select samples with a sampler of your own, which takes at most one query from each video.

    python examples/one_query_per_video.py --student STUDENT --teacher TEACHER \
        --data pool.jsonl --count 500 --out runs/spread

From this folder, `--sampler one_query_per_video:one_per_video` gives the same sampler to
`video-opd select` or `video-opd train`.
"""

import argparse

import video_opd


def one_per_video(candidates: list[video_opd.Candidate], count: int) -> list[video_opd.Candidate]:
    """Return the best candidate of each of the best `count` videos.

    The candidates are those that the teacher gets right, from the largest disagreement down. Each
    has its `sample`, `teacher_iou`, `student_iou` and `disagreement`.
    """
    best_by_video = {}
    for candidate in candidates:
        best_by_video.setdefault(candidate.sample.video, candidate)

    # A sampler may return fewer than `count`, as this one does if there are fewer videos.
    return list(best_by_video.values())[:count]


def main() -> None:
    """Train on the samples that the sampler above picks."""
    parser = argparse.ArgumentParser(description="Distil on one query from each video.")
    parser.add_argument("--student", required=True, help="a hub name or a folder")
    parser.add_argument("--teacher", required=True, help="a model with the student's tokenizer")
    parser.add_argument("--data", required=True, help="the labelled samples to choose from")
    parser.add_argument("--count", required=True, type=int, help="how many to choose, at most")
    parser.add_argument("--out", required=True, help="a folder for the run")
    parser.add_argument("--steps", type=int, help="by default, one pass over the chosen samples")
    arguments = parser.parse_args()

    run = video_opd.train(
        student=arguments.student,
        teacher=arguments.teacher,
        data=arguments.data,
        out=arguments.out,
        steps=arguments.steps,
        select=arguments.count,
        sampler=one_per_video,
        other_queries=False,  # by default, a chosen video's other queries are trained on too
    )
    print(f"The trained model is in {run['model']}.")


if __name__ == "__main__":
    main()
