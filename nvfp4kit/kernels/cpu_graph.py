"""CPU graphs: as with a CUDA graph, a function's work is recorded and replayed without its Python.

Kernels take plain addresses, so a replay needs only that their tensors stay alive. Views and
allocations need no replay. Any other torch call runs again, into the tensors that it first gave.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# While a CPUGraph records, the CPU kernels add their calls to its list.
recorded_calls: ContextVar[list[Any] | None] = ContextVar("recorded_calls", default=None)
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
# These tell of a tensor's layout. Any other answer that is not a tensor may tell of its values.
_QUESTIONS = {
    "__get__", "__len__", "data_ptr", "dim", "is_contiguous", "is_floating_point", "numel", "size",
    "stride",
}  # fmt: skip


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if x.is_inference() else x._version for x in tensors]


def _refill(call: Callable[[], Any], results: list[Tensor]) -> None:
    for kept, fresh in zip(results, _tensors(call()), strict=True):
        kept.copy_(fresh)


class CPUGraph(TorchFunctionMode):
    """Records a function whose tensors keep their shapes, outside autograd and inference mode."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Callable[[], Any]] = []
        self._alive: list[Tensor] = []
        self.replayable = True  # until Python has looked at a tensor's values

    def record(self, work: Callable[[], Any]) -> Any:
        """Run `work`. A replay overwrites the tensors that it returns."""
        before = recorded_calls.set(self._steps)
        try:
            with self:
                return work()
        finally:
            recorded_calls.reset(before)

    def replay(self) -> None:
        for step in self._steps:
            step()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, name = partial(func, *args, **kwargs or {}), getattr(func, "__name__", "")
        if name == "data_ptr":
            self._alive.append(args[0])
        if name in _QUESTIONS or name in _ALLOCATIONS:
            return call()
        given = _tensors(args, kwargs)
        # Kernels that run inside this call are replayed with it, not one by one.
        versions, before = _versions(given), recorded_calls.set(None)
        try:
            result = call()
        finally:
            recorded_calls.reset(before)
        results, places = _tensors(result), {x.untyped_storage().data_ptr() for x in given}
        if _versions(given) != versions:
            self._steps.append(call)
        elif results and not any(x.untyped_storage().data_ptr() in places for x in results):
            self._steps.append(partial(_refill, call, results))
        elif not results or len(given) > 1:  # A second tensor may have placed the view.
            self.replayable = False
        return result
