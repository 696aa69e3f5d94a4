"""Writes a Plan tensor by tensor, so that memory follows one layer and not the model."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from nvfp4kit.checkpoint.layout import Layout
from nvfp4kit.checkpoint.shards import Shards
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.kernels.quantize import Method, finite_largest
from nvfp4kit.methods.rtn import round_nearest
from nvfp4kit.models.layers import Group
from nvfp4kit.reporting.progress import Progress, counter


def write_weights(
    shards: Shards, plan: Plan, method: Method | Store, changed: Mapping[str, Tensor], folder: Path,
    layout: Layout, device: torch.device, processes: ProcessGroup, progress: Progress,
) -> None:  # fmt: skip
    """Groups come from the store, or are rounded here. Tensors in `changed` replace any others.

    The members of the team each write their share, to places that follow from the plan alone.
    """
    with processes.together():
        writer = ShardWriter(folder, plan.entries, layout, processes.is_main)
    advance = counter(progress, "Writing", sum(entry.nbytes for entry in plan.entries.values()))

    def write(key: str, tensor: Tensor) -> None:
        writer.append(key, tensor)
        advance(tensor.nbytes * processes.size)

    groups = plan.quantized[processes.rank :: processes.size]
    if isinstance(method, Store):
        made = (method[group.name] for group in groups)
    else:
        read = _read_groups(shards, groups, device)
        made = (round_nearest(group, weights, method) for group, weights in read)
    with processes.together():
        for tensors in made:
            for key, tensor in tensors.items():
                if key in plan.entries and key not in changed:
                    write(key, tensor)
        for key, tensor in changed.items() if processes.is_main else ():
            write(key, tensor)
        for key in list(plan.dense)[processes.rank :: processes.size]:
            for piece in () if key in changed else shards.pieces(key):
                if key in plan.parameters and piece.dtype in FLOATS:
                    finite_largest(key, piece)
                write(key, piece)
    writer.check_complete(processes)


def _read_groups(
    shards: Shards, groups: list[Group], device: torch.device
) -> Iterator[tuple[Group, list[Tensor]]]:
    """Reads ahead while a group is packed: by one group, or by several if the CPU is free."""

    def read(group: Group) -> list[Tensor]:
        return [layer.read(shards, device) for layer in group.layers]

    ahead = 1 if device.type == "cpu" else 4
    with ThreadPoolExecutor(ahead) as pool:
        pending = [pool.submit(read, group) for group in groups[:ahead]]
        for index, group in enumerate(groups):
            pending += [pool.submit(read, later) for later in groups[index + ahead :][:1]]
            yield group, pending.pop(0).result()
