"""NVFP4Tensor: a weight [N, K] as E2M1 codes, E4M3 block scales and one FP32 tensor scale.

    value = code * (scale / global_scale)

Checkpoints store codes and scales row by row. In memory the same bits are regrouped so that
one layout feeds both a tensor core's registers and a CPU's vector lanes:

    code_tiles   int32 [ceil(N / 16), K / 16 * 32]    32 words for each 16 x 16 tile
        word 8t + g   byte 2e + h   nibble u   holds row g + 8h, column 2t + e + 8u
    scale_tiles  int32 [ceil(N / 16), ceil(K / 32) * 8]    8 words for each two tiles
        word g        byte 2h + j              holds row g + 8h of tile j

Rows and blocks that only fill a tile are zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import Parts, QuantizedTensor
from nvfp4kit.formats.grids import E2M1, E4M3, pack_e2m1, unpack_e2m1
from nvfp4kit.formats.spec import BLOCK, CODES, GLOBAL_SCALE, NVFP4, SCALES

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = (*MAGNITUDES, *(-value for value in MAGNITUDES))
# Below 0x08 a scale is subnormal, which vLLM's Marlin kernel reads as zero. 0x7F is NaN.
LOWEST_SCALE_BYTE, HIGHEST_SCALE_BYTE = 0x08, 0x7E


def tile_shapes(rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of `code_tiles` and `scale_tiles`."""
    groups = -(-rows // 16)
    return (groups, columns * 2), (groups, -(-columns // 32) * 8)


def global_scale_for(largest: float) -> float:
    """The largest power of two that leaves the scale search room to map `largest` to 3."""
    return 2.0 ** min(math.frexp(3 * E4M3.top / largest)[1] - 1, 110) if largest else 1.0


# Each step trades the odd fields of so many bits in one word for the even fields of its partner
# along an axis. Together they transpose the nibbles of four words.
_SWAPS = ((0, 4, 0x0F0F0F0F), (1, 8, 0x00FF00FF), (0, 16, 0x0000FFFF))


def _transposed(words: Tensor, swaps: Iterable[tuple[int, int, int]]) -> Tensor:
    """int32 [2, 2, ...]. Whole words move several times faster than bytes would."""
    words = words.clone(memory_format=torch.contiguous_format)
    for axis, bits, mask in swaps:
        low, high = words.unbind(axis)
        moved = (low >> bits).bitwise_xor_(high).bitwise_and_(mask)
        high ^= moved
        low ^= moved.bitwise_left_shift_(bits)
    return words


@dataclass(frozen=True, eq=False)
class NVFP4Tensor(QuantizedTensor):
    """A packed weight. Make one with `nvfp4kit.quantize_tensor` or `from_packed`."""

    format, grid, has_block_scales = NVFP4, E2M1, True

    code_tiles: Tensor
    scale_tiles: Tensor
    global_scale: Tensor
    shape: tuple[int, int]
    # ModelOpt stores 1 / global_scale. Inverting that can cost the last bit, so it is kept too.
    multiplier: float | None = None

    @staticmethod
    def range_scale(w: Tensor, largest: float) -> Tensor:
        return w.new_tensor([global_scale_for(largest)], dtype=torch.float32)

    @staticmethod
    def encode(points: Tensor, block_scales: Tensor | None, range_scale: Tensor) -> Parts:
        assert block_scales is not None
        scales = block_scales.to(torch.float8_e4m3fn)
        return {CODES: pack_e2m1(points), SCALES: scales, GLOBAL_SCALE: range_scale}

    @staticmethod
    def decode(parts: Mapping[str, Tensor], multiplier: float | None = None) -> Tensor:
        scales = parts[SCALES].float()
        steps = scales / parts[GLOBAL_SCALE] if multiplier is None else scales * multiplier
        blocks = unpack_e2m1(parts[CODES]).view(*scales.shape, BLOCK)
        return blocks.mul_(steps[..., None]).flatten(1)

    @staticmethod
    def scale_problems(parts: Mapping[str, Tensor], shape: tuple[int, int]) -> Iterator[str]:
        scales = parts[SCALES]
        if scales.dtype != torch.float8_e4m3fn or scales.shape != (shape[0], shape[1] // BLOCK):
            yield "block scales of the wrong type or shape"
            return
        raw = scales.view(torch.uint8)
        if (raw > HIGHEST_SCALE_BYTE).any():
            yield "NaN or negative block scales"
        if ((raw > 0) & (raw < LOWEST_SCALE_BYTE)).any():
            yield "subnormal block scales, which vLLM's Marlin kernel reads as zero"

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor]) -> NVFP4Tensor:
        return cls.from_packed(parts[CODES], parts[SCALES], parts[GLOBAL_SCALE])

    def parts(self) -> Parts:
        return {CODES: self.packed, SCALES: self.scales, GLOBAL_SCALE: self.global_scale}

    @classmethod
    def from_packed(cls, packed: Tensor, scales: Tensor, global_scale: Tensor) -> NVFP4Tensor:
        """Take the compressed-tensors form: uint8 [N, K / 2], E4M3 [N, K / 16], FP32 [1]."""
        _check_packed(packed, scales, global_scale)
        n, blocks = scales.shape
        groups, pairs = -(-n // 16), -(-blocks // 2)
        # Padding also copies, which aligns a slice for the view as int32.
        is_plain = n % 16 == 0 and packed.is_contiguous() and packed.storage_offset() % 4 == 0
        rows = packed if is_plain else F.pad(packed, (0, 0, 0, -n % 16))
        words = rows.flatten().view(torch.int32).view(groups, 2, 8, blocks, 2)
        codes = _transposed(words.permute(4, 1, 0, 3, 2), _SWAPS).permute(2, 3, 0, 1, 4)
        raw = F.pad(scales.view(torch.uint8), (0, blocks % 2, 0, -n % 16))
        raw = raw.flatten().view(torch.int16).view(groups, 2, 8, pairs).permute(0, 3, 2, 1)
        return cls(
            codes.reshape(groups, blocks * 32),
            raw.flatten().view(torch.int32).view(groups, pairs * 8),
            global_scale.to(packed.device, torch.float32).reshape(1),
            (n, blocks * BLOCK),
        )

    @property
    def packed(self) -> Tensor:
        """uint8 [N, K / 2]: two codes a byte, the even element in the low nibble."""
        n, k = self.shape
        groups = len(self.code_tiles)
        codes = self.code_tiles.reshape(groups, k // BLOCK, 2, 2, 8).permute(2, 3, 0, 1, 4)
        words = _transposed(codes, reversed(_SWAPS)).permute(2, 1, 4, 3, 0)
        return words.flatten().view(torch.uint8).view(groups * 16, k // 2)[:n]

    @property
    def scales(self) -> Tensor:
        """float8_e4m3fn [N, K / 16]."""
        n, k = self.shape
        groups, words = self.scale_tiles.shape
        raw = self.scale_tiles.flatten().view(torch.uint8).view(groups, words // 8, 8, 2, 2)
        raw = raw.permute(0, 3, 2, 1, 4).reshape(groups * 16, words // 4)
        return raw[:n, : k // BLOCK].contiguous().view(torch.float8_e4m3fn)

    @property
    def device(self) -> torch.device:
        return self.code_tiles.device

    @property
    def nbytes(self) -> int:
        return self.code_tiles.nbytes + self.scale_tiles.nbytes + self.global_scale.nbytes

    def to(self, device: torch.device | str) -> NVFP4Tensor:
        return replace(
            self,
            code_tiles=self.code_tiles.to(device),
            scale_tiles=self.scale_tiles.to(device),
            global_scale=self.global_scale.to(device),
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weight [N, K], computed in FP32 as the tool that stored it computes it."""
        return self.decode(self.parts(), self.multiplier).to(dtype)


def _check_packed(packed: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    for given in (packed, scales, global_scale):
        if not isinstance(given, Tensor):
            raise InputError(f"from_packed takes tensors, not {type(given).__name__}")
    if packed.dtype != torch.uint8 or scales.dtype != torch.float8_e4m3fn:
        raise InputError(
            f"codes must be uint8 and scales float8_e4m3fn, not {packed.dtype} and {scales.dtype}"
        )
    if scales.ndim != 2 or packed.shape != (len(scales), scales.shape[1] * BLOCK // 2):
        raise InputError(
            f"codes of shape {list(packed.shape)} do not match scales of shape {list(scales.shape)}"
        )
    if global_scale.numel() != 1:
        raise InputError(f"the tensor scale must be one number, not {list(global_scale.shape)}")
    if packed.is_meta:
        return
    if scales.numel() and scales.view(torch.uint8).max() > HIGHEST_SCALE_BYTE:
        raise InputError("a block scale is NaN or negative")
    if not 0 < global_scale.item() < float("inf"):
        raise InputError(f"the tensor scale must be finite and above 0, not {global_scale.item()}")
