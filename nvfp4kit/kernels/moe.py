"""MoE: top-k routing, the grouped GEMM, and the weighted sum. All can be held in a CUDA graph.

A pair is one token with one of its chosen experts. Its row of a product is summed over K in one
order, whichever pairs share its tile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.nvfp4 import NVFP4Tensor, tile_shapes
from nvfp4kit.kernels.dense import matmul
from nvfp4kit.kernels.gemm import joined_matmul
from nvfp4kit.kernels.ops import backward_of, body, check, library_op
from nvfp4kit.kernels.probabilities import softmax
from nvfp4kit.kernels.reduce import row_sum


class Stack(NamedTuple):
    """The tiles of weights [n, K] end to end. Each equal part of one has a tensor scale."""

    code_tiles: Tensor
    scale_tiles: Tensor
    global_scales: Tensor  # [experts, parts]

    @property
    def outputs(self) -> int:
        return 16 * len(self.code_tiles) // len(self.global_scales)

    def parts(self, expert: int) -> list[NVFP4Tensor]:
        count = self.global_scales.shape[1]
        groups, k = self.outputs // 16 // count, self.code_tiles.shape[1] // 2
        places = (
            slice(at * groups, (at + 1) * groups)
            for at in range(expert * count, (expert + 1) * count)
        )
        return [
            NVFP4Tensor(self.code_tiles[own], self.scale_tiles[own], scale, (16 * groups, k))
            for own, scale in zip(places, self.global_scales[expert, :, None], strict=True)
        ]


def _by_expert(x: Tensor, choices: Tensor, width: int, multiply: Any) -> Tensor:
    picked, order = choices.flatten().sort(stable=True)
    experts, counts = picked.unique_consecutive(return_counts=True)
    rows = x[order // (len(order) // len(x))].split(counts.tolist())
    y = x.new_empty(len(order), width)
    y[order] = torch.cat([multiply(*pair) for pair in zip(rows, experts.tolist(), strict=True)])
    return y


def _dense(stack: Stack, expert: int, dtype: torch.dtype) -> Tensor:
    return torch.cat([part.dequantize(dtype) for part in stack.parts(expert)])


def grouped_matmul_torch(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    def multiply(rows: Tensor, expert: int) -> Tensor:
        return (rows.float() @ _dense(stack, expert, torch.float32).T).to(x.dtype)

    return _by_expert(x, choices, stack.outputs, multiply)


def _backward(needed: Any, gradients: Any, x: Tensor, choices: Tensor, *parts: Tensor) -> Any:
    def multiply(rows: Tensor, expert: int) -> Tensor:
        return matmul(rows, _dense(Stack(*parts), expert, x.dtype))

    pairs = _by_expert(gradients[0], choices, x.shape[1], multiply)
    return pairs.view(len(x), -1, x.shape[1]).sum(1), None, None, None, None


@library_op(
    lambda x, choices, *parts: x.new_empty(choices.numel(), Stack(*parts).outputs), _backward
)
def _grouped_matmul(
    x: Tensor, choices: Tensor, code_tiles: Tensor, scale_tiles: Tensor, global_scales: Tensor
) -> Tensor:
    stack = Stack(code_tiles, scale_tiles, global_scales)
    if (code_tiles.shape, scale_tiles.shape) != tile_shapes(16 * len(code_tiles), x.shape[1]):
        raise InputError(f"x of shape {list(x.shape)} does not fit these experts")
    if not choices.numel():
        return x.new_empty(0, stack.outputs)
    if x.is_cuda:
        return body("moe", x).grouped_matmul(x, stack, choices.flatten().contiguous())

    def multiply(rows: Tensor, expert: int) -> Tensor:
        return torch.cat([joined_matmul(rows, w, None, 0) for w in stack.parts(expert)], 1)

    if not 0 <= choices.min() <= choices.max() < len(global_scales):
        raise InputError(f"there are only {len(global_scales)} experts to choose from")
    return _by_expert(x, choices, stack.outputs, multiply)


def grouped_matmul(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    """[pairs, n]: each pair's row times its expert's weight. `choices` is [tokens, k], and x has a
    row for each token or for each pair."""
    check("grouped_matmul", x, choices, *stack)
    if x.ndim != 2 or choices.ndim != 2 or len(x) not in (len(choices), choices.numel()):
        raise InputError(f"x of shape {list(x.shape)} does not fit choices {list(choices.shape)}")
    return _grouped_matmul(x, choices, *stack)


def combine_torch(outputs: Tensor, weights: Tensor) -> Tensor:
    weighted = outputs.unflatten(0, weights.shape).float() * weights[..., None].float()
    return sum(weighted.unbind(1)[1:], weighted[:, 0]).to(outputs.dtype)


@library_op(lambda y, weights: y.new_empty(len(weights), y.shape[1]), backward_of(combine_torch))
def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """Each token adds its experts' outputs [pairs, n] in its own order of choice."""
    if outputs.is_cuda and outputs.numel():
        return body("moe", outputs).combine(outputs.contiguous(), weights.contiguous())
    return combine_torch(outputs, weights)


def route_torch(logits: Tensor, k: int, normalized: bool) -> tuple[Tensor, Tensor]:
    choices = logits.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()
    return _shares(logits, choices, normalized), choices


def _shares(logits: Tensor, choices: Tensor, normalized: bool) -> Tensor:
    shares = softmax(logits.float()).gather(1, choices)
    return shares / row_sum(shares)[:, None] if normalized else shares


def _fake_route(logits: Tensor, k: int, _: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shares = logits.new_empty(len(logits), k, dtype=dtype)
    return shares, torch.empty_like(shares, dtype=torch.long)


@library_op(_fake_route, None)
def _route(logits: Tensor, k: int, normalized: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if logits.is_cuda and len(logits):
        return body("moe", logits).route(logits.contiguous(), k, normalized, dtype)
    shares, choices = route_torch(logits, k, normalized)
    return shares.to(dtype), choices


def route(logits: Tensor, k: int, normalized: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The routing weights of each row's top-k experts, and their indices. The first wins a tie."""
    shares, choices = _route(logits.detach(), k, normalized, dtype)
    if logits.requires_grad:
        again = _shares(logits, choices, normalized).to(dtype)
        shares = shares + (again - again.detach())
    return shares, choices
