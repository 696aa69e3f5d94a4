"""Writes safetensors shards without holding any tensor."""

import json
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from nvfp4kit.checkpoint.folder import Json, write_json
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
        self._layout = layout
        self._entries = {
            layout.key_for(key): Entry(dtype, () if key.endswith(layout.inverted) else shape)
            for key, (dtype, shape) in entries.items()
        }
        self._places: dict[str, tuple[Path, int]] = {}  # where each tensor starts
        self._written = Counter[str]()  # bytes, by key
        shards = _divide(self._entries)
        for number, keys in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            path = folder / (name if len(shards) > 1 else SINGLE)
            header = self._lay_out(path, keys)
            if starts:
                path.write_bytes(header)
        if len(shards) > 1 and starts:
            weight_map = {key: path.name for key, (path, _) in self._places.items()}
            sizes = {"total_size": sum(entry.nbytes for entry in self._entries.values())}
            write_json(folder / INDEX, {"metadata": sizes, "weight_map": weight_map})

    def _lay_out(self, path: Path, keys: list[str]) -> bytes:
        """Places these tensors in one shard, and returns its header."""
        header: Json = {"__metadata__": {"format": "pt"}}
        end = 0
        # Wide types first: the format allows no gaps, and this keeps every tensor aligned.
        for key in sorted(keys, key=lambda key: -self._entries[key].dtype.itemsize):
            entry = self._entries[key]
            span = [end, end + entry.nbytes]
            header[key] = {"dtype": _NAMES[entry.dtype], "shape": entry.shape, "data_offsets": span}
            end += entry.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        for key in keys:
            self._places[key] = path, 8 + len(text) + header[key]["data_offsets"][0]
        return struct.pack("<Q", len(text)) + text

    def append(self, key: str, rows: Tensor) -> None:
        """Write a tensor, or the next of its rows."""
        if key.endswith(self._layout.inverted):
            rows = 1 / rows
        key = self._layout.key_for(key)
        path, start = self._places[key]
        with path.open("r+b") as file:
            file.seek(start + self._written[key])
            file.write(rows.cpu().reshape(-1).view(torch.uint8).numpy().data)
        self._written[key] += rows.nbytes

    def check_complete(self, processes: ProcessGroup = SINGLE_PROCESS) -> None:
        written = sum(processes.gather(self._written), Counter[str]())
        for key, entry in self._entries.items():
            if written[key] != entry.nbytes:
                raise CheckpointError(f"{key} changed size while it was being converted")


def _divide(entries: Mapping[str, Entry]) -> list[list[str]]:
    """Keys in order, in shards of about SHARD_BYTES. A layer's tensors stay together."""
    shards: list[list[str]] = [[]]
    size, last_layer = 0, None
    for key, entry in entries.items():
        layer = key.rpartition(".")[0]
        if layer != last_layer and size and size + entry.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += entry.nbytes
        last_layer = layer
    return shards
