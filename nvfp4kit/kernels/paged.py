"""A paged KV cache, and causal attention over it for a flat row of tokens (Kwon et al., 2023).

A token's result has the bits that `attention` gives on its sequence alone, with keys and values
that `round_kv` has rounded. No call reads a tensor's values on the host, and every grid follows
from shapes, so a CUDA graph or a CPU graph can hold a step.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.grids import E2M1, E4M3, pack_e2m1, snap, unpack_e2m1
from nvfp4kit.formats.spec import BLOCK, DENSE, FP8, NVFP4, Format
from nvfp4kit.kernels.attend import WIDEST_HEAD, attention_torch
from nvfp4kit.kernels.inputs import round_to_fp8, round_to_nvfp4
from nvfp4kit.kernels.ops import body, library_op, like_input

PAGE = 128  # tokens. Every attention kernel's block of keys divides it.


class _FP8Rows:
    """A head is stored as E4M3 bytes, and stands for those times the scale."""

    @staticmethod
    def size(depth: int) -> int:
        return depth

    @staticmethod
    def depth(size: int) -> int:
        return size

    @staticmethod
    def usable(scale: float) -> float:
        """The nearest scale that FP16 and BF16 both hold, so one 16-bit multiply dequantizes."""
        fraction, exponent = math.frexp(min(max(scale, 2.0**-14), 2.0**7))
        return math.ldexp(round(fraction * 256), exponent - 8)

    @staticmethod
    def round(x: Tensor, scale: float) -> Tensor:
        return round_to_fp8(x, x.new_full((1,), scale, dtype=torch.float32))

    @staticmethod
    def encode(x: Tensor) -> Tensor:
        return snap(x, E4M3).to(torch.float8_e4m3fn).view(torch.uint8)

    @staticmethod
    def decode(rows: Tensor) -> Tensor:
        return rows.view(torch.float8_e4m3fn).float()


class _NVFP4Rows:
    """A head is stored as its E2M1 codes, then its block scales, padded for 8-byte loads."""

    @staticmethod
    def size(depth: int) -> int:
        return -(-depth * 9 // BLOCK // 8) * 8

    @staticmethod
    def depth(size: int) -> int:
        return size // 9 * BLOCK

    @staticmethod
    def usable(scale: float) -> float:
        """A power of two that covers the range of an FP8 cache with that scale."""
        return 2.0 ** (round(math.log2(_FP8Rows.usable(scale))) - 2)

    @staticmethod
    def round(x: Tensor, scale: float) -> Tensor:
        return round_to_nvfp4(x, x.new_full((1,), 1 / scale, dtype=torch.float32))

    @classmethod
    def encode(cls, x: Tensor) -> Tensor:
        blocks = x.unflatten(1, (-1, BLOCK))
        scales = snap(blocks.abs().amax(2, keepdim=True) / x.new_full((), E2M1.top), E4M3)
        codes = pack_e2m1(snap(blocks / scales.where(scales != 0, torch.inf), E2M1).flatten(1))
        rows = torch.cat([codes, _FP8Rows.encode(scales[..., 0])], 1)
        return F.pad(rows, (0, cls.size(x.shape[1]) - rows.shape[1]))

    @classmethod
    def decode(cls, rows: Tensor) -> Tensor:
        blocks = cls.depth(rows.shape[1]) // BLOCK
        scales = _FP8Rows.decode(rows[:, 8 * blocks : 9 * blocks])
        return unpack_e2m1(rows[:, : 8 * blocks]) * scales.repeat_interleave(BLOCK, 1)


_ROWS: dict[int, _FP8Rows | _NVFP4Rows] = {FP8.bits: _FP8Rows(), NVFP4.bits: _NVFP4Rows()}


class KVCache(NamedTuple):
    """One layer's pages, contiguous. Masked values are multiplied by 0, so all must be finite."""

    keys: Tensor  # [pages, KV heads, PAGE, dk], or the bytes of each head in a quantized format
    values: Tensor  # [pages, KV heads, PAGE, dv]
    bits: int = DENSE.bits
    key_scale: float = 1.0
    value_scale: float = 1.0

    @property
    def value_depth(self) -> int:
        size = self.values.shape[3]
        return _ROWS[self.bits].depth(size) if self.bits in _ROWS else size


class Sequences(NamedTuple):
    """The sequences of one step, as int32 tensors. One that is not in use has no tokens or keys."""

    starts: Tensor  # [S + 1]: sequence s has the tokens from starts[s] to starts[s + 1]
    lengths: Tensor  # [S]: its keys, of which its tokens are the last
    table: Tensor  # [S, width]: its pages. Those that no token attends to may be any number
    most_queries: int  # a bound on the tokens of one sequence


def new_cache(
    pages: int, key_heads: int, dk: int, dv: int, dtype: torch.dtype, device: torch.device | str,
    format: Format | None = None, key_scale: float = 1.0, value_scale: float = 1.0,
) -> KVCache:  # fmt: skip
    """An empty cache. The scales are those of an FP8 cache, as checkpoints store them."""
    if max(dk, dv) > WIDEST_HEAD:
        raise InputError(f"attention takes heads up to {WIDEST_HEAD} wide, not {dk} and {dv}")
    format, scales = format or DENSE, (1.0, 1.0)
    if rows := _ROWS.get(format.bits):
        _check_depth(dk)
        _check_depth(dv)
        dk, dv, dtype = rows.size(dk), rows.size(dv), torch.uint8
        scales = rows.usable(key_scale), rows.usable(value_scale)
    keys = torch.zeros(pages, key_heads, PAGE, dk, dtype=dtype, device=device)
    return KVCache(keys, keys.new_zeros(pages, key_heads, PAGE, dv), format.bits, *scales)


def _check_depth(depth: int) -> None:
    if depth % BLOCK:
        raise InputError(f"a quantized KV cache needs heads that 16 divides, not of {depth}")


@library_op(like_input, lambda needed, gradients, *_: (gradients[0], None, None))
def _round_kv(x: Tensor, bits: int, scale: float) -> Tensor:
    return _ROWS[bits].round(x.detach(), _ROWS[bits].usable(scale))


def round_kv(x: Tensor, format: Format, scale: float = 1.0) -> Tensor:
    """Keys or values [..., depth] as a cache in that format, made with that scale, returns them."""
    _check_depth(x.shape[-1])
    return _round_kv(x, format.bits, float(scale))


def write_cache_torch(cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
    kept = slots >= 0
    for pages, x, scale in ((cache.keys, k, cache.key_scale), (cache.values, v, cache.value_scale)):
        if rows := _ROWS.get(cache.bits):
            x = rows.encode(x.flatten(0, 1).float() / x.new_full((), scale, dtype=torch.float32))
        size = pages.shape[2]
        pages[slots[kept] // size, :, slots[kept] % size] = x.reshape(*k.shape[:2], -1)[kept]


def write_cache(cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Store k and v [tokens, KV heads, depth] at `slots`, each `page * PAGE + offset`.

    A negative slot is skipped. The page size is read from the cache's shape, so this also fills a
    static cache, which has one long page for each sequence.
    """
    body("rope", slots).rope_and_cache(None, k, v, None, None, cache, slots, (None,) * 3)


def paged_attention_torch(
    q: Tensor, cache: KVCache, sequences: Sequences, *, window: int | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    chunked: bool = False,
) -> Tensor:  # fmt: skip
    def gathered(pages: Tensor, factor: float, own: Tensor, length: int) -> Tensor:
        x = pages[own.clamp(0, len(pages) - 1)].transpose(0, 1).flatten(1, 2)[:, :length]
        if rows := _ROWS.get(cache.bits):
            x = (rows.decode(x.flatten(0, 1)) * factor).unflatten(0, x.shape[:2]).to(q.dtype)
        return x[None]

    y = q.new_zeros(*q.shape[:2], cache.value_depth)
    spans, lengths = pairwise(sequences.starts.tolist()), sequences.lengths.tolist()
    for (start, end), length, own in zip(spans, lengths, sequences.table, strict=True):
        if start < end:
            k = gathered(cache.keys, cache.key_scale, own, length)
            v = gathered(cache.values, cache.value_scale, own, length)
            y[start:end] = attention_torch(
                q[None, start:end].transpose(1, 2), k, v,
                causal=True, window=window, scale=scale, softcap=softcap, chunked=chunked,
                sinks=sinks if sinks is None or sinks.ndim == 1 else sinks[start:end],
            )[0].transpose(0, 1)  # fmt: skip
    return y


def paged_attention(
    q: Tensor, cache: KVCache, sequences: Sequences, *, window: int | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    chunked: bool = False,
) -> Tensor:  # fmt: skip
    """[tokens, heads, dv] for q [tokens, heads, dk]. Tokens past the last sequence get zeros.
    `sinks` are [heads] or [tokens, heads]."""
    most_keys = sequences.table.shape[1] * PAGE
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    sinks = None if sinks is None else sinks.contiguous()
    options = min(window or most_keys, most_keys), scale, float(softcap or 0), sinks, chunked
    return body("attention", q).paged_attention(q, cache, sequences, *options)
