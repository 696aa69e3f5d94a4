"""The quantized model as distillation trains it, with the block scales fixed.

Each weight keeps a latent value between grid points, in units of its block's scale. The forward
pass uses the nearest point, and the straight-through estimator (Bengio et al., 2013) passes its
gradient to the latent value. Norms, and an embedding that is also the head, are trained as they
are. The optimizer is RMSProp, in kernels/rmsprop.py. Momentum adds nothing to it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.replay import FakeQuantized, parts_of
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.formats.grids import pack_e2m1, unpack_e2m1
from nvfp4kit.formats.spec import BLOCK, CODES, DENSE, GLOBAL_SCALE, NVFP4, SCALES
from nvfp4kit.kernels.divergence import divergence
from nvfp4kit.kernels.rmsprop import (
    DECAY,
    LATENT_LIMIT,
    LATENT_STEPS,
    points_of,
    running_rms,
    step_codes,
)
from nvfp4kit.methods.gptq import OFFSET_STEPS, OFFSETS
from nvfp4kit.methods.layerwise import EXACT
from nvfp4kit.models.head import Head
from nvfp4kit.models.layers import Group, Layer

# Learning rates, in units of a typical block's scale, a norm's own weight and an embedding's RMS.
RATE, NORM_RATE, EMBEDDING_RATE = 2e-3, 5e-4, 1.5e-3
# Rounded inputs leave several times the KL, which is worth moving further for: in that order.
W4A4_FACTORS = 1.5, 4.0, 2.0
# The share of the mean RMS gradient that damps each token's. Most tokens are not in a batch.
EMBEDDING_DAMPING = 0.3


class Trained(ABC):
    """A parameter and its `latent` [..., width], whose last axis shares a second moment."""

    def __init__(self, parameter: Tensor, latent: Tensor) -> None:
        self.parameter = parameter.requires_grad_()
        self.schedule, self.processes = 0.0, SINGLE_PROCESS
        self.state = {
            "latent": latent,
            "square": torch.zeros_like(latent[..., :1], dtype=torch.float32),
            "steps": torch.tensor(0, device="cpu"),
        }

    @abstractmethod
    def _move(self, gradient: Tensor, rate: float) -> None:
        """Down the gradient, by its share of the RMS times `rate`. The weight follows."""

    @abstractmethod
    def update_weight(self) -> None: ...

    @abstractmethod
    def stored(self) -> Tensor: ...

    @torch.no_grad()
    def step(self) -> None:
        """Uses up the parameter's gradient, if it has one."""
        if self.parameter.grad is None:
            return
        gradient = self.processes.sum(self.parameter.grad).reshape(self.state["latent"].shape)
        self.parameter.grad = None
        self.state["steps"].add_(1)
        self._move(gradient, self.schedule * self._bias)

    @property
    def _bias(self) -> float:
        """The share of the true RMS that a running one has reached."""
        return float((1 - DECAY ** int(self.state["steps"])) ** 0.5)


class _Codes(Trained):
    """Steps as soon as its gradient is whole, so that no gradient is kept."""

    def __init__(
        self, weight: Tensor, parts: Mapping[str, Tensor], dither: torch.Generator
    ) -> None:
        points = unpack_e2m1(parts[CODES])
        latent = (points + parts.get(OFFSETS, 0) / OFFSET_STEPS).mul_(LATENT_STEPS).round_()
        latent = (
            latent.clamp_(-LATENT_LIMIT, LATENT_LIMIT).to(torch.int16).unflatten(1, (-1, BLOCK))
        )
        super().__init__(weight, latent)
        self._scales = (parts[SCALES].float() / parts[GLOBAL_SCALE])[..., None].to(weight.dtype)
        self._dither = dither
        self.state["typical"] = torch.tensor(0.0, device="cpu")  # RMS gradient, over all layers
        weight.register_post_accumulate_grad_hook(lambda _: self.step())

    def _move(self, gradient: Tensor, rate: float) -> None:
        latent, square, _, typical = self.state.values()
        dither = torch.rand(latent.shape, generator=self._dither, device=latent.device)
        weight = self.parameter.data.view(latent.shape)
        step_codes(
            latent,
            square,
            weight,
            gradient,
            self._scales,
            dither,
            rate * RATE,
            float(typical) * self._bias,
        )

    def median_rms(self) -> float:
        """Of its blocks' gradients, in codes. It is 0 for an expert that has had no token."""
        rms = self.state["square"].sqrt().mul_(self._scales).flatten()
        return rms[:: len(rms) // 4096 | 1].median().item() / (self._bias or 1)

    def update_weight(self) -> None:
        self.parameter.data.copy_(points_of(self.state["latent"]).mul_(self._scales).flatten(1))

    def stored(self) -> Tensor:
        return pack_e2m1(points_of(self.state["latent"]).flatten(1))


class _Dense(Trained):
    """Its latent value is its change, in `units`. The model sees it in the type that is stored."""

    def __init__(
        self, parameter: Tensor, source: Tensor, units: Tensor, width: int, damping: float = 0.0
    ) -> None:
        latent = torch.zeros_like(source, dtype=torch.float32).view(-1, width)
        super().__init__(parameter, latent)
        self._source, self._units, self._damping = source, units, damping

    def _move(self, gradient: Tensor, rate: float) -> None:
        rms = running_rms(self.state["square"], gradient)
        rms = rms + self._damping * rms.square().mean().sqrt() if self._damping else rms
        self.state["latent"].addcdiv_(gradient, rms, value=-rate)
        self.update_weight()

    def update_weight(self) -> None:
        self.parameter.data.copy_(self.stored())

    def stored(self) -> Tensor:
        change = self.state["latent"].view_as(self._source)
        return torch.addcmul(self._source, change, self._units).to(self._source.dtype)


def with_scale_gradient(x: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, whose errors also grow with their block's largest input, as in LSQ (Esser et al.,
    2020). Passed straight through, the gradient would never ask for smaller outliers."""
    tops = x.unflatten(-1, (-1, BLOCK)).abs().amax(-1, keepdim=True)
    fixed = tops.detach()
    errors = (rounded - x).detach().unflatten(-1, (-1, BLOCK)) / fixed.clamp(min=1e-30)
    return rounded + (errors * (tops - fixed)).flatten(-2)


class Student:
    """`trained` is by the key under which each tensor is stored."""

    def __init__(
        self, model: OffloadedModel, store: Store, teacher: Head, activations: bool
    ) -> None:
        self._model, self._teacher, self._activations = model, teacher, activations
        self._layers = dict[str, FakeQuantized]()
        self._dither = torch.Generator(model.device)
        self.trained = dict[str, Trained]()
        self._embedding: Trained | None = None
        self._centred: tuple[Tensor, Tensor] | None = None  # the source's head, and its mean row
        self._factor, for_norms, for_embedding = W4A4_FACTORS if activations else (1.0, 1.0, 1.0)
        for group in filter(None, [*model.groups, model.head_group]):
            self._add(group, store)
        head, embedding = model.head.module.weight, model.model.get_input_embeddings().weight
        # An embedding of its own gains little, and would double what a step holds for the head.
        tied = head is embedding and not model.head_group
        for key, target in model.targets.items():
            owner, _, leaf = target.rpartition(".")
            module = model.model.get_submodule(owner) if leaf == "weight" else None
            if module is not None and "norm" in type(module).__name__.lower():
                source = model.tensor(key)
                self.trained[key] = _Dense(
                    module.weight, source, for_norms * NORM_RATE * source.float().abs(), 1
                )
            elif tied and getattr(module, "weight", None) is head:
                source = model.tensor(key)
                rms = torch.linalg.vector_norm(source, dim=1, keepdim=True, dtype=torch.float32)
                units = rms * for_embedding * EMBEDDING_RATE / source.shape[1] ** 0.5
                self.trained[key] = _Dense(
                    embedding, source, units, source.shape[1], EMBEDDING_DAMPING
                )
                self._embedding = self._embedding or self.trained[key]

    def centre_heads(self, exact: Tensor) -> None:
        """From now on, take the mean row of `exact`, the source's head, off both heads before they
        are rounded to the model's type. That changes no probability."""
        mean = exact.mean(0, dtype=torch.float32)
        self._centred = (exact - mean).to(self._model.dtype), mean

    def _add(self, group: Group, store: Store) -> None:
        model = self._model
        if group.format is DENSE:
            self._layers |= {x.name: FakeQuantized(model.weight(x)) for x in group.layers}
            return
        made = store[group.name]
        for layer in group.layers:
            parts = parts_of(layer, made, model.device)
            fake = FakeQuantized.of(parts, group.format, model.dtype, self._activations)
            self._layers[layer.name] = fake
            has_codes = group.format.tensor_type.has_block_scales
            if has_codes and group is not model.head_group and EXACT not in made:
                self.trained[f"{layer.name}.{CODES}"] = _Codes(fake.weight, parts, self._dither)

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        fake = self._layers[layer.name]
        rounded = fake.round_inputs(x)
        is_fp4 = self._activations and self._model.group_of[layer.name].format is NVFP4
        if is_fp4 and x.requires_grad:
            rounded = with_scale_gradient(x, rounded)
        return F.linear(rounded, fake.weight, bias)

    def _logits(self, hidden: Tensor, teacher: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Ours and the source's, for each slice of tokens, given the inputs of both heads."""
        head, group = self._model.head, self._model.head_group
        own = self._layers[group.name] if group else FakeQuantized(head.module.weight)
        weight, source = own.weight, None
        if self._centred:
            source, mean = self._centred
            if self._embedding:
                # The difference is zero, and passes the gradient on.
                weight = (self._embedding.stored() - mean).to(weight) + (weight - weight.detach())
            else:
                weight = (weight - mean).to(weight) if group else source
        for start in range(0, len(hidden), head.rows):
            ours, theirs = hidden[start : start + head.rows], teacher[start : start + head.rows]
            yield head.logits(own.round_inputs(ours), weight), self._teacher.logits(theirs, source)

    def train(
        self, ids: Tensor, teacher: Tensor, schedule: float, seed: int, processes: ProcessGroup
    ) -> None:
        """One step, at that share of the learning rates."""
        self._dither.manual_seed(seed)
        for tensor in self.trained.values():
            tensor.processes = processes
            tensor.schedule = schedule * (self._factor if isinstance(tensor, _Codes) else 1)
        with self._model.differentiable(ids.numel()):
            hidden = self._model.hidden_states(ids)
            detached = hidden.detach().flatten(0, -2).requires_grad_()
            for guess, truth in self._logits(detached, teacher.flatten(0, -2)):
                guess.backward(guess.detach().softmax(-1).sub_(truth.softmax(-1)))  # the KL's
            self._model.backward(hidden, detached.grad)  # type: ignore[arg-type]
        for tensor in self.trained.values():
            tensor.step()

    def measure_typical_gradient(self) -> None:
        """The geometric mean of the layers' medians, by size. Codes hardly move until then."""
        codes = [x for x in self.trained.values() if isinstance(x, _Codes)]
        if medians := [(rms, x.parameter.numel()) for x in codes if (rms := x.median_rms()) > 0]:
            logs, sizes = zip(*((math.log(rms), size) for rms, size in medians), strict=True)
            for tensor in codes:
                tensor.state["typical"].fill_(math.exp(fmean(logs, sizes)))

    @torch.no_grad()
    def summed_kl(self, ids: Tensor, teacher: Tensor) -> Tensor:
        hidden = self._model.hidden_states(ids).flatten(0, -2)
        slices = self._logits(hidden, teacher.flatten(0, -2))
        return torch.stack([divergence(*logits)[:, 2].sum() for logits in slices]).sum()
