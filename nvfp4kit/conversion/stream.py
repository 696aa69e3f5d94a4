"""Carries out a Plan tensor by tensor, so that memory follows one layer and not the model."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.shards import SHARD_BYTES, Shards, ShardWriter
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.errors import CheckpointError
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.kernels.quantize import Method, global_scale_for, largest_magnitude, pack
from nvfp4kit.models.layers import Layer
from nvfp4kit.progress import Progress


def write_weights(
    shards: Shards,
    plan: Plan,
    method: Method,
    folder: Path,
    device: torch.device,
    progress: Progress,
) -> None:
    writer = ShardWriter(folder, plan.entries, SHARD_BYTES)
    done, total = 0, sum(entry.nbytes for entry in shards.entries.values())

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress("Quantizing", done, total)

    advance(0)
    for group, weights in _read_groups(shards, plan.groups, device):
        _pack_group(group, weights, method, writer)
        advance(sum(weight.nbytes for weight in weights))
    for key in plan.dense:
        _copy(shards, key, key in plan.parameters, writer, advance)
    writer.check_complete()


def _read_groups(
    shards: Shards, groups: list[list[Layer]], device: torch.device
) -> Iterator[tuple[list[Layer], list[Tensor]]]:
    """Reads ahead while a group is packed: by one group, or by several if the CPU is free."""

    def read(group: list[Layer]) -> list[Tensor]:
        return [shards.read(f"{layer.name}.weight", device) for layer in group]

    ahead = 1 if device.type == "cpu" else 4
    with ThreadPoolExecutor(ahead) as pool:
        pending = [pool.submit(read, group) for group in groups[:ahead]]
        for index, group in enumerate(groups):
            pending += [pool.submit(read, later) for later in groups[index + ahead :][:1]]
            yield group, pending.pop(0).result()


def _finite_largest(key: str, tensor: Tensor) -> float:
    largest = largest_magnitude(tensor)
    if not math.isfinite(largest):
        raise CheckpointError(f"{key} holds NaN or infinite values")
    return largest


def _pack_group(
    group: list[Layer], weights: list[Tensor], method: Method, writer: ShardWriter
) -> None:
    pairs = list(zip(group, weights, strict=True))
    scale = global_scale_for(max(_finite_largest(f"{layer.name}.weight", w) for layer, w in pairs))
    for layer, weight in pairs:
        stored = (
            *pack(weight.T if layer.transposed else weight, scale, method),
            torch.tensor([scale], dtype=torch.float32),
        )
        for part, tensor in zip(layout.PARTS, stored, strict=True):
            writer.append(f"{layer.name}.{part}", tensor)


def _copy(
    shards: Shards, key: str, check: bool, writer: ShardWriter, advance: Callable[[int], None]
) -> None:
    for piece in shards.pieces(key):
        if check and piece.dtype in FLOATS:
            _finite_largest(key, piece)
        writer.append(key, piece)
        advance(piece.nbytes)
