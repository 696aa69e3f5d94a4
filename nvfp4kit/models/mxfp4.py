"""Reads MXFP4 (OCP Microscaling Formats, 2023): E2M1 codes, and a power of two for each 32."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.checkpoint.shards import Entry, Shards
from nvfp4kit.formats.nvfp4 import VALUES

BLOCK = 32
# The name of the codes, and from it those of the decoded weight and of the scales.
_NAMES = [
    (r"(.*)_blocks", r"\1", r"\1_scales"),  # gpt-oss
    (r"(.*\.weight)(_packed)?", r"\1", r"\1_scale"),  # compressed-tensors and Quark
    (r"(.*)\.weight", r"\1.weight", r"\1.scale"),  # DeepSeek-V4
]


class Stored(NamedTuple):
    codes: str
    scales: str
    shape: tuple[int, ...]  # of the decoded weight
    transposed: bool  # gpt-oss's stacks are [experts, N, K], and its module's [experts, K, N]

    def read(self, shards: Shards, device: torch.device, index: int | None) -> Tensor:
        """In BF16, which holds every value exactly."""
        codes, scales = (shards.read(key, device, index).view(torch.uint8) for key in self[:2])
        values = torch.tensor(VALUES, dtype=torch.bfloat16, device=device)
        # Both of a byte's values as one word, the low nibble's first.
        table = torch.cartesian_prod(values, values).flip(1).view(torch.int32).flatten()
        blocks = table.index_select(0, codes.flatten().int()).view(torch.bfloat16)
        powers = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
        weight = blocks.view(*scales.shape, -1).mul_(powers[..., None]).flatten(-2)
        return weight.mT if self.transposed else weight


def find_mxfp4(entries: Mapping[str, Entry]) -> Iterator[tuple[str, Stored]]:
    """Each MXFP4 weight, under the name that it has when decoded."""
    keys = (key for key, entry in entries.items() if entry.dtype in (torch.uint8, torch.int8))
    for key, (pattern, name, scale_name) in product(keys, _NAMES):
        found = re.fullmatch(pattern, key)
        if not found or (scales := found.expand(scale_name)) not in entries:
            continue
        dtype, grid = entries[scales]
        if len(grid) < 2 or dtype not in (torch.uint8, torch.float8_e8m0fnu):
            continue
        *stack, n, blocks = grid
        if entries[key].shape == (*grid, BLOCK // 2):
            yield found.expand(name), Stored(key, scales, (*stack, blocks * BLOCK, n), True)
        elif entries[key].shape == (*stack, n, blocks * BLOCK // 2):
            yield found.expand(name), Stored(key, scales, (*stack, n, blocks * BLOCK), False)
