"""What a folder's safetensors headers say, read without importing torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.errors import CheckpointError, first_line

SINGLE, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX = f"{SINGLE}.index.json"
# Each type's name in torch, and its size.
KINDS = {
    "F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1), "I64": ("int64", 8),
    "F8_E8M0": ("float8_e8m0fnu", 1), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1),
    "U8": ("uint8", 1), "BOOL": ("bool", 1),
}  # fmt: skip


class Header(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * KINDS[self.kind][1]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"the shard {path} is missing") from None
    except (SafetensorError, OSError) as error:
        reason = first_line(error)
        raise CheckpointError(f"the shard {path} is cut off or damaged: {reason}") from error


def has_weights(folder: Path, single: str) -> bool:
    return (folder / single).exists() or (folder / f"{single}.index.json").exists()


def weight_map(folder: Path, single: str) -> dict[str, str]:
    """Which shard holds each tensor. It is empty for a single file, which transformers prefers."""
    if (folder / single).exists():
        return {}
    index = folder / f"{single}.index.json"
    if not index.exists():
        raise CheckpointError(f"{folder} has neither {single} nor {index.name}")
    listed = read_json(index).get("weight_map")
    if not (isinstance(listed, dict) and listed):
        raise CheckpointError(f"{index} has no weight_map")
    if not all(isinstance(name, str) for name in listed.values()):
        raise CheckpointError(f"{index} must give a file name for each tensor")
    for name in set(listed.values()):
        if PurePath(name).name != name or "\0" in name or name in ("", ".."):
            raise CheckpointError(f"{index} points outside its folder, to {name!r}")
    return listed


def read_headers(folder: Path, single: str = SINGLE) -> dict[str, Header]:
    """Every header is checked against its file's size, and the index against the headers."""
    headers: dict[str, Header] = {}
    listed = weight_map(folder, single)
    for path in (folder / name for name in sorted(set(listed.values()) or {single})):
        with reading(path), safe_open(path, "np", backend="pread") as file:
            # safetensors has checked that the tensors fill the end of the file with no gap.
            offset = path.stat().st_size
            for key in reversed(file.offset_keys()):
                stored = file.get_slice(key)
                kind, shape = stored.get_dtype(), tuple(stored.get_shape())
                if key in headers:
                    raise CheckpointError(f"{key} is in both {headers[key].path} and {path.name}")
                if kind not in KINDS:
                    raise CheckpointError(f"{key} has the unsupported type {kind}")
                offset -= math.prod(shape) * KINDS[kind][1]
                headers[key] = Header(kind, shape, path, offset)
    for key, name in listed.items():
        if key not in headers or headers[key].path.name != name:
            raise CheckpointError(f"{folder / INDEX} puts {key} in {name}, which lacks it")
    return headers
