"""Activation offloading for the replay, whose batches all wait in the middle of a forward pass.

Their stack frames hold more than they will read again, such as a block's input and its normalized
copy. We cannot take those from the model's code, but can empty their storages. As in demand paging,
a storage comes back when torch is next called with it, so those that are dead never do.
"""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from nvfp4kit.calibration import heap
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.kernels.sizes import power_of_two
from nvfp4kit.models.layers import Group, hidden_size

BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # in one of the replay's batches of rows
# Of the free memory. The rest is for the allocator's holes, and for kernels that CUDA loads late.
USABLE = 0.9
# A CPU's heap may grow to this many times the room. With less, trimming it costs many page faults.
HEAP_GROWTH = 2
# Up to this much, waiting batches are not worth the pager's time.
UNPAGED_BYTES = 128 << 20
# Stack frames and the file's holes take two to about this many times what the batches want.
FRAMES = 3
# A kernel may still hold the address of a storage that was used so few calls ago.
_RECENT_CALLS = 16
_READS_NO_DATA = {Tensor.__len__, Tensor.numel, Tensor.size, Tensor.stride} | {
    getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cpu")
}


class ReplayBytes(NamedTuple):
    wanted: float  # by all the batches as they wait at the widest layer: its input and the residual
    working: float  # to solve the largest group, or to take one batch through it

    def room(self, free: float, device: torch.device) -> float:
        """For waiting batches. A CPU's memory is shared with other programs, to which a file's
        cache gives way, so there a part of them always goes to the file."""
        room = max(USABLE * free - self.working, 0)
        return min(room / (1 + HEAP_GROWTH), 0.7 * self.wanted) if device == CPU else room

    def paged_out(self, dense: float, free: float, device: torch.device) -> float:
        """About how much will leave the device, which also holds `dense` bytes of weights."""
        beyond = FRAMES * self.wanted + dense - self.room(free, device)
        return max(beyond, 0) if self.wanted > UNPAGED_BYTES else 0


def pinned_room(device: torch.device) -> float:
    """A GPU's pages wait in the host's memory before any go to the file."""
    return free_bytes(CPU) / 2 if device.type == "cuda" else 0


def replay_bytes(
    groups: list[Group], config: PreTrainedConfig, tokens: float, device: torch.device,
    dtype: torch.dtype,
) -> ReplayBytes:  # fmt: skip
    config, inputs = config.get_text_config(), [x.layers[0].shape[1] for x in groups]
    hidden = hidden_size(config, groups)
    widest = max(*inputs, (getattr(config, "num_experts_per_tok", None) or 0) * hidden)
    solving = max(28 * x.numel + 14 * k * k for x, k in zip(groups, inputs, strict=True))
    batch = min(tokens, BATCH_TOKENS[device.type]) * (widest + hidden) * 8 * dtype.itemsize
    return ReplayBytes(2 * tokens * (widest + hidden) * dtype.itemsize, max(solving, batch))


@dataclass(eq=False)
class _Page:
    storage: weakref.ref[UntypedStorage]
    nbytes: int
    used: int  # the number of the last call that took it
    is_out: bool = False
    is_wanted: bool = False  # whether it is known to be read again
    copy: Tensor | int | None = None  # in pinned memory, or at this offset in the file


class Pager(TorchFunctionMode):
    """Keeps the tensors that waiting batches hold within `room` bytes. No value changes."""

    def __init__(self, device: torch.device, room: float, file: IO[bytes]) -> None:
        super().__init__()
        self._device, self._room, self._file = device, room, file
        self._pages = dict[int, _Page]()  # by the id of their storage, oldest first
        self._fresh: list[weakref.ref[UntypedStorage]] | None = None  # while a batch runs
        self._calls = self._held = self._file_bytes = 0
        self._holes = defaultdict[int, list[int]](list)  # offsets in the file, by their size
        self._pinned_room = pinned_room(device)
        self._heap: heap.Watermark | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_DATA:
            return func(*args, **kwargs)
        self._calls += 1
        given = list(_storages((args, tuple(kwargs.values()))))
        pages = [page for x in given if (page := self._pages.get(id(x)))]
        for page in pages:
            page.used = self._calls
        for page in pages:
            if page.is_out:
                self._bring_back(page)
            if self._fresh is not None:  # A batch may change it in place. The solver only reads.
                self._drop_copy(page)
        result = self._retried(partial(func, *args, **kwargs))
        if self._fresh is not None:
            self._fresh += (weakref.ref(x) for x in _storages(result) if x not in given)
        return result

    def resume(self, wanted: Iterable[Tensor | None]) -> None:
        """A batch goes on, and no longer promises to read these."""
        self._fresh = []
        self._mark(wanted, False)

    def suspend(self, wanted: Iterable[Tensor | None]) -> None:
        """It waits. It will read these again, so they go out last."""
        fresh, self._fresh = self._fresh or [], None
        self._adopt(x for reference in fresh if (x := reference()) is not None)
        self._mark(wanted, True)
        self._make_room(0, self._calls + 1)
        if self._heap:
            self._heap.check()

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """At the start, take the tensors that no batch has made, such as the embeddings."""
        self._adopt(_storages(list(tensors)))
        if self._device == CPU:
            heap.trim()
            self._heap = heap.Watermark(HEAP_GROWTH * self._room - self._held)

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._room = math.inf
        with suppress(torch.OutOfMemoryError) if failure[0] else nullcontext():
            for page in list(self._pages.values()):
                if page.is_out and page.storage() is not None:
                    self._bring_back(page)
        self._pages.clear()

    def _adopt(self, storages: Iterable[UntypedStorage]) -> None:
        for x in storages:
            is_new = x.device == self._device and id(x) not in self._pages
            if is_new and x.nbytes() >= heap.LEAST_BYTES and x.resizable():
                reference = weakref.ref(x, partial(self._forget, id(x)))
                self._pages[id(x)] = _Page(reference, x.nbytes(), self._calls)
                self._held += x.nbytes()

    def _forget(self, key: int, _: object) -> None:
        if page := self._pages.pop(key, None):
            self._held -= 0 if page.is_out else page.nbytes
            self._drop_copy(page)

    def _mark(self, tensors: Iterable[Tensor | None], is_wanted: bool) -> None:
        for storage in _storages(list(tensors)):
            if page := self._pages.get(id(storage)):
                page.is_wanted = is_wanted

    def _retried(self, call: Callable[[], Any]) -> Any:
        """The room is an estimate, and a GPU's free memory may lie in pieces."""
        while True:
            try:
                return call()
            except torch.OutOfMemoryError:
                held = self._held
                self._room = 0.8 * min(self._room, held)
                self._make_room(0, self._calls - _RECENT_CALLS)
                if self._held == held:
                    raise

    def _make_room(self, nbytes: int, before: int) -> None:
        """Among pages last used `before` that call. Batches take turns, so of the wanted pages the
        one that was used last is needed latest (Belady, 1966)."""

        def order(page: _Page) -> tuple[bool, bool, int]:
            return page.is_wanted, page.copy is None, -page.used if page.is_wanted else page.used

        if self._held + nbytes > self._room:
            for page in sorted(self._pages.values(), key=order):
                if self._held + nbytes > self._room and not page.is_out and page.used < before:
                    self._send_out(page)

    def _send_out(self, page: _Page) -> None:
        if (storage := page.storage()) is None:
            return
        with torch.DisableTorchFunction():
            if page.copy is None:
                page.copy = self._copy(_as_bytes(storage))
            storage.resize_(0)
        page.is_out, self._held = True, self._held - page.nbytes

    def _copy(self, raw: Tensor) -> Tensor | int:
        size = power_of_two(len(raw))  # as torch's allocator of pinned memory rounds it
        if size <= self._pinned_room:
            self._pinned_room -= size
            return torch.empty_like(raw, device=CPU, pin_memory=True).copy_(raw, non_blocking=True)
        if not self._holes[size]:
            self._holes[size].append(self._file_bytes)
            self._file_bytes += size
        buffer = raw.cpu()
        self._file.seek(offset := self._holes[size].pop())
        self._file.write(_view(buffer))
        return offset

    def _bring_back(self, page: _Page) -> None:
        storage = page.storage()
        assert storage is not None and page.copy is not None
        self._make_room(page.nbytes, self._calls - _RECENT_CALLS)
        self._retried(partial(storage.resize_, page.nbytes))
        raw = _as_bytes(storage)
        if isinstance(page.copy, Tensor):
            raw.copy_(page.copy, non_blocking=True)
        else:
            buffer = raw if raw.is_cpu else torch.empty_like(raw, device=CPU)
            self._file.seek(page.copy)
            self._file.readinto(_view(buffer))  # type: ignore[attr-defined]
            raw.copy_(buffer)
        page.is_out, self._held = False, self._held + page.nbytes

    def _drop_copy(self, page: _Page) -> None:
        if isinstance(page.copy, Tensor):
            self._pinned_room += power_of_two(page.nbytes)
        elif page.copy is not None:
            self._holes[power_of_two(page.nbytes)].append(page.copy)
        page.copy = None


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _view(raw: Tensor) -> ctypes.Array[ctypes.c_char]:
    """`Tensor.numpy` would fix the size of the storage for good."""
    return (ctypes.c_char * len(raw)).from_address(raw.data_ptr())


def _storages(x: Any) -> Iterator[UntypedStorage]:
    if isinstance(x, Tensor):
        if x.layout == torch.strided:
            yield x.untyped_storage()
    elif isinstance(x, tuple | list):
        for item in x:
            yield from _storages(item)
