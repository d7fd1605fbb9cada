"""The distribution that an answer is drawn from, which is also the one that the loss assumes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.utils.errors import UserError

GREEDY = -1.0  # a draw that asks for the likeliest token

_NEVER = -1e9  # a banned token's logit; it is finite, so that 0 × log 0 is 0 in a KL
_NOT_FINITE = -1  # stands in for the token of a row whose logits are not finite


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that all models of a job can write, with the same meaning in each."""

    size: int  # output heads have padding rows beyond this
    ends: list[int]  # every way to stop; an answer that stopped ends in the first
    banned: list[int]  # stand-ins for pixels, which would break the prompt that they join

    def log_probs(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """Return log-probabilities in fp32, as rows × `size`.

        All ways to stop count as one, so that models that stop differently still agree on when.
        """
        return self._pooled_logits(logits, temperature).log_softmax(-1)

    def choose(self, logits: Tensor, temperature: float, draws: Sequence[float]) -> list[int]:
        """Return each row's token: the one that its draw from [0, 1) hits, or a `GREEDY` choice.

        An answer brings its own draws, one for each token, so it does not depend on what else is
        in the batch.
        """
        # A row's highest logit, or its total probability, is finite only if the row is usable.
        is_all_greedy = max(draws, default=GREEDY) < 0
        if is_all_greedy:
            row_summaries, chosen = self._allowed_logits(logits, 1).max(-1)
        else:
            row_summaries, chosen = self._sample(logits, temperature, draws)

        # This is the one wait for the device, which is needed to see which answers have ended.
        tokens = chosen.where(row_summaries.isfinite(), _NOT_FINITE).tolist()
        if _NOT_FINITE in tokens:
            raise UserError(
                "The model's output is not finite. If training made it so, lower --learning-rate."
            )

        first_end = self.ends[0]
        return [first_end if token in self.ends else token for token in tokens]

    def _sample(
        self, logits: Tensor, temperature: float, draws: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Return each row's total probability, and the token that its draw hits."""
        # rows × size, in fp64 so that the sum over a whole vocabulary loses no rare token.
        cumulative = self._pooled_logits(logits, temperature).softmax(-1).double().cumsum_(-1)

        # Rounding leaves a total slightly off 1, so the draws are scaled to it.
        totals = cumulative[:, -1]
        targets = to_device(draws, logits.device, torch.float64) * totals
        chosen = torch.searchsorted(cumulative, targets[:, None], right=True)[:, 0]

        has_greedy_rows = min(draws) < 0
        if has_greedy_rows:
            likeliest = self._allowed_logits(logits, 1).argmax(-1)
            chosen = chosen.where(targets >= 0, likeliest)
        return totals, chosen

    def _pooled_logits(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """Return the allowed logits, with the probability of all end tokens given to the first."""
        scores = self._allowed_logits(logits, temperature)
        if len(self.ends) > 1:
            ends = to_device(self.ends, logits.device)
            stop_scores = scores[:, ends].logsumexp(-1, keepdim=True)  # rows × 1
            scores.index_fill_(1, ends, _NEVER)
            scores.index_copy_(1, ends[:1], stop_scores)
        return scores

    def _allowed_logits(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """Return the logits over the temperature in fp32, without padding or banned tokens."""
        # All later changes are made in place, since a row is as long as the vocabulary.
        scores = logits[:, : self.size].float() / temperature
        banned = to_device(self.banned, logits.device, torch.long)
        return scores.index_fill_(1, banned, _NEVER)
