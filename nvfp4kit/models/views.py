"""Shows a source's tensors as plain dense ones: FP8 and MXFP4 decoded, an adapter merged,
experts apart and ties stored once."""

import os
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.checkpoint.contents import fp8_scale_key, no_fp8_scale
from nvfp4kit.checkpoint.quant_config import check_rotations, stated_in
from nvfp4kit.checkpoint.scaled_fp8 import read_fp8, scale_block
from nvfp4kit.checkpoint.shards import CPU, Entry, Pickles, Shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import CODES, FP8, KV_SCALES
from nvfp4kit.models.adapter import Adapter
from nvfp4kit.models.mxfp4 import find_mxfp4
from nvfp4kit.models.source import Source
from nvfp4kit.models.stacked import Slab, plain_names, unstack
from nvfp4kit.models.unpacked import Unpacked, is_nvfp4

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_OTHER_FORMATS = (CODES, "weight_scale_2", "qweight", "weight_zero_point", "_blocks")


class _Derived(NamedTuple):
    entry: Entry
    stored_bytes: int
    read: Callable[[torch.device, int | None], Tensor]


class _View(Shards):
    def __init__(
        self, base: Shards, derived: dict[str, _Derived], hidden: Container[str] = ()
    ) -> None:
        self._base, self._derived, self.files = base, derived, base.files
        self.entries = {key: entry for key, entry in base.entries.items() if key not in hidden}
        self.entries |= {key: made.entry for key, made in derived.items()}

    def read_exact(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        if key in self._derived:
            return self._derived[key].read(device, index)
        return self._base.read_exact(key, device, index)

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        return self.read_exact(key, device, index).to(self.entries[key].dtype).contiguous()

    def pieces(self, key: str) -> Iterator[Tensor]:
        return super().pieces(key) if key in self._derived else self._base.pieces(key)

    def stored_bytes(self, key: str) -> int:
        made = self._derived.get(key)
        return made.stored_bytes if made else self._base.stored_bytes(key)


def open_dense(model: str | os.PathLike[str]) -> Source:
    """A folder or hub model that is not in NVFP4 yet."""
    return dense_view(Source.open(model))


def dense_view(source: Source) -> Source:
    is_packed = source.adapter and is_nvfp4(source)
    shards = Unpacked(source) if is_packed else _decoded(source, _tied_once(source))
    if source.adapter:
        source, shards = _merged(source, shards)
    viewed = replace(source, shards=_experts_apart(source.skeleton, shards))
    vars(viewed).update(config=source.config, skeleton=source.skeleton)
    return viewed


def untied(settings: dict[str, Any]) -> dict[str, Any]:
    """config.json for a model whose head has a weight of its own."""
    nested = {key: untied(x) for key, x in settings.items() if key == "text_config" and x}
    return settings | nested | {"tie_word_embeddings": False}


def _alias(shards: Shards, key: str) -> _Derived:
    return _Derived(shards.entries[key], shards.stored_bytes(key), partial(shards.read_exact, key))


def _merged(source: Source, shards: Shards) -> tuple[Source, Shards]:
    adapter = Adapter(source, shards.entries)
    if adapter.unties:
        source = replace(source, settings=untied(source.settings))
        copies = {new: _alias(shards, old) for new, old in adapter.copies.items()}
        shards = _View(shards, copies)
    derived = {
        key: _alias(shards, key)._replace(read=partial(adapter.merged, shards, key))
        for key in adapter.changes
    }
    merged = _View(shards, derived)
    merged.files = [*shards.files, *adapter.tensors.files]
    return source, merged


def _tied_once(source: Source) -> Shards:
    """A pickle names a tied tensor several times."""
    shards = source.shards
    tied = source.skeleton.all_tied_weights_keys
    if not isinstance(shards, Pickles):
        return shards
    held = shards.tensors
    twins = {a for a, b in tied.items() if a in held and b in held and held[a].is_set_to(held[b])}
    return _View(shards, {}, twins)


def _decoded(source: Source, shards: Shards) -> Shards:
    derived, hidden = {}, set[str]()
    for key, stored in find_mxfp4(shards.entries):
        nbytes = sum(map(shards.stored_bytes, stored[:2]))
        derived[key] = _Derived(
            Entry(source.dtype, stored.shape), nbytes, partial(stored.read, shards)
        )
        hidden.update(stored[:2])
    entries = {key: entry for key, entry in shards.entries.items() if key not in hidden}
    stated = stated_in(source.settings)
    config = stated if isinstance(stated, dict) else {}
    narrow = [key for key, entry in entries.items() if entry.dtype in _FP8 and len(entry.shape) > 1]
    foreign = [key for key in entries if key.endswith(_OTHER_FORMATS)] + [
        key
        for key, (dtype, _) in entries.items()
        if key.endswith(".weight") and dtype.itemsize == 1 and dtype not in _FP8
    ]
    if foreign or (stated and not (narrow or derived)):
        method = config.get("quant_method")
        held = foreign[0] if foreign else "a quantization_config"
        evidence = f"by {method}" if method else f"it holds {held}"
        raise CheckpointError(
            f"{source.name} is already quantized ({evidence}). Start from the original model."
        )
    if not (narrow or derived):
        return shards
    check_rotations(source.name, config)
    hidden |= {key for key in entries if key.endswith((FP8.input_scale, *KV_SCALES))}
    for key in narrow:
        if not (scale := fp8_scale_key(key, entries)):
            raise no_fp8_scale(key)
        block = scale_block(key, entries[key].shape, entries[scale].shape, config)
        nbytes = entries[key].nbytes + entries[scale].nbytes
        read = partial(read_fp8, shards, key, scale, block)
        derived[key] = _Derived(Entry(source.dtype, entries[key].shape), nbytes, read)
        hidden.add(scale)
    return _View(shards, derived, hidden)


def _experts_apart(model: PreTrainedModel, shards: Shards) -> Shards:
    def read(slab: Slab, device: torch.device, _: int | None) -> Tensor:
        whole = shards.read_exact(slab.key, device, slab.expert)
        return (whole.T if slab.transposed else whole)[slab.rows]

    if not (slabs := unstack(model, shards.entries)):
        return shards
    derived = {}
    hidden = {slab.key for slab in slabs.values()}
    for key, slab in slabs.items():
        whole = shards.entries[slab.key]
        entry = Entry(whole.dtype, slab.shape)
        nbytes = shards.stored_bytes(slab.key) * entry.numel // whole.numel
        derived[key] = _Derived(entry, nbytes, partial(read, slab))
    for key, name in plain_names(model, shards.entries.keys() - hidden).items():
        derived[name] = _alias(shards, key)
        hidden.add(key)
    return _View(shards, derived, hidden)
