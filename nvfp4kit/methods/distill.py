"""Quantization-aware distillation: trains the codes and the norms on the KL to the source.

It starts from GPTQ's result, and the block scales stay fixed. Each weight keeps a latent value
between grid points, in units of its block's scale. The forward pass uses the nearest point, and
the straight-through estimator (Bengio et al., 2013) passes its gradient to the latent value.
Held-out rows choose the step to keep, and the untrained model is among the choices.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.replay import FakeQuantized, parts_of
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.formats.grids import E2M1, pack_e2m1, snap, unpack_e2m1
from nvfp4kit.formats.spec import BLOCK, CODES, DENSE, GLOBAL_SCALE, SCALES
from nvfp4kit.methods.gptq import OFFSET_STEPS, OFFSETS, gptq
from nvfp4kit.methods.layerwise import EXACT, GroupData
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.recipe.schema import Recipe
from nvfp4kit.reporting.progress import Progress

BATCH, EPOCHS, MOST_STEPS, VALIDATIONS = 16, 10, 600, 10
# Learning rates, in units of a block's scale and of a norm's own weight.
RATE, NORM_RATE = 1e-3, 5e-4
BETA1, BETA2, LATENT_LIMIT = 0.9, 0.99, 6.4
SAVE_SECONDS = 600
BEFORE, AFTER, STEP = "held out/before", "held out/after", "held out/step"
STEPS = "held out/steps"


def initialize(group: Group, weights: list[Tensor], data: GroupData) -> Tensors:
    """GPTQ, with the latent values that it rounded. A trial of it needs none."""
    return gptq(group, weights, data, offsets=data.corrects_drift)


def distill(
    model: OffloadedModel, rows: Tensor, held_out: Tensor, recipe: Recipe, store: Store,
    progress: Progress,
) -> Tensors:  # fmt: skip
    """The stored tensors that changed, by key, and the held-out KL BEFORE and AFTER the chosen
    STEP out of all STEPS."""
    steps = recipe.steps or min(math.ceil(EPOCHS * len(rows) / BATCH), MOST_STEPS)
    states = _teacher_states(model, torch.cat([rows, held_out]))
    teacher, held_teacher = states.tensor_split([len(rows)])
    processes = model.processes
    # The processes share a batch, unless a router could leave them with gradients for other layers.
    alone = model.experts or min(BATCH, len(rows)) < 2 * processes.size
    sharing = SINGLE_PROCESS if alone else processes
    student = _Student(model, store, recipe.activations)
    generator = torch.Generator().manual_seed(recipe.seed)
    epochs = math.ceil(steps * BATCH / len(rows))
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(epochs)])
    with model.running(student.linear):
        done, best = _resume(student, store)
        saved = time.monotonic()
        if not best:
            start = student.validate(held_out, held_teacher)
            best = {BEFORE: start, AFTER: start, STEP: torch.tensor(0), STEPS: torch.tensor(steps)}
        for step in range(done + 1, steps + 1):
            picks = sharing.share(order[(step - 1) * BATCH : step * BATCH].unique())
            # A linear warm-up, and then cosine decay.
            schedule = min(20 * step / steps, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps))
            student.train(rows[picks], teacher[picks], schedule, sharing)
            if step * VALIDATIONS // steps > (step - 1) * VALIDATIONS // steps:
                kl = student.validate(held_out, held_teacher)
                if kl < best[AFTER]:
                    best |= {key: tensor.stored().cpu() for key, tensor in student.trained.items()}
                    best |= {AFTER: kl, STEP: torch.tensor(step)}
            if processes.gather(time.monotonic() - saved > SAVE_SECONDS)[0]:
                _save(student, store, step, best)
                saved = time.monotonic()
            progress("Distilling", step, steps)
    return best


@torch.no_grad()
def _teacher_states(model: OffloadedModel, rows: Tensor) -> Tensor:
    """The input of the source's head. It stands in for the source, which is never held whole."""
    with model.running(model.source_linear):
        batches = model.batches(rows, 1024, 32768)
        own = [model.hidden_states(ids).cpu() for ids in batches if len(ids)]
    return model.processes.join(torch.cat(own))


class _Trained(ABC):
    """Takes an Adam step as soon as its gradient is whole, so that no gradient is kept.

    `latent` is [..., width], and the elements of its last axis share a second moment.
    """

    def __init__(self, parameter: Tensor, latent: Tensor) -> None:
        self._parameter = parameter.requires_grad_()
        self.rate = 0.0
        self.processes = SINGLE_PROCESS
        self.state = {
            "latent": latent,
            "mean": torch.zeros_like(latent, dtype=torch.bfloat16),
            "square": torch.zeros_like(latent[..., :1]),
            "steps": torch.tensor(0, device="cpu"),
        }
        parameter.register_post_accumulate_grad_hook(self._step)

    def _latent_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(self.state["latent"].shape)

    @abstractmethod
    def _value(self) -> Tensor: ...

    def stored(self) -> Tensor:
        return self._value()

    @torch.no_grad()
    def _step(self, parameter: Tensor) -> None:
        latent, mean, square, steps = self.state.values()
        gradient = self._latent_gradient(self.processes.sum(parameter.grad))  # type: ignore[arg-type]
        parameter.grad = None
        count = int(steps.add_(1))
        mean.lerp_(gradient.to(mean.dtype), 1 - BETA1)
        norm = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float32)
        square.mul_(BETA2).addcmul_(norm, norm, value=1 - BETA2)
        rate = self.rate * (gradient.shape[-1] * (1 - BETA2**count)) ** 0.5 / (1 - BETA1**count)
        latent.addcdiv_(mean, square.sqrt().add_(1e-20), value=-rate)
        latent.clamp_(-LATENT_LIMIT, LATENT_LIMIT)
        self.update_weight()

    def update_weight(self) -> None:
        self._parameter.data.copy_(self._value().view_as(self._parameter))


class _TrainedCodes(_Trained):
    def __init__(self, weight: Tensor, parts: Mapping[str, Tensor]) -> None:
        latent = unpack_e2m1(parts[CODES]) + parts.get(OFFSETS, 0) / OFFSET_STEPS
        self._scales = (parts[SCALES].float() / parts[GLOBAL_SCALE])[..., None].to(weight.dtype)
        latent.clamp_(-LATENT_LIMIT, LATENT_LIMIT)
        super().__init__(weight, latent.unflatten(1, (-1, BLOCK)))

    def _value(self) -> Tensor:
        return snap(self.state["latent"], E2M1).mul_(self._scales)

    def stored(self) -> Tensor:
        return pack_e2m1(snap(self.state["latent"], E2M1).flatten(1))


class _TrainedNorm(_Trained):
    """Its latent value is each element's relative change. The model sees it as it is stored."""

    def __init__(self, weight: Tensor, source: Tensor) -> None:
        self._source = source
        super().__init__(weight, torch.zeros_like(source, dtype=torch.float32)[..., None])

    def _latent_gradient(self, gradient: Tensor) -> Tensor:
        return (gradient * self._source)[..., None]

    def _value(self) -> Tensor:
        return (self._source * (1 + self.state["latent"][..., 0])).to(self._source.dtype)


class _Student:
    def __init__(self, model: OffloadedModel, store: Store, activations: bool) -> None:
        self._model = model
        self._layers = dict[str, FakeQuantized]()
        self.trained = dict[str, _Trained]()
        for group in filter(None, [*model.groups, model.head_group]):
            self._add(group, store, activations)
        for key, target in model.targets.items():
            owner, _, leaf = target.rpartition(".")
            module = model.model.get_submodule(owner) if leaf == "weight" else None
            if module is not None and "norm" in type(module).__name__.lower():
                self.trained[key] = _TrainedNorm(module.weight, model.tensor(key))

    def _add(self, group: Group, store: Store, activations: bool) -> None:
        model = self._model
        if group.format is DENSE:
            self._layers |= {x.name: FakeQuantized(model.weight(x)) for x in group.layers}
            return
        made = store[group.name]
        for layer in group.layers:
            parts = parts_of(layer, made, model.device)
            fake = FakeQuantized.of(parts, group.format, model.dtype, activations)
            self._layers[layer.name] = fake
            has_codes = group.format.tensor_type.has_block_scales
            if has_codes and group is not model.head_group and EXACT not in made:
                self.trained[f"{layer.name}.{CODES}"] = _TrainedCodes(fake.weight, parts)

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        fake = self._layers[layer.name]
        return F.linear(fake.round_inputs(x), fake.weight, bias)

    def _kl(self, hidden: Tensor, teacher: Tensor) -> Iterator[Tensor]:
        """Summed over each slice of tokens."""
        head = self._model.head
        group = self._model.head_group
        own = self._layers[group.name] if group else FakeQuantized(head.module.weight)
        teacher = teacher.to(hidden.device).flatten(0, -2)
        for start in range(0, len(hidden), head.rows):
            ours, theirs = hidden[start : start + head.rows], teacher[start : start + head.rows]
            truth = head.logits(theirs).log_softmax(-1, torch.float32)
            guess = head.logits(own.round_inputs(ours), own.weight).log_softmax(-1, torch.float32)
            yield (truth.exp() * (truth - guess)).sum()

    def train(self, ids: Tensor, teacher: Tensor, schedule: float, processes: ProcessGroup) -> None:
        for tensor in self.trained.values():
            tensor.processes = processes
            tensor.rate = schedule * (RATE if isinstance(tensor, _TrainedCodes) else NORM_RATE)
        with self._model.differentiable(ids.numel()):
            hidden = self._model.hidden_states(ids.to(self._model.device))
            detached = hidden.detach().flatten(0, -2).requires_grad_()
            for kl in self._kl(detached, teacher):
                kl.backward()
            self._model.backward(hidden, detached.grad)  # type: ignore[arg-type]

    @torch.no_grad()
    def validate(self, rows: Tensor, teacher: Tensor) -> Tensor:
        total = 0.0
        for ids, states in zip(rows.split(BATCH), teacher.split(BATCH), strict=True):
            hidden = self._model.hidden_states(ids.to(self._model.device))
            total += float(sum(self._kl(hidden.flatten(0, -2), states)))
        return torch.tensor(total / rows.numel())


def _save(student: _Student, store: Store, step: int, best: Tensors) -> None:
    """Two sets of pieces take turns, so that one is whole while the other is written."""
    side = 1 - int(store["training"]["side"]) if "training" in store else 0
    for key, tensor in student.trained.items():
        store[f"training {side}/{key}"] = tensor.state
    store["training"] = best | {"side": torch.tensor(side), "done": torch.tensor(step)}


def _resume(student: _Student, store: Store) -> tuple[int, Tensors]:
    if "training" not in store:
        return 0, {}
    best = store["training"]
    side, done = int(best.pop("side")), int(best.pop("done"))
    for key, tensor in student.trained.items():
        for name, saved in store[f"training {side}/{key}"].items():
            tensor.state[name].copy_(saved)
        tensor.update_weight()
    return done, best
