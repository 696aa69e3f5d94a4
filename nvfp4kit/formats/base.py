"""What the tensor type of every format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

from nvfp4kit.formats.grids import Grid, snap
from nvfp4kit.formats.spec import SCALES, Format

Parts = dict[str, Tensor]  # a weight's stored tensors, by the keys in its Format


class QuantizedTensor(ABC):
    """A weight [N, K], as a frozen dataclass of the tensors that its kernels read."""

    format: ClassVar[Format]
    grid: ClassVar[Grid]  # what its codes can be
    has_block_scales: ClassVar[bool] = False
    dtype: ClassVar[torch.dtype] = torch.float32  # What it decodes to. PEFT reads this.
    if TYPE_CHECKING:  # A field or a property will do.

        @property
        def shape(self) -> tuple[int, int]: ...

    @staticmethod
    @abstractmethod
    def range_scale(w: Tensor, largest: float) -> Tensor:
        """The factor, [1] or [N, 1], that fits w to the grid. `largest` is max |w| over w and the
        layers that servers fuse with it."""

    @staticmethod
    @abstractmethod
    def encode(points: Tensor, block_scales: Tensor | None, range_scale: Tensor) -> Parts:
        """The stored form of `points * block_scales / range_scale`, with points on the grid."""

    @staticmethod
    @abstractmethod
    def decode(parts: Mapping[str, Tensor]) -> Tensor:
        """The FP32 weight. Every dequantization outside a kernel is this one."""

    @classmethod
    @abstractmethod
    def from_parts(cls, parts: Mapping[str, Tensor]) -> Self:
        """Raises InputError if they are not a valid weight."""

    @abstractmethod
    def parts(self) -> Parts:
        """The inverse of `from_parts`."""

    @classmethod
    def nearest(cls, w: Tensor, largest: float) -> Parts:
        """Round to nearest. A format with block scales has a kernel for this instead."""
        scale = cls.range_scale(w, largest)
        return cls.encode(snap(w.float() * scale, cls.grid), None, scale)

    @staticmethod
    def scale_problems(parts: Mapping[str, Tensor], shape: tuple[int, int]) -> Iterator[str]:
        """What a server would load without complaint and then compute wrongly."""
        if not parts[SCALES].float().isfinite().all():
            yield "NaN or infinite scales"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weight [N, K], computed in FP32."""
        return self.decode(self.parts()).to(dtype)
