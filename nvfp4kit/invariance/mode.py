"""`set_batch_invariant_mode`: sends torch's own reductions through our kernels, for any model."""

import re
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from nvfp4kit import kernels
from nvfp4kit.invariance.composites import COMPOSITES
from nvfp4kit.kernels.activations import activation
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.ops import FLOATS


class _State(threading.local):
    enabled = False
    automatic = False  # whether `call_in_mode` switched it on, and not the user
    calls: set[str] | None = None  # the ops that were replaced, and those that needed to be


_state = _State()


# Each takes the arguments of the torch function that it replaces, under torch's names.
def _softmax(kernel: Any, input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Any:
    if dim is None or dtype not in (None, *FLOATS):
        return NotImplemented
    return kernel(input.to(dtype or input.dtype), dim)


def _flattened(kernel: Any, x: Tensor, shape: Any, eps: float, *vectors: Tensor | None) -> Any:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if x.shape[-len(shape) :] != shape:
        return NotImplemented
    flat = (None if vector is None else vector.flatten() for vector in vectors)
    return kernel(x.flatten(-len(shape)), *flat, eps).view(x.shape)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:  # fmt: skip
    return _flattened(kernels.layer_norm, input, normalized_shape, eps, weight, bias)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _flattened(kernels.rms_norm, input, normalized_shape, eps, weight)


def _reduce(
    kernel: Any, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None,
    axis: Any = None, keepdims: bool = False,
) -> Any:  # fmt: skip
    dim = axis if dim is None else dim
    if not input.ndim or dtype not in (None, *FLOATS):
        return NotImplemented
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    if not all(-input.ndim <= d < input.ndim for d in dims):
        return NotImplemented
    dims = sorted(d % input.ndim for d in dims)
    last = list(range(-len(dims), 0))
    y = kernel(input.to(dtype or input.dtype).movedim(dims, last).flatten(last[0]))
    kept = [1 if d in dims else size for d, size in enumerate(input.shape)]
    return y.view(kept) if keepdim or keepdims else y


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if bias is None or bias.shape == weight.shape[:-1] != ():
        return kernels.linear(input, weight, bias)
    return kernels.linear(input, weight) + bias


def _matmul(input: Tensor, other: Any = None, *, mat2: Any = None) -> Any:
    return kernels.matmul(autocast(input), autocast(mat2 if other is None else other))


def _add_product(
    input: Tensor, mat1: Any = None, mat2: Any = None, *, batch1: Any = None, batch2: Any = None,
    beta: float = 1, alpha: float = 1,
) -> Any:  # fmt: skip
    mat1 = batch1 if mat1 is None else mat1
    mat2 = batch2 if mat2 is None else mat2
    if beta == alpha == 1 and input.shape == mat2.shape[-1:]:
        return kernels.matmul(autocast(mat1), autocast(mat2), input)
    product = _matmul(mat1, mat2) * alpha
    return product + (input * beta).to(product.dtype) if beta else product


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    if dropout_p or not 3 <= query.ndim <= 4:
        return NotImplemented
    q, k, v = (autocast(x if x.ndim == 4 else x[None]) for x in (query, key, value))
    if is_causal and q.shape[2] != k.shape[2]:  # torch lines queries up with the first keys.
        attn_mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        is_causal = False
    y = kernels.attention(q, k, v, attn_mask, causal=is_causal, scale=scale)
    return y if query.ndim == 4 else y[0]


def _activation(
    name: str, input: Tensor, inplace: bool = False, *, approximate: str = "none"
) -> Any:
    if input.is_cuda and name == "gelu":  # torch's own does not depend on the batch there.
        return NotImplemented
    y = activation(input, f"{name}_tanh" if approximate == "tanh" else name)
    return input.copy_(y) if inplace else y


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return activation(input, "softplus") if (beta, threshold) == (1, 20) else NotImplemented


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    """As in Llama 4's RoPE. On a CPU torch fuses the multiplies and adds of only some elements."""
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _spellings(name: str) -> list[Any]:
    owners = (torch, Tensor, F, torch.special, torch.linalg)
    return [getattr(owner, name) for owner in owners if hasattr(owner, name)]


_BY_NAME: dict[str, Callable[..., Any]] = {
    "softmax": partial(_softmax, kernels.softmax),
    "log_softmax": partial(_softmax, kernels.log_softmax),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "mean": partial(_reduce, kernels.row_mean),
    "sum": partial(_reduce, kernels.row_sum),
    "linear": _linear,
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _add_product),
    "scaled_dot_product_attention": _attention,
    "softplus": _softplus,
    **{name: partial(_activation, name) for name in ("sigmoid", "silu", "gelu")},
}
ROUTES = {function: route for name, route in _BY_NAME.items() for function in _spellings(name)}
_COMPOSED = {function: route for name, route in COMPOSITES.items() for function in _spellings(name)}


@cache
def _multi_head_attention() -> Any:
    """torch's function, less the check with which it hands itself to a mode as one opaque call."""
    original: Any = F.multi_head_attention_forward
    names = original.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)


def _routable(values: list[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return all(
        (t.is_cpu or t.is_cuda)
        and t.layout == torch.strided
        and not t.is_nested
        and (t.dtype in FLOATS or (t.dtype == torch.bool and t is not tensors[0]))
        for t in tensors
    )


@cache
def uncovered_on(name: str) -> tuple[str, ...]:
    """The devices on which torch's op of this name, which we lack, may follow the batch."""
    summing = (
        r"conv_transpose\dd|_?grouped_mm|tensordot|dot|inner|mv|addmv|addbmm|bilinear|cdist|prod|"
        r"cosine_similarity|(var|std)_mean|nan(sum|mean)|instance_norm|logcumsumexp|lstm|gru|"
        r"rnn_\w+|fft_\w+|linalg_(inv|solve|svd|qr|eig|cholesky|matrix)\w*"
    )
    others = {"cpu": "mish|sinh|cosh|glu|sigmoid_", "cuda": "cumsum|cumprod"}
    return tuple(device for device, own in others.items() if re.fullmatch(f"{summing}|{own}", name))


def _note(name: str) -> None:
    if not torch.compiler.is_compiling() and _state.calls is not None:
        _state.calls.add(name)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _state.enabled:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _multi_head_attention()(*args, **kwargs)
        is_product = func is Tensor.mul and not kwargs
        if is_product and all(type(x) is Tensor and x.is_complex() and x.is_cpu for x in args):
            _note("mul")
            return _complex_product(*args)
        route = ROUTES.get(func) or _COMPOSED.get(func)
        name = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if route is None or not _routable([*args, *kwargs.values()]):
            x = args[0] if name and (devices := uncovered_on(name)) and args else None
            if isinstance(x, Tensor) and x.is_floating_point() and x.device.type in devices:
                _note(name)
            return func(*args, **kwargs)
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A packed weight dequantizes itself, and calls again.
        out, options = kwargs.get("out"), {key: x for key, x in kwargs.items() if key != "out"}
        if func in _COMPOSED:
            with self:
                y = route(*args, **options)
        else:
            # Under an outer mode, the torch calls that a kernel's own code makes must stay torch's.
            try:
                _state.enabled = False
                y = route(*args, **options)
            finally:
                _state.enabled = True
        if y is NotImplemented:
            return func(*args, **kwargs)
        _note(name)
        return y if out is None else out.resize_(y.shape).copy_(y)


@contextmanager
def set_batch_invariant_mode(enabled: bool = True) -> Iterator[None]:
    """Within the block, and in this thread, torch's reductions are batch-invariant.

    That covers softmax, norms, sums and means, matrix products and einsum, convolutions, pooling,
    attention and the common activations, on FP32, BF16 and FP16. Blocks nest, and `enabled=False`
    turns the mode off for its own.
    """
    before = _state.enabled
    try:
        _state.enabled = bool(enabled)
        with _Mode() if enabled and not before else nullcontext():
            yield
    finally:
        _state.enabled = before


def call_in_mode(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, set[str]]:
    """Its result, and the names of the ops that the mode replaced or found uncovered. Those of
    nested calls of this kind are left out."""
    automatic, outer = _state.automatic, _state.calls
    calls: set[str] = set()  # torch.compile cannot trace `set[str]()`.
    try:
        _state.automatic = automatic or not _state.enabled
        _state.calls = calls
        with set_batch_invariant_mode():
            return function(*args, **kwargs), calls
    finally:
        _state.automatic = automatic
        _state.calls = outer


def call_outside_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Spares a function the overhead of an enclosing `call_in_mode`."""
    if not (_state.automatic and isinstance(_get_current_function_mode(), _Mode)):
        return function(*args, **kwargs)
    with _pop_mode_temporarily(), set_batch_invariant_mode(False):
        return function(*args, **kwargs)
