"""Reads safetensors shards one tensor at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.errors import CheckpointError, first_line

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PIECE_BYTES = 16 << 20
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class Entry(NamedTuple):
    """What a header says of one tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"the shard {path} is missing") from None
    except (SafetensorError, OSError) as error:
        reason = first_line(error)
        raise CheckpointError(f"the shard {path} is cut off or damaged: {reason}") from error


class Shards:
    """The tensors of a folder. Opening it checks every header against its file's size.

    Tensors come by plain reads. Unlike a memory map those leave nothing resident and outlive the
    file, and unlike the library's own they let other threads run.
    """

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        listed = _weight_map(folder)
        self.files = [folder / name for name in sorted(set(listed.values()) or {SINGLE})]
        for path in self.files:
            self._read_header(path)
        for key, name in listed.items():
            if key not in self._places or self._places[key][0] != folder / name:
                raise CheckpointError(f"{folder / INDEX} puts {key} in {name}, which lacks it")

    def _read_header(self, path: Path) -> None:
        with _reading(path), safe_open(path, "pt", backend="pread") as file:
            # safetensors has checked that the tensors fill the end of the file with no gap.
            offset = path.stat().st_size
            for key in reversed(file.offset_keys()):
                stored = file.get_slice(key)
                if key in self._places:
                    raise CheckpointError(
                        f"{key} is in both {self._places[key][0]} and {path.name}"
                    )
                if stored.get_dtype() not in DTYPES:
                    raise CheckpointError(f"{key} has the unsupported type {stored.get_dtype()}")
                self.entries[key] = Entry(DTYPES[stored.get_dtype()], tuple(stored.get_shape()))
                offset -= self.entries[key].nbytes
                self._places[key] = path, offset

    def _fill(self, buffer: Tensor, key: str, skip: int) -> Tensor:
        path, offset = self._places[key]
        with _reading(path), path.open("rb") as file:
            file.seek(offset + skip)
            if file.readinto(buffer.numpy().data) != len(buffer):
                raise OSError("it became shorter while it was being read")
        return buffer

    def pieces(self, key: str, pinned: bool = False) -> Iterator[Tensor]:
        """The tensor's elements in order, in flat runs of at most PIECE_BYTES."""
        entry = self.entries[key]
        for skip in range(0, entry.nbytes, PIECE_BYTES):
            size = min(PIECE_BYTES, entry.nbytes - skip)
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            yield self._fill(buffer, key, skip).view(entry.dtype)

    def read(self, key: str, device: torch.device | str = "cpu") -> Tensor:
        entry = self.entries[key]
        flat = torch.empty(entry.numel, dtype=entry.dtype, device=device)
        if flat.is_cpu:
            self._fill(flat.view(torch.uint8), key, 0)
        else:
            targets = flat.split(PIECE_BYTES // flat.itemsize)
            for target, piece in zip(targets, self.pieces(key, pinned=True), strict=False):
                target.copy_(piece, non_blocking=True)
            # The caller may be on another thread, and so on another stream.
            torch.cuda.current_stream(flat.device).synchronize()
        return flat.view(entry.shape)


def _weight_map(folder: Path) -> dict[str, str]:
    """Which shard holds each tensor. It is empty for a single file, which transformers prefers."""
    if (folder / SINGLE).exists():
        return {}
    if not (folder / INDEX).exists():
        pickled = any(folder.glob("pytorch_model*.bin"))
        hint = (
            " Its pytorch_model.bin is a pickle: save it as safetensors first." if pickled else ""
        )
        raise CheckpointError(f"{folder} has neither {SINGLE} nor {INDEX}.{hint}")
    listed = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(listed, dict) and listed):
        raise CheckpointError(f"{folder / INDEX} has no weight_map")
    for name in listed.values():
        if not isinstance(name, str) or PurePath(name).name != name or "\0" in name:
            raise CheckpointError(f"{folder / INDEX} points outside its folder, to {name!r}")
    return listed
