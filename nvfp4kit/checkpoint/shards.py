"""Reads a checkpoint's tensors one at a time."""

import math
import pickle
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.checkpoint.headers import (
    KINDS,
    PICKLE,
    SINGLE,
    Header,
    has_weights,
    read_headers,
    reading,
    weight_map,
)
from nvfp4kit.errors import CheckpointError, first_line

PIECE_BYTES = 16 << 20
DTYPES = {kind: getattr(torch, name) for kind, (name, _) in KINDS.items()}
CPU = torch.device("cpu")
# One thread copies from the page cache several times more slowly than a GPU takes the bytes.
_PIECES_AT_ONCE = 4
_readers = ThreadPoolExecutor(2 * _PIECES_AT_ONCE)  # It starts its threads on first use.


class Entry(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Shards:
    """Tensors by key."""

    entries: dict[str, Entry]
    files: list[Path]
    headers: dict[str, Header] = {}  # noqa: RUF012 (only safetensors has any)

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        """The tensor, or the part at `index` of its first axis."""
        raise NotImplementedError

    def read_exact(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        """As `read`, but in FP32 if the tensor is computed and its own type would round it."""
        return self.read(key, device, index)

    def pieces(self, key: str) -> Iterator[Tensor]:
        """The tensor's elements in order, in flat runs."""
        yield self.read(key).reshape(-1)

    def stored_bytes(self, key: str) -> int:
        return self.entries[key].nbytes


class Safetensors(Shards):
    """Tensors come by plain reads. Unlike a memory map those leave nothing resident and outlive the
    file, and unlike the library's own they let other threads run."""

    def __init__(self, folder: Path, single: str = SINGLE) -> None:
        self.headers = read_headers(folder, single)
        self.entries = {key: Entry(DTYPES[h.kind], h.shape) for key, h in self.headers.items()}
        self.files = sorted({header.path for header in self.headers.values()})

    def _fill(self, buffer: Tensor, key: str, skip: int) -> Tensor:
        _, _, path, offset = self.headers[key]
        with reading(path), path.open("rb") as file:
            file.seek(offset + skip)
            if file.readinto(buffer.numpy().data) != len(buffer):
                raise OSError("it became shorter while it was being read")
        return buffer

    def pieces(self, key: str) -> Iterator[Tensor]:
        entry = self.entries[key]
        for skip in range(0, entry.nbytes, PIECE_BYTES):
            size = min(PIECE_BYTES, entry.nbytes - skip)
            buffer = torch.empty(size, dtype=torch.uint8, device=CPU)
            yield self._fill(buffer, key, skip).view(entry.dtype)

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        dtype, shape = self.entries[key]
        found = torch.empty(shape if index is None else shape[1:], dtype=dtype, device=device)
        raw = found.view(-1).view(torch.uint8)
        start = (index or 0) * found.nbytes
        if raw.is_cpu:
            self._fill(raw, key, start)
            return found
        for at in range(0, len(raw), PIECE_BYTES * _PIECES_AT_ONCE):
            target = raw[at : at + PIECE_BYTES * _PIECES_AT_ONCE]
            pinned = torch.empty(len(target), dtype=torch.uint8, device=CPU, pin_memory=True)
            places = range(start + at, start + at + len(target), PIECE_BYTES)
            list(_readers.map(self._fill, pinned.split(PIECE_BYTES), repeat(key), places))
            target.copy_(pinned, non_blocking=True)
        # The caller may be on another thread, and so on another stream.
        torch.cuda.current_stream(raw.device).synchronize()
        return found


class Pickles(Shards):
    """torch's own format, through its loader that builds tensors and nothing else."""

    def __init__(self, folder: Path, single: str = PICKLE) -> None:
        listed = weight_map(folder, single)
        self.files = [folder / name for name in sorted(set(listed.values()) or {single})]
        self.tensors = {key: x for path in self.files for key, x in _unpickled(path).items()}
        self.entries = {key: Entry(x.dtype, tuple(x.shape)) for key, x in self.tensors.items()}
        if lacking := listed.keys() - self.tensors.keys():
            raise CheckpointError(
                f"the index of {folder} lists {min(lacking)}, but no shard has it"
            )

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        found = self.tensors[key] if index is None else self.tensors[key][index]
        return found.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except FileNotFoundError:
        raise CheckpointError(f"the shard {path} is missing") from None
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors. Those could run code, so it "
            "is not opened."
        ) from error
    except Exception as error:  # torch passes on whatever a damaged pickle makes Python raise.
        raise CheckpointError(f"{path} is cut off or damaged: {first_line(error)}") from error
    plain = isinstance(found, dict) and all(
        isinstance(key, str) and isinstance(x, Tensor) and x.dtype in DTYPES.values()
        and x.layout == torch.strided and x.is_cpu
        for key, x in found.items()
    )  # fmt: skip
    if not plain:
        raise CheckpointError(f"{path} does not hold plain tensors by name")
    return found


def open_shards(folder: Path, single: str = SINGLE, pickled: str = PICKLE) -> Shards:
    if has_weights(folder, pickled) and not has_weights(folder, single):
        return Pickles(folder, pickled)
    return Safetensors(folder, single)
