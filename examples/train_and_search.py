"""Use the Python API from end to end: train on labels, evaluate, and search a long video.

    python examples/train_and_search.py --student STUDENT --data train.jsonl \
        --test-data test.jsonl --out runs/first --video long.mp4 "a dog jumps" "a door opens"

After a stop, the same command resumes.
"""

import argparse
from pathlib import Path

import video_opd


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description="Train a model, evaluate it, and search a video.")
    parser.add_argument("--student", required=True, help="a hub name or a folder")
    parser.add_argument("--teacher", help="a model that supervises the unlabelled samples, if any")
    parser.add_argument("--data", required=True, help="the samples to train on")
    parser.add_argument("--test-data", required=True, help="the labelled samples to evaluate on")
    parser.add_argument("--out", required=True, type=Path, help="a folder for the run")
    parser.add_argument("--steps", type=int, help="by default, one pass over the data")
    parser.add_argument("--video", required=True, help="a video of any length")
    parser.add_argument("queries", nargs="+", help="the events to find in it")
    return parser.parse_args()


def print_step(metrics: dict) -> None:
    """Print one training step's loss. This is also the place to feed a dashboard."""
    print(f"step {metrics['step']}: loss {metrics['loss']}")


def main() -> None:
    """Train, evaluate and search."""
    arguments = parse_arguments()

    # Every flag of `video-opd train` is a keyword here.
    run = video_opd.train(
        method="mixed",
        student=arguments.student,
        teacher=arguments.teacher,
        data=arguments.data,
        out=arguments.out,
        steps=arguments.steps,
        on_step=print_step,
    )

    # A Grounder keeps the trained model loaded, for both the evaluation and the search.
    grounder = video_opd.Grounder(run)
    scores = video_opd.evaluate(grounder, arguments.test_data, out=arguments.out / "eval")
    print(f"mIoU: {scores['miou']:.1f}")
    print(f"Report: {video_opd.write_report(run)}")

    # A video that is longer than the model's window is searched in sliding windows.
    for grounding in grounder.ground(arguments.video, arguments.queries):
        if not grounding.spans:
            print(f"{grounding.query}: not found")
        for span, confidence in zip(grounding.spans, grounding.confidences, strict=True):
            print(f"{grounding.query}: {span.start:.1f} to {span.end:.1f} s ({confidence:.2f})")


if __name__ == "__main__":
    main()
