"""More of torch's functions for the mode, written in terms of those that it has kernels for.

They run under the mode. Each takes the arguments of the function that it replaces, and returns
NotImplemented where torch's own will do.
"""

import math
import string
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.dense import autocast

Sizes = int | Sequence[int]


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """As a matmul over patches (im2col), so an output depends on its own patch alone."""
    kernel, axes = weight.shape[2:], weight.ndim - 2
    if input.ndim == axes + 1:
        return _convolution(input[None], weight, bias, stride, padding, dilation, groups)[0]

    def per_axis(sizes: Sizes) -> list[int]:
        return ([sizes] * axes if isinstance(sizes, int) else [*sizes] * axes)[:axes]

    spans = [gap * (size - 1) + 1 for gap, size in zip(per_axis(dilation), kernel, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(size, size) for size in per_axis(0 if isinstance(padding, str) else padding)]
    x, weight = autocast(input), autocast(weight)
    if any(map(any, margins)):
        x = F.pad(x, [size for margin in reversed(margins) for size in margin])
    for axis, (span, step) in enumerate(zip(spans, per_axis(stride), strict=True)):
        x = x.unfold(2 + axis, span, step)[..., :: per_axis(dilation)[axis]]
    # x is now [batch, channels, *places, *kernel].
    if groups == len(weight) == x.shape[1] > 1:
        return _depthwise(x, weight, bias)
    patches = x.movedim(1, 1 + axes).flatten(1 + axes).chunk(groups, -1)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    y = list(map(F.linear, patches, weight.flatten(1).chunk(groups), biases))
    return (y[0] if groups == 1 else torch.cat(y, -1)).movedim(-1, 1).contiguous()


def _depthwise(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = -1, *[1] * (weight.ndim - 2)
    taps: list[Any] = [(..., *tap) for tap in product(*map(range, weight.shape[2:]))]
    y = reduce(torch.add, (patches[tap].float() * weight[tap].view(shape) for tap in taps))
    return (y if bias is None else y + bias.view(shape)).to(patches.dtype).contiguous()


def _einsum(equation: Any, *operands: Any) -> Any:
    """Left to right, with one matmul for each operand after the first."""
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str):
        return NotImplemented
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [x.ndim - len(t) + 3 for t, x in zip(given.split(","), operands, strict=True)]
    terms = [
        t.replace("...", spare[:n][::-1]) for t, n in zip(given.split(","), counts, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(a for a in given if a.isalpha() and given.count(a) == 1))
    result = result.replace("...", "".join(a for a in spare[::-1] if a in "".join(terms)))
    if any(len(set(term)) < len(term) for term in terms):  # a diagonal
        return NotImplemented
    x, term = operands[0], terms[0]
    for index in range(1, len(terms)):
        kept = result + "".join(terms[index + 1 :])
        x, term = _contract(x, term, operands[index], terms[index], kept)
    x = x.permute([term.index(a) for a in (*result, *(a for a in term if a not in result))])
    return x.flatten(len(result)).sum(-1) if x.ndim > len(result) else x


def _contract(a: Tensor, left: str, b: Tensor, right: str, kept: str) -> tuple[Tensor, str]:
    batch, summed = ([x for x in left if x in right and (x in kept) is k] for k in (True, False))
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {x: size for x, size in zip(right, b.shape, strict=True) if sizes.get(x, 1) == 1}

    def arranged(x: Tensor, term: str, *groups: list[str]) -> Tensor:
        order = [term.index(axis) for group in groups for axis in group]
        whole = x.expand([sizes[axis] for axis in term]).permute(order)
        return whole.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    y = arranged(a, left, batch, rows, summed) @ arranged(b, right, batch, summed, columns)
    term = "".join(batch + rows + columns)
    return y.view([sizes[axis] for axis in term]), term


def _norm(
    input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None,
    ord: Any = None,
) -> Any:  # fmt: skip
    """Of vectors. One of a whole tensor is no row's, and torch's is as good."""
    is_one_axis = isinstance(dim, int) or len(dim or ()) == 1
    if (
        not is_one_axis
        or (p if ord is None else ord) not in (2, "fro", None)
        or dtype == torch.double
    ):
        return NotImplemented
    # The gradient of a square root is infinite at 0.
    squares = input.float().square().sum(dim, keepdim)
    root = squares.clamp(min=torch.finfo(torch.float32).tiny).sqrt() * (squares != 0)
    return root.to(dtype or input.dtype)


def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


def _variance(
    root: bool, input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: float | None = None,
) -> Any:  # fmt: skip
    if dim is None or isinstance(dim, bool):
        return NotImplemented
    mean = input.float().mean(dim, keepdim=True)
    count = input.numel() // max(mean.numel(), 1) - (unbiased if correction is None else correction)
    y = (input - mean).square().sum(dim, keepdim) / count
    return (y.sqrt() if root else y).to(input.dtype)


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = input.detach().float().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    y = ((input - top).exp().sum(dim, keepdim=True).log() + top).to(input.dtype)
    return y if keepdim else y.squeeze(dim)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:  # fmt: skip
    x, shape = (
        input.float().unflatten(1, (num_groups, -1)).flatten(2),
        (-1, *[1] * (input.ndim - 2)),
    )
    y = F.layer_norm(x, x.shape[2:], eps=eps).view(input.shape)
    y = y if weight is None else y * weight.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(input.dtype)


def _each_image(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch picks its resampling and pooling kernels by the batch's size and memory layout."""
    if not len(input):
        return NotImplemented
    alone = (x.clone(memory_format=torch.contiguous_format) for x in input.split(1))
    with torch._C.DisableTorchFunction():
        return torch.cat([function(x, *args, **kwargs) for x in alone])


def _unvectorized(function: Callable[..., Tensor], input: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, torch's vector code for these rounds differently from the scalar code that takes
    the tail of a tensor. A strided input gets the scalar code throughout."""
    if not (isinstance(input, Tensor) and input.is_cpu) or kwargs.get("inplace"):
        return NotImplemented
    with torch._C.DisableTorchFunction():
        return function(torch.stack([input, input], -1)[..., 0], *args, **kwargs)


def _rsqrt(input: Tensor) -> Any:
    return NotImplemented if input.dtype == torch.float32 else input.float().rsqrt().to(input.dtype)


def _power(input: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Tensor) and exponent in (-2, -1, -0.5, 0.5, 1, 2, 3):
        return _rsqrt(input) if exponent == -0.5 else NotImplemented  # No logarithm is taken.
    return _unvectorized(torch.pow, input, exponent)


_RESAMPLING = (
    "interpolate",
    "avg_pool1d",
    "avg_pool2d",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
)
COMPOSITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    "einsum": _einsum,
    **dict.fromkeys(["norm", "vector_norm"], _norm),
    "normalize": _normalize,
    "var": partial(_variance, False),
    "std": partial(_variance, True),
    "logsumexp": _logsumexp,
    "group_norm": _group_norm,
    **{name: partial(_each_image, getattr(F, name)) for name in _RESAMPLING},
    **{name: partial(_unvectorized, getattr(F, name)) for name in ("elu", "selu", "celu")},
    **{name: partial(_unvectorized, getattr(torch, name)) for name in ("exp2", "logaddexp")},
    "rsqrt": _rsqrt,
    **dict.fromkeys(["pow", "__pow__"], _power),
}
