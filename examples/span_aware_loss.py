"""Distil with a teacher loss of your own, which weights an answer by how wrong its span is.

    python examples/span_aware_loss.py --student STUDENT --teacher TEACHER \
        --data train.jsonl --out runs/span-aware

From this folder, `video-opd train --teacher-loss span_aware_loss:span_aware_kl ...` does the same.
"""

import argparse

import torch

import video_opd

# The weight of an answer whose span is exactly right. One that misses entirely has weight 1.
MIN_WEIGHT = 0.1


def span_aware_kl(inputs: video_opd.LossInputs) -> torch.Tensor:
    """Return each token's reverse KL to the teacher, scaled down as far as its answer is right."""
    student = inputs.student_log_probs  # tokens × vocabulary
    teacher = inputs.teacher_log_probs
    token_kl = (student.exp() * (student - teacher)).sum(dim=-1)

    answer_weights = []
    for answer in inputs.answers:
        # An unlabelled sample has no IoU, and keeps its full weight.
        iou = answer.iou or 0.0
        answer_weights.append(1 - (1 - MIN_WEIGHT) * iou)

    # The tokens of all the answers come in one row, and each knows the index of its answer.
    token_weights = token_kl.new_tensor(answer_weights)[inputs.answer_indices]
    return token_weights * token_kl


def main() -> None:
    """Train with the loss above."""
    parser = argparse.ArgumentParser(description="Distil with a span-aware teacher loss.")
    parser.add_argument("--student", required=True, help="a hub name or a folder")
    parser.add_argument("--teacher", required=True, help="a model with the student's tokenizer")
    parser.add_argument("--data", required=True, help="the labelled samples")
    parser.add_argument("--out", required=True, help="a folder for the run")
    parser.add_argument("--steps", type=int, help="by default, one pass over the data")
    arguments = parser.parse_args()

    run = video_opd.train(
        student=arguments.student,
        teacher=arguments.teacher,
        data=arguments.data,
        out=arguments.out,
        steps=arguments.steps,
        teacher_loss=span_aware_kl,
    )
    print(f"The trained model is in {run['model']}.")


if __name__ == "__main__":
    main()
