"""Qwen3.5's linear attention, the gated delta rule, continued from any state.

Three in four of its layers keep no keys. They pass each token through a short convolution, and
then write it into a matrix, the *memory*, which fades a little with every token. So no mask can
keep completions apart here. Each needs a row of its own, which starts from a copy of the state.

The weights and the rule's kernel are transformers' own. That kernel is from flash-linear-attention
(fla), if that is installed and passes the self-check.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from video_opd.distributed.devices import to_device
from video_opd.engine.states import RecurrentState


class DeltaRule:
    """One layer's linear attention, in three steps: `project`, `advance` and `output`.

    Only `advance` carries anything from token to token, so the other two take tokens in any order.
    """

    def __init__(self, module: Any, *, uses_fla: bool) -> None:
        self._module = module
        self._uses_fla = uses_fla
        self._reach = module.conv_kernel_size - 1  # how many earlier tokens the convolution reads
        self.width: int = module.value_dim  # of a token's output from `advance`

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's inputs for `advance`, and its gate for `output`."""
        module = self._module

        # A sharded model expects its linear layers to be called in this order.
        heads = module.in_proj_qkv(hidden)
        gate = module.in_proj_z(hidden)
        strength = module.in_proj_b(hidden)
        fading = module.in_proj_a(hidden)
        return torch.cat([heads, strength, fading], dim=-1), gate

    def blank_state(self, inputs: Tensor) -> RecurrentState:
        """Return the state before the first token, for one row."""
        module = self._module
        memory_shape = (1, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        return RecurrentState(
            recent_inputs=inputs.new_zeros(1, self._reach, module.conv_dim),
            memory=inputs.new_zeros(memory_shape, dtype=torch.float32),
        )

    def advance(
        self, inputs: Tensor, lengths: Sequence[int], state: RecurrentState
    ) -> tuple[Tensor, RecurrentState]:
        """Read rows × tokens of inputs, and return each token's output and each row's new state.

        The rows are padded on the right, and `lengths` counts their real tokens.
        """
        module = self._module
        head_count = module.num_v_heads
        row_count, token_count, _ = inputs.shape
        device = inputs.device

        part_widths = [module.conv_dim, head_count, head_count]  # as `project` has joined them
        heads, strength, fading = inputs.split(part_widths, dim=-1)

        # rows × (reach + tokens) × channels
        history = torch.cat([state.recent_inputs, heads], dim=1)
        query, key, value = self._convolve(history)

        real_lengths = to_device(lengths, device)[:, None]
        is_padding = torch.arange(token_count, device=device) >= real_lengths
        is_padding = is_padding[..., None]  # rows × tokens × 1

        # Both are rows × tokens × heads. Padding writes nothing, and lets nothing fade.
        beta = strength.sigmoid().masked_fill(is_padding, 0)
        rate = functional.softplus(fading.float() + module.dt_bias)
        log_decay = -module.A_log.float().exp() * rate
        log_decay = log_decay.masked_fill(is_padding, 0)

        kernel = self._kernel(token_count)
        output, memory = kernel(
            query,
            key,
            value,
            g=log_decay,
            beta=beta,
            initial_state=state.memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )

        # The next token's convolution reads each row's last real inputs.
        rows = torch.arange(row_count, device=device)[:, None]
        columns = real_lengths + torch.arange(self._reach, device=device)
        recent_inputs = history[rows, columns]
        return output.flatten(2), RecurrentState(recent_inputs, memory)

    def output(self, recalled: Tensor, gate: Tensor) -> Tensor:
        """Return the layer's output for what `advance` gave, as rows × tokens × hidden size."""
        module = self._module
        by_head = (-1, module.head_v_dim)  # since the norm takes each head by itself
        gated = module.norm(recalled.reshape(by_head), gate.reshape(by_head))
        return module.out_proj(gated.view_as(gate))

    def _convolve(self, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each as rows × tokens × heads × width."""
        module = self._module
        convolved = functional.conv1d(
            history.transpose(1, 2), module.conv1d.weight, groups=module.conv_dim
        )
        activated = functional.silu(convolved).transpose(1, 2)
        part_widths = [module.key_dim, module.key_dim, module.value_dim]
        query, key, value = activated.split(part_widths, dim=-1)

        query = query.unflatten(2, (-1, module.head_k_dim))
        key = key.unflatten(2, (-1, module.head_k_dim))
        value = value.unflatten(2, (-1, module.head_v_dim))

        # Several value heads may share one key head.
        repeats = module.num_v_heads // module.num_k_heads
        query = query.repeat_interleave(repeats, dim=2)
        key = key.repeat_interleave(repeats, dim=2)
        return query, key, value

    def _kernel(self, token_count: int) -> Any:
        modeling: Any = inspect.getmodule(type(self._module))

        # The kernel for single tokens is far quicker, but fla's has no backward pass.
        if token_count == 1 and not torch.is_grad_enabled():
            dispatcher = modeling.torch_recurrent_gated_delta_rule
        else:
            dispatcher = modeling.torch_chunk_gated_delta_rule

        # transformers wraps its plain function in one that calls fla, if that is installed.
        return dispatcher if self._uses_fla else inspect.unwrap(dispatcher)


class Branches:
    """Runs of tokens, taken out of a pass so that each gets a row of its own, and put back.

    A run is a list of indices among the pass's tokens. Runs may share tokens, as answers share
    their question.
    """

    def __init__(self, runs: Sequence[Sequence[int]], device: torch.device) -> None:
        self.lengths = [len(run) for run in runs]
        width = max(self.lengths)

        padded_runs = []
        cell_of_token: dict[int, int] = {}  # a cell is an index into the rows, laid end to end
        for row, run in enumerate(runs):
            padding = [0] * (width - len(run))
            padded_runs.append([*run, *padding])
            for column, token in enumerate(run):
                cell = row * width + column
                cell_of_token.setdefault(token, cell)

        self._runs = to_device(padded_runs, device)
        self._tokens = to_device(list(cell_of_token), device)
        self._cells = to_device(list(cell_of_token.values()), device)

    def gather(self, inputs: Tensor) -> Tensor:
        """Return the runs' inputs, as runs × the longest run × width."""
        return inputs.flatten(0, 1)[self._runs]

    def scatter(self, outputs: Tensor, into: Tensor) -> Tensor:
        """Return `into`, which has a line for each of the pass's tokens, with the runs' outputs."""
        token_outputs = outputs.flatten(0, 1)[self._cells]
        return into.index_copy(0, self._tokens, token_outputs)


def stack_states(states: Sequence[RecurrentState]) -> RecurrentState:
    """Return single rows' states as the state of a batch."""
    recent_inputs, memories = zip(*states, strict=True)
    return RecurrentState(torch.cat(recent_inputs), torch.cat(memories))


def unstack_states(state: RecurrentState) -> list[RecurrentState]:
    """Return the state of each of a batch's rows."""
    recent_inputs = state.recent_inputs.split(1)
    memories = state.memory.split(1)
    return [RecurrentState(*row) for row in zip(recent_inputs, memories, strict=True)]
