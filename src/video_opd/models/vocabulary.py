"""The distribution that an answer is drawn from, which is also the one that the loss assumes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from video_opd.errors import UserError
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.devices import send

_NEVER = -1e9  # finite, so that 0 × log 0 is 0 in a KL


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that all models of a job can write, with the same meaning in each."""

    size: int  # output heads have padding rows beyond this
    ends: list[int]  # every way to stop; an answer that stopped ends in the first
    banned: list[int]  # stand-ins for pixels, which would break the prompt that they join

    def log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        """In fp32. All ways to stop count as one, so models that stop differently still agree on when."""
        return self._scores(logits, temperature).log_softmax(-1)

    def choose(self, logits: Tensor, temperature: float, draws: Sequence[float]) -> list[int]:
        """A token for each row: the likeliest at temperature 0, else the one that its draw in [0, 1) hits.

        Draws come from the caller, so an answer does not depend on what else is in the batch.
        """
        if temperature == 0:
            check, chosen = self._allowed(logits, 1).max(-1)
        else:
            cumulative = self._scores(logits, temperature).softmax(-1).double().cumsum_(-1)
            check = cumulative[:, -1]
            aims = send(draws, logits.device, torch.float64) * check
            chosen = torch.searchsorted(cumulative, aims[:, None], right=True)[:, 0]
        tokens = chosen.where(check.isfinite(), -1).tolist()  # the one wait for the device, to see who has ended
        if -1 in tokens:
            raise UserError("The model's output is not finite. If training made it so, lower --learning-rate.")
        return [self.ends[0] if token in self.ends else token for token in tokens]

    def _scores(self, logits: Tensor, temperature: float) -> Tensor:
        scores = self._allowed(logits, temperature)
        if len(self.ends) > 1:
            ends = send(self.ends, logits.device)
            stop = scores[:, ends].logsumexp(-1, keepdim=True)
            scores.index_fill_(1, ends, _NEVER).index_copy_(1, ends[:1], stop)
        return scores

    def _allowed(self, logits: Tensor, temperature: float) -> Tensor:
        """Makes one copy, since a row is as long as the vocabulary."""
        scores = logits[:, : self.size].float() / temperature
        return scores.index_fill_(1, send(self.banned, logits.device, torch.long), _NEVER)


def shared_vocabulary(student: Checkpoint, *teachers: Checkpoint) -> Vocabulary:
    """Refuses a teacher to which the student's token ids would mean something else."""
    models = [student, *teachers]
    ours: dict[str, int] = student.tokenizer.get_vocab()
    size = min(min(len(model.tokenizer), model.config.get_text_config().vocab_size) for model in models)
    for teacher in teachers:
        theirs = teacher.tokenizer.get_vocab()
        # One of the two may have more control tokens at the end, as Qwen3 has over Qwen2.5.
        extra = student.tokenizer.get_added_vocab() | teacher.tokenizer.get_added_vocab()
        for token, index in sorted(ours.items() ^ theirs.items(), key=lambda item: item[1]):
            if index < size or token not in extra:
                raise UserError(
                    f"The student and the teacher have different tokenizers: {token!r} is id "
                    f"{ours.get(token)} in {student.name} and {theirs.get(token)} in {teacher.name}. "
                    "Choose a teacher from the student's family."
                )
    ends = list(dict.fromkeys(token for model in models for token in model.end_tokens))
    if max(ends) >= size:
        raise UserError(
            f"The end token {max(ends)} is not among the {size} tokens that every model can write. "
            "Correct eos_token_id in generation_config.json."
        )
    banned = set().union(*(model.token_ids("video", "image", "vision_start", "vision_end") for model in models))
    return Vocabulary(size, ends, sorted(token for token in banned - set(ends) if token < size))
