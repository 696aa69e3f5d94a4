"""Decodes FP8 weights with any grid of scales: by tensor, by row, by block, or MXFP8's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.checkpoint.contents import Contents
from nvfp4kit.checkpoint.shards import CPU, Entry, Shards
from nvfp4kit.errors import CheckpointError


class Widened(Shards):
    """A quantized checkpoint's tensors, with those that its contents widen as dense ones."""

    def __init__(self, base: Shards, contents: Contents, dtype: torch.dtype) -> None:
        self._base, self._contents = base, contents
        self.files, self.headers = base.files, base.headers
        self.entries = base.entries | {
            x: Entry(dtype, base.entries[x].shape) for x in contents.widened
        }

    def read_exact(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        if not (scale := self._contents.widened.get(key)):
            return self._base.read(key, device, index)
        shapes = self.entries[key].shape, self.entries[scale].shape
        block = scale_block(key, *shapes, self._contents.quantization)
        weight = read_fp8(self._base, key, scale, block, device, index)
        if not weight.isfinite().all():
            raise CheckpointError(f"{key} or its scale is NaN or infinite")
        return weight

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        return self.read_exact(key, device, index).to(self.entries[key].dtype)

    def pieces(self, key: str) -> Iterator[Tensor]:
        return super().pieces(key) if key in self._contents.widened else self._base.pieces(key)


def scale_block(
    key: str, shape: tuple[int, ...], scales: tuple[int, ...], config: dict[str, Any]
) -> list[int]:
    """How many rows and columns share a scale."""
    # ModelOpt stores a grid of blocks as [rows, 1, columns, 1].
    grid = scales[::2] if len(scales) == 4 else (*scales[len(shape) - 2 :], 1, 1)[:2]
    stated = config.get("weight_block_size")
    groups = config.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(args := group.get("weights"), dict):
            stated = stated or args.get("block_structure")
    even = [size // max(count, 1) for size, count in zip(shape[-2:], grid, strict=True)]
    for block in (stated if isinstance(stated, list) else [], [128, 128], even):
        whole = len(block) == 2 and all(type(b) is int and b > 0 for b in block)
        if whole and grid == tuple(-(-n // b) for n, b in zip(shape[-2:], block, strict=True)):
            return block
    raise CheckpointError(
        f"the scales of {key}, of shape {list(scales)}, do not fit its {list(shape)}"
    )


def read_fp8(
    shards: Shards, key: str, scale_key: str, block: list[int], device: torch.device,
    index: int | None,
) -> Tensor:  # fmt: skip
    values, scales = shards.read(key, device, index).float(), shards.read(scale_key, device)
    if scales.dtype == torch.uint8:  # MXFP8's exponents
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    scales = scales if index is None or scales.numel() == 1 else scales[index]
    n, k = values.shape[-2:]
    rows, columns = block
    grid = -(-n // rows), -(-k // columns)
    scales = scales.reshape(-1, *grid).repeat_interleave(rows, 1)[:, :n]
    if grid[1] > 1:
        scales = scales.repeat_interleave(columns, 2)[..., :k]
    return values.mul_(scales if values.ndim > 2 else scales[0])
