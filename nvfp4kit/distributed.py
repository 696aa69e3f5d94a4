"""The processes that share one conversion under torchrun or accelerate launch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4kit.errors import NVFP4KitError, OutputError

Items = TypeVar("Items", Tensor, Sequence)


@dataclass(frozen=True)
class ProcessGroup:
    """With one process, nothing here touches torch.distributed."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def part(self, count: int) -> slice:
        """This process's run of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share(self, items: Items) -> Items:
        return items[self.part(len(items))]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order. Tensors in it should be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def join(self, part: Tensor) -> Tensor:
        """Every process's part end to end."""
        if self.size == 1:
            return part
        lengths = self.gather(len(part))
        whole = part.new_zeros(sum(lengths), *part.shape[1:])
        whole[sum(lengths[: self.rank]) :][: len(part)] = part
        return self.sum(whole)

    @contextmanager
    def together(self) -> Iterator[None]:
        """All wait at the end of the block, and if one fails in it, all raise its error. The block
        itself must wait for no one."""
        failure: Exception | None = None
        try:
            yield
        except (NVFP4KitError, OSError) as error:
            if self.size == 1:
                raise
            failure = error
        for raised in self.gather(failure):
            if raised:
                raise raised


SINGLE_PROCESS = ProcessGroup()


def local_rank() -> int | None:
    """Which of its machine's processes this is, under a launcher that started several."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ.get("LOCAL_RANK", 0)) if launched else None


@contextmanager
def process_group(wanted: bool, device: torch.device) -> Iterator[ProcessGroup]:
    """The caller's process group if there is one, or else a launcher's for the block."""
    running = dist.is_available() and dist.is_initialized()
    if not (wanted and (running or local_rank() is not None)):
        yield SINGLE_PROCESS
        return
    if not running:
        backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
        try:
            dist.init_process_group(backend, timeout=timedelta(days=1))
        except (ValueError, dist.DistError) as error:
            raise OutputError(
                f"WORLD_SIZE is set, but the others cannot be reached: {error}"
            ) from error
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    finally:
        if not running:
            dist.destroy_process_group()
