"""Tensors that take an Adam step as soon as their gradient is whole, so that none is kept."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nvfp4kit.calibration.stored import OFFSET_STEPS, OFFSETS, steps_of
from nvfp4kit.distributed import SINGLE_PROCESS
from nvfp4kit.formats.grids import E2M1, pack_e2m1, snap, unpack_e2m1
from nvfp4kit.formats.spec import (
    BLOCK,
    CODES,
)

MOMENTUM, MEMORY, REACH = 0.9, 0.99, 6.4


class _Trained:
    """`position` is [..., width], and the elements of its last axis share a second moment."""

    def __init__(self, parameter: Tensor, position: Tensor) -> None:
        self._parameter, self.rate, self.processes = parameter.requires_grad_(), 0.0, SINGLE_PROCESS
        self.state = {
            "position": position,
            "mean": torch.zeros_like(position, dtype=torch.bfloat16),
            "square": torch.zeros_like(position[..., :1]),
            "steps": torch.tensor(0, device="cpu"),
        }
        parameter.register_post_accumulate_grad_hook(self._step)

    def _slope(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(self.state["position"].shape)

    def _value(self) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def _step(self, parameter: Tensor) -> None:
        position, mean, square, steps = self.state.values()
        slope, count = self._slope(self.processes.sum(parameter.grad)), int(steps.add_(1))  # type: ignore[arg-type]
        parameter.grad = None
        mean.lerp_(slope.to(mean.dtype), 1 - MOMENTUM)
        length = torch.linalg.vector_norm(slope, dim=-1, keepdim=True, dtype=torch.float32)
        square.mul_(MEMORY).addcmul_(length, length, value=1 - MEMORY)
        rate = self.rate * (slope.shape[-1] * (1 - MEMORY**count)) ** 0.5 / (1 - MOMENTUM**count)
        position.addcdiv_(mean, square.sqrt().add_(1e-20), value=-rate).clamp_(-REACH, REACH)
        self._refresh()

    def _refresh(self) -> None:
        self._parameter.data.copy_(self._value().view_as(self._parameter))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])
        self._refresh()


class TrainedCodes(_Trained):
    def __init__(self, weight: Tensor, parts: Mapping[str, Tensor]) -> None:
        position = unpack_e2m1(parts[CODES]) + parts.get(OFFSETS, 0) / OFFSET_STEPS
        self._steps = steps_of(parts).to(weight.dtype)
        super().__init__(weight, position.clamp_(-REACH, REACH).unflatten(1, (-1, BLOCK)))

    def _value(self) -> Tensor:
        return snap(self.state["position"], E2M1).mul_(self._steps)

    def stored(self) -> Tensor:
        return pack_e2m1(snap(self.state["position"], E2M1).flatten(1))


class TrainedNorm(_Trained):
    """Its position is each element's relative change. The model sees it as it will be stored."""

    def __init__(self, weight: Tensor, source: Tensor) -> None:
        self._source = source
        super().__init__(weight, torch.zeros_like(source, dtype=torch.float32)[..., None])

    def _slope(self, gradient: Tensor) -> Tensor:
        return (gradient * self._source)[..., None]

    def _value(self) -> Tensor:
        return (self._source * (1 + self.state["position"][..., 0])).to(self._source.dtype)

    stored = _value
