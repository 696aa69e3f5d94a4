"""What the public kernels share: argument checks, the choice of device, and torch.library."""

import operator
import reprlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from nvfp4kit.errors import InputError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (Tensor, torch.nn.Parameter)
# For each op in torch.ops.nvfp4kit, its function and its fake, for those who skip the dispatcher.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
FAKES: dict[Any, Callable[..., Any]] = {}
_watcher: ContextVar[Callable[..., None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """It is given each op's name, arguments and result, unless that is traced or has gradients."""
    before = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(before)


def check(name: str, x: Tensor, *optional: Tensor | None, types: Collection = FLOATS) -> None:
    """Refuse what is no tensor, a dtype that the kernels lack, and tensors not on x's device."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} takes a tensor, not {type(x).__name__}")
    if x.dtype not in types:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in types)
        raise InputError(f"{name} takes {allowed}, not {x.dtype}")
    device = x.device
    for other in optional:
        if other is not None and getattr(other, "device", None) != device:
            check(name, other, types=(getattr(other, "dtype", None),))
            raise InputError(f"{name} got tensors on both {device} and {other.device}")


def as_number(name: str, role: str, value: Any, kind: type = float) -> Any:
    """`value` as a float or an int. NumPy scalars and one-element tensors count; text does not."""
    if type(value) is kind:
        return value
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str | bytes):
            return float(value) if kind is float else operator.index(value)
    wanted = "a number" if kind is float else "an integer"
    raise InputError(f"{name}'s {role} must be {wanted}, not {reprlib.repr(value)}")


def check_vector(name: str, role: str, vector: Tensor | None, length: int) -> None:
    if vector is not None and (vector.shape != (length,) or vector.dtype not in FLOATS):
        raise InputError(
            f"{name} needs a {role} of {length} floats, not {vector.dtype} of shape "
            f"{list(vector.shape)}"
        )


def body(module: str, x: Tensor) -> Any:
    """The module of that name in gpu/ or cpu/, whichever suits x."""
    on_gpu = x.is_cuda
    if not (on_gpu or x.is_cpu):
        raise InputError(f"the kernels run on cpu and cuda tensors, not on {x.device}")
    return _import(module, on_gpu)


@cache
def _import(module: str, on_gpu: bool) -> Any:
    try:
        return import_module(f"nvfp4kit.kernels.{'gpu' if on_gpu else 'cpu'}.{module}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise InputError("the GPU kernels need Triton, which is not installed") from error


def needs_dispatcher(*args: Any, autograd: bool = True) -> bool:
    """Whether anything traces or differentiates a call with these arguments."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    ):
        return True
    if forward_ad._current_level >= 0 and any(
        isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args
    ):
        raise NotImplementedError("nvfp4kit's kernels have no forward-mode gradients")
    for arg in args:
        if type(arg) in _PLAIN:
            if arg.is_meta or (arg.requires_grad and autograd and torch.is_grad_enabled()):
                return True
        elif arg is not None and isinstance(arg, Tensor):
            return True
    return False


def is_traced(*args: Any) -> bool:
    """Whether more than plain autograd is at work on a call with these arguments."""
    return needs_dispatcher(*args, autograd=False) or torch._C._are_functorch_transforms_active()


def library_op(
    fake: Callable[..., Any], backward: Callable[..., Any] | None, linear: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as `torch.ops.nvfp4kit.<name>`.

    `backward(needed, gradients, *inputs)` returns a gradient or None for each input. The result
    calls the function directly where nothing traces or differentiates it, since torch's
    dispatcher costs more time than a small kernel does. If the op is `linear` in its first input,
    `backward` gets only that one's shape and type, so a model may free it or change it in place.
    """

    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        name = run.__name__.lstrip("_")
        op = torch.library.custom_op(f"nvfp4kit::{name}", run, mutates_args=())
        overload = getattr(torch.ops.nvfp4kit, name).default
        IMPLEMENTATIONS[overload], FAKES[overload] = run, fake
        op.register_fake(fake)

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if linear:
                inputs = inputs[0].new_empty(()).expand(inputs[0].shape), *inputs[1:]
            ctx.plain = {i: arg for i, arg in enumerate(inputs) if not isinstance(arg, Tensor)}
            ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))

        def differentiate(ctx: Any, *gradients: Tensor) -> Any:
            inputs = [ctx.plain.get(i, saved) for i, saved in enumerate(ctx.saved_tensors)]
            return tuple(backward(ctx.needs_input_grad, gradients, *inputs)) if backward else None

        if backward:
            op.register_autograd(differentiate, setup_context=save)

        def forward(ctx: Any, *args: Any) -> Any:
            save(ctx, args, None)
            with torch._C._AutoDispatchBelowADInplaceOrView():  # or its output may count as a view
                return run(*args)

        # Training needs only this, which takes a third of the dispatcher's time.
        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(name, (torch.autograd.Function,), methods)

        def call(*args: Any) -> Any:
            if needs_dispatcher(*args):
                return op(*args) if backward is None or is_traced(*args) else function.apply(*args)
            result = run(*args)
            if watcher := _watcher.get():
                watcher(name, args, result)
            return result

        return call

    return register


def backward_of(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Gradients by differentiating an op's torch twin."""

    def backward(needed: tuple[bool, ...], gradients: tuple[Tensor, ...], *inputs: Any) -> Any:
        places = [i for i, need in enumerate(needed) if need]

        def of_needed(*tensors: Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            return twin(*(given.get(i, arg) for i, arg in enumerate(inputs)))

        tensors = [inputs[i] for i in places]
        if torch.is_grad_enabled() or is_traced(*tensors):
            _, pull_back, *_ = torch.func.vjp(of_needed, *tensors)
            found = iter(pull_back(gradients if len(gradients) > 1 else gradients[0]))
        else:  # The same, in half the time.
            with torch.enable_grad():
                tensors = [x.detach().requires_grad_() for x in tensors]
                outputs = tree_leaves(of_needed(*tensors))
            live = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
            outputs, given = zip(*live, strict=True)
            found = iter(torch.autograd.grad(outputs, tensors, given, materialize_grads=True))
        return [next(found) if need else None for need in needed]

    return backward


def like_input(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def as_rows(x: Tensor) -> Tensor:
    """[..., length] as [rows, length]."""
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1] if x.ndim else 1)
