"""Trains the codes and the norms on the KL to the source, with the block scales fixed.

Each weight keeps a position between grid points, in units of its block's scale. The forward pass
uses the nearest point, and the gradient moves the position. Held-out rows choose the step to keep,
and the untrained model is among the choices.
"""

import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.stored import Decoded, decoded, parts_of
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.formats.spec import (
    CODES,
    DENSE,
    NVFP4,
)
from nvfp4kit.methods.trained import TrainedCodes, TrainedNorm
from nvfp4kit.models.head import head_input
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.recipe.schema import Recipe

BATCH, EPOCHS, MOST_STEPS, CHECKS = 16, 10, 600, 10
# In units of a block's scale, and of a norm's own weight.
RATE, NORM_RATE = 1e-3, 5e-4
SAVE_SECONDS = 600
BEFORE, AFTER, STEP = "held out/before", "held out/after", "held out/step"


def default_steps(rows: int) -> int:
    return min(math.ceil(EPOCHS * rows / BATCH), MOST_STEPS)


class _Student:
    def __init__(self, hollow: OffloadedModel, store: Store, activations: bool) -> None:
        self._hollow, self._layers = hollow, dict[str, Decoded]()
        self.trained = dict[str, TrainedCodes | TrainedNorm]()
        for group in dict.fromkeys(g.name for g in hollow.group_of.values()):
            self._add(hollow.group_of[group], store, activations)
        for key, target in hollow.targets.items():
            owner, _, leaf = target.rpartition(".")
            if (
                leaf == "weight"
                and "norm" in type(hollow.model.get_submodule(owner)).__name__.lower()
            ):
                module = hollow.model.get_submodule(owner)
                stored = hollow.tensor(key)
                self.trained[key] = TrainedNorm(getattr(module, leaf), stored)

    def _add(self, group: Group, store: Store, activations: bool) -> None:
        hollow, made = self._hollow, {} if group.format is DENSE else store[group.name]
        for layer in group.layers:
            parts = parts_of(layer, made, hollow.device)
            found = (
                decoded(parts, hollow.dtype, activations) if made else Decoded(hollow.weight(layer))
            )
            self._layers[layer.name] = found
            if group.format is NVFP4 and group is not hollow.head_group:
                self.trained[f"{layer.name}.{CODES}"] = TrainedCodes(found.weight, parts)

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        found = self._layers[layer.name]
        return F.linear(found.rounded(x), found.weight, bias)

    def kl(self, hidden: Tensor, wanted: Tensor) -> Iterator[Tensor]:
        """Summed over each slice of tokens."""
        head, group = self._hollow.head, self._hollow.head_group
        own = self._layers[group.name] if group else Decoded(head.module.weight)
        for start in range(0, len(hidden), head.rows):
            ours, theirs = hidden[start : start + head.rows], wanted[start : start + head.rows]
            truth = head.logits(theirs).log_softmax(-1, torch.float32)
            guess = head.logits(own.rounded(ours), own.weight).log_softmax(-1, torch.float32)
            yield (truth.exp() * (truth - guess)).sum()

    def learn(self, ids: Tensor, wanted: Tensor, pace: float, processes: ProcessGroup) -> None:
        for tensor in self.trained.values():
            tensor.processes = processes
            tensor.rate = pace * (RATE if isinstance(tensor, TrainedCodes) else NORM_RATE)
        with self._hollow.differentiable():
            hidden = head_input(self._hollow.model, ids)
            cut = hidden.detach().flatten(0, -2).requires_grad_()
            for kl in self.kl(cut, wanted.flatten(0, -2)):
                kl.backward()
            hidden.backward(cut.grad.view_as(hidden))  # type: ignore[union-attr]

    @torch.no_grad()
    def score(self, rows: Tensor, wanted: Tensor) -> float:
        total = 0.0
        for ids, truth in zip(rows.split(BATCH), wanted.split(BATCH), strict=True):
            hidden = head_input(self._hollow.model, ids.to(self._hollow.device)).flatten(0, -2)
            total += float(sum(self.kl(hidden, truth.to(hidden.device).flatten(0, -2))))
        return total / rows.numel()


@torch.no_grad()
def _source_states(hollow: OffloadedModel, rows: Tensor) -> Tensor:
    """What the source's head is given. It stands in for the source, which is never held whole."""
    with hollow.running(hollow.as_source):
        own = [
            head_input(hollow.model, ids).cpu() for ids in hollow.chunks(rows, 2, 64) if len(ids)
        ]
    return hollow.processes.join(torch.cat(own))


def distill(
    hollow: OffloadedModel, rows: Tensor, held_out: Tensor, steps: int, recipe: Recipe,
    store: Store, report: Callable[[int], None],
) -> Tensors:  # fmt: skip
    """The stored tensors that changed, by key, and the held-out KL BEFORE and AFTER its STEP."""
    states = _source_states(hollow, torch.cat([rows, held_out]))
    wanted, held_wanted, processes = states[: len(rows)], states[len(rows) :], hollow.processes
    # The processes share a batch, unless a router could leave them with gradients for other layers.
    sharing = (
        SINGLE_PROCESS
        if hollow.mixtures or min(BATCH, len(rows)) < 2 * processes.size
        else processes
    )
    student, chance = (
        _Student(hollow, store, recipe.activations),
        torch.Generator().manual_seed(recipe.seed),
    )
    laps = -(-steps * BATCH // len(rows))
    order = torch.cat([torch.randperm(len(rows), generator=chance) for _ in range(laps)])
    with hollow.running(student.linear):
        done, best, saved = *_resume(student, store), time.monotonic()
        if not best:
            start = torch.tensor(student.score(held_out, held_wanted))
            best = {BEFORE: start, AFTER: start, STEP: torch.tensor(0)}
        for step in range(done + 1, steps + 1):
            picks = sharing.share(order[(step - 1) * BATCH : step * BATCH].unique())
            pace = min(20 * step / steps, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps))
            student.learn(
                rows[picks].to(hollow.device), wanted[picks].to(hollow.device), pace, sharing
            )
            if step * CHECKS // steps > (step - 1) * CHECKS // steps:
                kl = torch.tensor(student.score(held_out, held_wanted))
                if kl < best[AFTER]:
                    best |= {key: tensor.stored().cpu() for key, tensor in student.trained.items()}
                    best |= {AFTER: kl, STEP: torch.tensor(step)}
            if processes.gather(time.monotonic() - saved > SAVE_SECONDS)[0]:
                _save(student, store, step, best)
                saved = time.monotonic()
            report(step)
    return best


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
        tensor.restore(store[f"training {side}/{key}"])
    return done, best
