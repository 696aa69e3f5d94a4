"""Writes safetensors shards without holding any tensor."""

import json
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.checkpoint.folder import write_json
from nvfp4kit.checkpoint.headers import INDEX, SINGLE
from nvfp4kit.checkpoint.layout import Layout
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT
from nvfp4kit.checkpoint.shards import DTYPES, Entry
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.errors import CheckpointError

SHARD_BYTES = 5_000_000_000
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardWriter:
    """Lays out every shard from the entries alone, so that tensors can go straight to disk.

    It takes compressed-tensors' keys and tensors, whichever layout it writes.
    """

    def __init__(
        self, folder: Path, entries: Mapping[str, Entry], layout: Layout = DEFAULT_LAYOUT,
        starts: bool = True,
    ) -> None:  # fmt: skip
        """Of several writers for one folder, only one `starts` the files."""
        self._layout, self._starts = layout, starts
        entries = {
            layout.key_for(key): Entry(dtype, () if key.endswith(layout.inverted) else shape)
            for key, (dtype, shape) in entries.items()
        }
        self._places: dict[str, tuple[Path, int]] = {}
        self._sizes, self._written = {key: e.nbytes for key, e in entries.items()}, Counter[str]()
        shards = _divide(entries, SHARD_BYTES)
        for number, keys in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            self._start(folder / (name if len(shards) > 1 else SINGLE), keys, entries)
        if len(shards) > 1 and starts:
            weight_map = {key: path.name for key, (path, _) in self._places.items()}
            sizes = {"total_size": sum(self._sizes.values())}
            write_json(folder / INDEX, {"metadata": sizes, "weight_map": weight_map})

    def _start(self, path: Path, keys: list[str], entries: Mapping[str, Entry]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # Wide types first: the format allows no gaps, and this keeps every tensor aligned.
        for key in sorted(keys, key=lambda key: -entries[key].dtype.itemsize):
            dtype, shape = entries[key]
            span = [end, end := end + entries[key].nbytes]
            header[key] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if self._starts:
            path.write_bytes(struct.pack("<Q", len(text)) + text)
        for key in keys:
            self._places[key] = path, 8 + len(text) + header[key]["data_offsets"][0]

    def append(self, key: str, rows: Tensor) -> None:
        """Write a tensor, or the next of its rows."""
        rows = 1 / rows if key.endswith(self._layout.inverted) else rows
        path, offset = self._places[key := self._layout.key_for(key)]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(rows.cpu().reshape(-1).view(torch.uint8).numpy().data)
        self._places[key] = path, offset + rows.nbytes
        self._written[key] += rows.nbytes

    def check_complete(self, processes: ProcessGroup = SINGLE_PROCESS) -> None:
        written = Counter[str]()
        for own in processes.gather(self._written):
            written.update(own)
        if wrong := [key for key, nbytes in self._sizes.items() if written[key] != nbytes]:
            raise CheckpointError(f"{wrong[0]} changed size while it was being converted")


def _divide(entries: Mapping[str, Entry], shard_bytes: int) -> list[list[str]]:
    """Keys in order, in shards of about `shard_bytes`. A layer's tensors stay together."""
    shards: list[list[str]] = [[]]
    size, layer = 0, None
    for key, entry in entries.items():
        new_layer, layer = key.rpartition(".")[0] != layer, key.rpartition(".")[0]
        if new_layer and size and size + entry.nbytes > shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += entry.nbytes
    return shards
