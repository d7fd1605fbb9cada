"""The distribution that an answer is drawn from, which is also the one that the loss assumes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.utils.errors import UserError

GREEDY = -1.0
_NEVER = -1e9  # finite, so that 0 × log 0 is 0 in a KL


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that all models of a job can write, with the same meaning in each."""

    size: int  # output heads have padding rows beyond this
    ends: list[int]  # every way to stop; an answer that stopped ends in the first
    banned: list[int]  # stand-ins for pixels, which would break the prompt that they join

    def log_probs(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """In fp32. All ways to stop count as one, so models that stop differently still agree on when."""
        return self._scores(logits, temperature).log_softmax(-1)

    def choose(self, logits: Tensor, temperature: float, draws: Sequence[float]) -> list[int]:
        """A token for each row: the one that its draw from [0, 1) hits, or for a draw of GREEDY the likeliest.

        An answer has its own draws, one for each place, so it does not depend on what else is in the pass.
        """
        if max(draws, default=-1) < 0:
            check, chosen = self._allowed(logits, 1).max(-1)
        else:
            cumulative = self._scores(logits, temperature).softmax(-1).double().cumsum_(-1)
            check = cumulative[:, -1]
            aims = to_device(draws, logits.device, torch.float64) * check
            chosen = torch.searchsorted(cumulative, aims[:, None], right=True)[:, 0]
            if min(draws) < 0:
                chosen = chosen.where(aims >= 0, self._allowed(logits, 1).argmax(-1))
        tokens = chosen.where(
            check.isfinite(), -1
        ).tolist()  # the one wait for the device, to see who has ended
        if -1 in tokens:
            raise UserError(
                "The model's output is not finite. If training made it so, lower --learning-rate."
            )
        return [self.ends[0] if token in self.ends else token for token in tokens]

    def _scores(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        scores = self._allowed(logits, temperature)
        if len(self.ends) > 1:
            ends = to_device(self.ends, logits.device)
            stop = scores[:, ends].logsumexp(-1, keepdim=True)
            scores.index_fill_(1, ends, _NEVER).index_copy_(1, ends[:1], stop)
        return scores

    def _allowed(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """Makes one copy, since a row is as long as the vocabulary."""
        scores = logits[:, : self.size].float() / temperature
        return scores.index_fill_(1, to_device(self.banned, logits.device, torch.long), _NEVER)
