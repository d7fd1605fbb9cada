"""A low-rank change to the vision features, which a saved model has in its projector's weights.

It is applied after the projector, and not inside it, so that cached features stay valid.
"""

import torch
from torch import Tensor, nn

RANK = 48


class FeatureAdapter(nn.Module):
    """Turns a visual token x into x + up @ down @ (x − bias), with the projector's own bias.

    It begins as zeros. It is fitted in closed form, and so takes no gradient.
    """

    def __init__(self, projector: nn.Linear, device: torch.device) -> None:
        super().__init__()
        width = projector.out_features
        # Both stay in fp32, since `down` weighs small differences between large numbers.
        self.down = nn.Parameter(torch.zeros(RANK, width, device=device), requires_grad=False)
        self.up = nn.Parameter(torch.zeros(width, RANK, device=device), requires_grad=False)

        self.queries: list[str] = []  # that its rows were fitted for, if that was in this process

        self._bias = torch.zeros(width, device=device)
        if projector.bias is not None:
            self._bias += projector.bias

    @property
    def is_fitted(self) -> bool:
        """Whether it changes the tokens at all."""
        return bool(self.up.any())

    def inputs(self, tokens: Tensor) -> Tensor:
        """Return what `down` is applied to: the tokens without the projector's bias."""
        return tokens.float() - self._bias

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the changed tokens, as tokens × width."""
        cues = self.inputs(tokens) @ self.down.T  # tokens × rank
        return tokens + (cues @ self.up.T).to(tokens.dtype)

    def as_lora(self, projector_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the A and B, on the CPU, of the LoRA on the projector that has the same effect."""
        lora_a = self.down.cpu() @ projector_weight.float()  # rank × the projector's inputs
        return lora_a, self.up.detach().cpu()
