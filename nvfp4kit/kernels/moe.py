"""MoE: the grouped GEMM with its activation, and the weighted sum. Both can be held in a graph.

A pair is one token with one of its chosen experts. Its row of a product is summed over K in one
order, whichever pairs share its tile.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.nvfp4 import NVFP4Tensor, tile_shapes
from nvfp4kit.kernels.activations import activation, activation_torch, gated_activation
from nvfp4kit.kernels.cpu_graph import recorded_calls
from nvfp4kit.kernels.dense import Epilogue, SplitSum, matmul, matmul_torch
from nvfp4kit.kernels.inputs import int8_inputs, round_to_fp8
from nvfp4kit.kernels.int8 import int8_matmul_torch
from nvfp4kit.kernels.ops import backward_of, body, check, library_op


class Stack(NamedTuple):
    """One weight [n, K] for each expert: in NVFP4, in FP8 or dense."""

    values: Tensor  # NVFP4 code tiles end to end, or [experts, n, K]
    scale_tiles: Tensor | None = None  # of NVFP4
    # [experts, parts], one for each equal run of rows. NVFP4 divides by it and FP8 multiplies.
    scales: Tensor | None = None
    bias: Tensor | None = None  # [experts, parts, n / parts], with any strides
    row_steps: Tensor | None = None  # [experts * n, 1], if NVFP4 is multiplied in INT8
    input_scales: Tensor | None = None  # [1] or [experts, parts]. Else each token has its own.
    rounds_inputs: bool = False  # to FP8, for FP8 weights. Hopper then uses its FP8 tensor cores.

    @property
    def experts(self) -> int:
        return len(self.values if self.scales is None else self.scales)

    @property
    def outputs(self) -> int:
        tiled = self.scale_tiles is not None
        return 16 * len(self.values) // self.experts if tiled else self.values.shape[1]

    def dense(self, expert: int) -> Tensor:
        """One expert's weight in FP32."""
        weight = self.weight(expert)
        return weight if isinstance(weight, Tensor) else weight.dequantize()

    def weight(self, expert: int) -> Tensor | NVFP4Tensor:
        if self.scales is None:
            return self.values[expert].float()
        n = self.outputs
        scales = self.scales[expert].float().repeat_interleave(n // self.scales.shape[1])[:, None]
        if self.scale_tiles is None:
            return self.values[expert].float() * scales
        own, k = slice(expert * n // 16, (expert + 1) * n // 16), self.values.shape[1] // 2
        return NVFP4Tensor(self.values[own], self.scale_tiles[own], scales, (n, k))


class Gate(NamedTuple):
    """What follows an expert's first product: `act(y)`, or a GLU of its halves, gate and up:

        act(min(gate, limit)) * (clamp(up, -limit, limit) + shift)

    With an `alpha`, act(x) is Swish: x * sigmoid(alpha * x).
    """

    name: str = ""  # of an activation, if any
    glu: bool = False
    limit: float = 0.0  # or none
    alpha: float = 0.0
    shift: float = 0.0

    def __call__(self, y: Tensor, act: Callable[[Tensor, str], Tensor] = activation) -> Tensor:
        if not self.glu:
            return act(y, self.name) if self.name else y
        gate, up = y.chunk(2, -1)
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        up = up + self.shift if self.shift else up
        if self.alpha:
            return gate * act(gate * self.alpha, "sigmoid") * up
        fused = act is activation
        return gated_activation(gate, up, self.name) if fused else act(gate, self.name) * up

    def twin(self, y: Tensor) -> Tensor:
        return self(y, activation_torch)


NO_GATE = Gate()


def pairs_by_expert(choices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that was chosen, with the numbers of its pairs."""
    picked, order = choices.flatten().sort(stable=True)
    experts, counts = picked.unique_consecutive(return_counts=True)
    return zip(experts.tolist(), order.split(counts.tolist()), strict=True)


def with_input_scales(x: Tensor, scales: Tensor | None, choices: Tensor) -> tuple[Tensor, Any]:
    """If experts have scales of their own, each pair needs a row of x, and has a row of those."""
    if scales is None or scales.ndim < 2:
        return x, scales
    return x.repeat_interleave(choices.numel() // max(len(x), 1), 0), scales[choices.flatten(), :1]


def rounded_inputs(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    if not stack.rounds_inputs:
        return x
    x, scales = with_input_scales(x, stack.input_scales, choices)
    if scales is None or scales.ndim < 2:
        return round_to_fp8(x, scales)
    return (round_to_fp8(x / scales, scales.new_ones(1)) * scales).to(x.dtype)


def grouped_matmul_torch(x: Tensor, stack: Stack, choices: Tensor, gate: Gate = NO_GATE) -> Tensor:
    x = rounded_inputs(x, stack, choices)
    y, repeats = x.new_empty(choices.numel(), stack.outputs), choices.numel() // max(len(x), 1)
    for expert, pairs in pairs_by_expert(choices):
        rows, bias = (
            x[pairs // repeats],
            None if stack.bias is None else stack.bias[expert].flatten(),
        )
        if stack.row_steps is None:
            y[pairs] = matmul_torch(rows, stack.dense(expert).T, bias)
        else:
            y[pairs] = int8_matmul_torch(rows, stack.weight(expert), bias)  # type: ignore[arg-type]
    return gate.twin(y)


def _backward(needed: Any, gradients: Any, x: Tensor, choices: Tensor, *rest: Any) -> Any:
    stack, gate, (gradient,) = Stack(*rest[:7]), Gate(*rest[7:]), gradients
    if gate.name:
        (gradient,) = torch.func.vjp(gate.twin, grouped_matmul(x, stack, choices))[1](gradient)
    repeats = choices.numel() // max(len(x), 1)
    to_pairs = x.new_empty(choices.numel(), x.shape[1])
    to_values = torch.zeros_like(stack.values) if needed[2] else None
    to_bias = torch.zeros_like(stack.bias) if stack.bias is not None and needed[5] else None
    for expert, pairs in pairs_by_expert(choices):
        own = gradient[pairs]
        to_pairs[pairs] = matmul(own, stack.dense(expert).to(x.dtype))
        if to_values is not None:
            to_values[expert] = matmul(own.T, x[pairs // repeats])
        if to_bias is not None:
            to_bias[expert] = own.sum(0).view(to_bias.shape[1:])
    to_x = to_pairs.view(len(x), repeats, x.shape[1]).sum(1)
    return to_x, None, to_values, None, None, to_bias, None, None, None, *(None for _ in gate)


def _fake(x: Tensor, choices: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(choices.numel(), Stack(*rest[:7]).outputs // (1 + Gate(*rest[7:]).glu))


@library_op(_fake, _backward)
def _grouped_matmul(
    x: Tensor, choices: Tensor, values: Tensor, scale_tiles: Tensor | None, scales: Tensor | None,
    bias: Tensor | None, row_steps: Tensor | None, input_scales: Tensor | None, rounds_inputs: bool,
    name: str, glu: bool, limit: float, alpha: float, shift: float,
) -> Tensor:  # fmt: skip
    stack = Stack(values, scale_tiles, scales, bias, row_steps, input_scales, rounds_inputs)
    gate = Gate(name, glu, limit, alpha, shift)
    if scale_tiles is None:
        fits = values.shape[2] == x.shape[1] and (scales is not None or values.dtype == x.dtype)
    else:
        fits = (values.shape, scale_tiles.shape) == tile_shapes(16 * len(values), x.shape[1])
    if not fits:
        raise InputError(f"{x.dtype} of shape {list(x.shape)} does not fit these experts")
    if not choices.numel():
        return _fake(x, choices, *stack, *gate)
    choices = choices.contiguous().long()
    if x.is_cuda:
        return body("moe", x).grouped_matmul(x, stack, choices, gate)
    # A graph cannot look at values. The kernels clamp a choice, so they never read astray.
    if recorded_calls.get() is None and not 0 <= choices.min() <= choices.max() < stack.experts:
        raise InputError(f"there are only {stack.experts} experts to choose from")
    if row_steps is not None:
        weight, bias = (
            (values, scale_tiles, row_steps, scales),
            bias if bias is None else bias.contiguous(),
        )
        return gate(body("int8", x).multiply(int8_inputs(x), weight, bias, stack.outputs, choices))
    return gate(body("matmul", x).grouped_matmul(rounded_inputs(x, stack, choices), stack, choices))


def grouped_matmul(x: Tensor, stack: Stack, choices: Tensor, gate: Gate = NO_GATE) -> Tensor:
    """For each pair, `gate` of its row times its expert's weight, plus the bias. `choices` is
    [tokens, k], and x has a row for each token or for each pair."""
    check("grouped_matmul", x, choices, *stack[:-1])
    if x.ndim != 2 or choices.ndim != 2 or len(x) not in (len(choices), choices.numel()):
        raise InputError(f"x of shape {list(x.shape)} does not fit choices {list(choices.shape)}")
    return _grouped_matmul(x, choices, *stack, *gate)


def combine_torch(outputs: Tensor, weights: Tensor) -> Tensor:
    weighted = outputs.unflatten(0, weights.shape).float() * weights[..., None].float()
    return sum(weighted.unbind(1)[1:], weighted[:, 0]).to(outputs.dtype)


@library_op(lambda y, weights: y.new_empty(len(weights), y.shape[1]), backward_of(combine_torch))
def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """Each token adds its experts' outputs [pairs, n] in its own order of choice."""
    if outputs.is_cuda and outputs.numel():
        return body("moe", outputs).combine(outputs, weights)
    return combine_torch(outputs, weights)


def combine_with(shared: Tensor | SplitSum, outputs: Tensor, weights: Tensor) -> Tensor:
    """`combine(outputs, weights) + shared`, in one GPU kernel."""
    if outputs.is_cuda:
        return body("moe", outputs).combine(outputs, weights, shared)
    return combine_torch(outputs, weights) + shared  # type: ignore[operator]


def combined_matmul(x: Tensor, stack: Stack, choices: Tensor, weights: Tensor) -> Tensor | SplitSum:
    """`combine` of `grouped_matmul`. For few tokens a GPU leaves the sum to the next kernel."""
    if x.is_cuda and len(choices) <= 16:
        given = choices.contiguous().long(), NO_GATE, weights.contiguous()
        parts = body("moe", x).grouped_matmul(x, stack, *given)
        return SplitSum(parts, Epilogue(None, None, None), x.dtype)
    return combine(grouped_matmul(x, stack, choices), weights)
