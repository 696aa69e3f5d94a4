"""Dense matrix products with FP32 accumulation and no TF32.

The order of the sum over K depends on K alone: not on the row count, the batch or the strides.
Only `linear` on a GPU also looks at its weight's shape, to use split-K for one with few outputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.ops import as_rows, body, check, check_vector, library_op


class Epilogue(NamedTuple):
    """What a GPU matmul applies to its FP32 sums before it rounds them."""

    global_scale: Tensor | None  # of an NVFP4 weight
    scales: Tensor | None  # [N], of an FP8 weight
    bias: Tensor | None


class SplitSum(NamedTuple):
    """A split-K matmul's parts, which the next kernel adds as it loads. That saves a launch."""

    # FP32 [parts, *shape]. Or int32, where one more part holds the FP32 unit of their sum.
    parts: Tensor
    epilogue: Epilogue
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.parts.shape[1:]

    def columns(self, start: int, count: int) -> "SplitSum":
        own, (scale, *vectors) = slice(start, start + count), self.epilogue
        epilogue = Epilogue(scale, *(x if x is None else x[own] for x in vectors))
        return SplitSum(self.parts[:, :, own], epilogue, self.dtype)

    def heads(self, start: int, count: int, depth: int) -> "SplitSum":
        """The columns from `start` on, as [rows, count, depth]."""
        own = self.columns(start, count * depth)
        return own._replace(parts=own.parts.unflatten(2, (count, depth)))


def matmul_torch(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    y = a.float() @ b.float()
    return (y if bias is None else y + bias.float()).to(a.dtype)


def gradient_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Gradients need not be invariant, so a GPU takes cuBLAS, which splits an adapter's long sums.
    On a CPU ours is far faster than torch's in 16-bit types."""
    return torch.ops.aten.matmul.default(a, b) if a.is_cuda else matmul(a, b)


def _backward(
    needed: Any, gradients: Any, a: Tensor, b: Tensor, bias: Tensor | None, *_: bool
) -> Any:
    (gradient,) = gradients
    return (
        gradient_matmul(gradient, b.mT) if needed[0] else None,
        gradient_matmul(a.mT, gradient) if needed[1] else None,
        gradient.sum((0, 1)) if bias is not None and needed[2] else None,
        None,
    )[: len(needed)]


@library_op(lambda a, b, *_: a.new_empty(*a.shape[:2], b.shape[2]), _backward)
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, is_weight: bool = False) -> Tensor:
    """[batch, M, K] times [batch, K, N]."""
    if not (a.numel() and b.numel()):
        return matmul_torch(a, b, bias)
    bias = bias if bias is None else bias.contiguous()
    if is_weight and a.is_cuda:
        return body("matmul", a).linear(a[0], b[0], bias)[None]
    return body("matmul", a).matmul(a, b, bias)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` with the broadcasting of `torch.matmul`, batch-invariant."""
    return _product(a, b, bias, False)


def _product(a: Tensor, b: Tensor, bias: Tensor | None, is_weight: bool) -> Tensor:
    check("matmul", a, b, bias)
    if b is None or b.dtype != a.dtype:
        check("matmul", b)
        raise InputError(f"matmul needs one type, not {a.dtype} and {b.dtype}")
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InputError(f"matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 1:
        return matmul(a, b[:, None], bias).squeeze(-1)
    k, n = b.shape[-2:]
    check_vector("matmul", "bias", bias, n)
    if b.ndim == 2:
        return _matmul(as_rows(a)[None], b[None], bias, is_weight).view(*a.shape[:-1], n)
    if a.ndim == 1:
        return matmul(a[None], b, bias).squeeze(-2)
    m = a.shape[-2]
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        if any(1 != i != j != 1 for i, j in zip(batch[::-1], b.shape[-3::-1], strict=False)):
            raise InputError(f"matmul cannot broadcast shapes {list(a.shape)} and {list(b.shape)}")
        batch = torch.broadcast_shapes(batch, b.shape[:-2])
    left = a.expand(*batch, m, k).reshape(batch.numel(), m, k)
    right = b.expand(*batch, k, n).reshape(batch.numel(), k, n)
    return _matmul(left, right, bias).view(*batch, m, n)


def autocast(x: Tensor) -> Tensor:
    """x as an enclosing `torch.autocast` would hand it to one of torch's own products."""
    if not isinstance(x, Tensor):
        raise InputError(f"a matrix product takes a tensor, not {type(x).__name__}")
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, batch-invariant."""
    x, weight = autocast(x), autocast(weight)
    if weight.ndim > 2:
        raise InputError(f"linear needs a weight [N, K], not one of shape {list(weight.shape)}")
    return _product(x, weight.t(), bias, True)
