"""Quantization-aware distillation: trains the model of student.py on the KL to the source.

It starts from GPTQ's result. Held-out rows choose the step to keep, and the untrained model is
among the choices. Any text is a fair input, since the source gives the targets. So each batch is
cut and corrupted anew, which keeps the student from learning the rows by heart.
"""

import math
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.batches import count_for, usual_rows
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.invariance.modules import invariant_norm
from nvfp4kit.methods.gptq import gptq
from nvfp4kit.methods.layerwise import GroupData
from nvfp4kit.methods.student import Student
from nvfp4kit.models.layers import Group
from nvfp4kit.recipe.schema import STEP_ROWS, Recipe
from nvfp4kit.reporting.progress import Progress

VALIDATIONS, SAVE_SECONDS = 10, 600
GRADIENT_STEPS = 20  # between measurements of the typical gradient
# The mean share of tokens that are replaced, half by others of the text and half by any at all.
NOISE = 0.05
# The source may have to fetch its weights for each pass, so on a GPU one serves so many steps.
STEPS_A_PASS = 4
BEFORE, AFTER, STEP = "held out/before", "held out/after", "held out/step"
STEPS = "held out/steps"


class TrainingText(NamedTuple):
    rows: Tensor
    continued: Tensor  # rows in which the model goes on from passages of those, if they are few
    held_out: Tensor
    vocabulary: int
    bos: int | None  # if every input of the model starts with it

    @property
    def step_rows(self) -> int:
        return count_for(STEP_ROWS, self.rows)


def initialize(group: Group, weights: list[Tensor], data: GroupData) -> Tensors:
    """GPTQ, with a latent value for each code. A trial of it needs none."""
    return gptq(group, weights, data, offsets=data.corrects_drift)


def distill(
    model: OffloadedModel, source: OffloadedModel, text: TrainingText, recipe: Recipe, store: Store,
    progress: Progress,
) -> Tensors:  # fmt: skip
    """The stored tensors that changed, by key, and the held-out KL BEFORE and AFTER the chosen
    STEP out of all STEPS. `model` is spent by it, and `source` is a second one that stays whole."""
    steps = recipe.steps_for(usual_rows(text.rows) + usual_rows(text.continued))
    processes = model.processes
    # The processes share a batch, unless a router could leave them with gradients for other layers.
    alone = model.experts or min(text.step_rows, len(text.rows)) < 2 * processes.size
    sharing = SINGLE_PROCESS if alone else processes
    student = Student(model, store, source.head, recipe.activations)
    _fuse_norms(model)
    _fuse_norms(source)
    held_out = [
        (x, _states(source, x)) for x in text.held_out.to(model.device).split(text.step_rows)
    ]
    layer = source.source.match.head
    if layer and source.head.needs_centring(held_out[0][1][0, : source.head.rows]):
        student.centre_heads(source.read(layer))

    def validate() -> Tensor:
        return torch.stack([student.summed_kl(*x) for x in held_out]).sum().cpu() / tokens

    tokens = text.held_out.numel()
    with model.running(student.linear), source.weights_kept():
        done, best = _resume(student, store)
        saved = time.monotonic()
        if not best:
            start = validate()
            best = {BEFORE: start, AFTER: start, STEP: torch.tensor(0), STEPS: torch.tensor(steps)}
        seeds = range((recipe.seed << 24) + done, (recipe.seed << 24) + steps)
        for step, (seed, ids, teacher) in enumerate(
            _batches(source, text, seeds, sharing), done + 1
        ):
            # A linear warm-up, and then cosine decay.
            schedule = min(20 * step / steps, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps))
            student.train(ids, teacher, schedule, seed, sharing)
            if step % GRADIENT_STEPS == 1:
                student.measure_typical_gradient()
            due = step * VALIDATIONS // steps > (step - 1) * VALIDATIONS // steps
            if due and (kl := validate()) < best[AFTER]:
                best |= {key: tensor.stored().cpu() for key, tensor in student.trained.items()}
                best |= {AFTER: kl, STEP: torch.tensor(step)}
            if processes.gather(time.monotonic() - saved > SAVE_SECONDS)[0]:
                _save(student, store, step, best)
                saved = time.monotonic()
            progress("Distilling", step, steps)
    return best


def _fuse_norms(model: OffloadedModel) -> None:
    """As a dozen separate ops each, they would move nearly half of a small model's bytes."""
    for module in model.model.modules():
        if twin := invariant_norm(module):
            module.forward = twin.forward


@torch.no_grad()
def _states(source: OffloadedModel, rows: Tensor) -> Tensor:
    """The input of the source's head. It stands in for the source, which is never held whole."""
    with source.running(source.source_linear):
        return torch.cat([source.hidden_states(x) for x in rows.split(2 if rows.is_cpu else 1024)])


def _batches(
    source: OffloadedModel, text: TrainingText, seeds: range, processes: ProcessGroup
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each seed: itself, this process's rows, and the source's states for them."""
    together = 1 if source.device.type == "cpu" else STEPS_A_PASS
    for start in range(0, len(seeds), together):
        some = seeds[start : start + together]
        ids = torch.stack([processes.share(draw_batch(text, x)) for x in some]).to(source.device)
        states = _states(source, ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        yield from zip(some, ids, states, strict=True)


def draw_batch(text: TrainingText, seed: int) -> Tensor:
    """Every other row is cut from the middle of one row to that of the next, so that any token can
    come first. A batch is half continuations, if there are any."""
    # torch's CPU generator would read only the low 32 bits of the seed.
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))
    pools = [pool for pool in (text.rows, text.continued) if len(pool)]
    count, length = min(text.step_rows, sum(map(len, pools))), text.rows.shape[1]

    def below(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator)

    def draw(pool: Tensor, rows: int) -> Tensor:
        starts = below(len(pool), rows, 1) * length
        starts[1::2] += below(length, rows // 2, 1)
        return pool.flatten()[(starts + torch.arange(length)) % pool.numel()]

    ids = torch.cat([draw(pool, math.ceil(count / len(pools))) for pool in pools])
    kinds, chances = torch.rand(2, *ids.shape, generator=generator)
    seen = text.rows.flatten()[below(text.rows.numel(), *ids.shape)]
    others = seen.where(kinds < 0.5, below(text.vocabulary, *ids.shape))
    ids = others.where(chances < 2 * NOISE * torch.rand(len(ids), 1, generator=generator), ids)
    if text.bos is not None:
        ids[:, 0] = text.bos
    return ids


def _save(student: Student, store: Store, step: int, best: Tensors) -> None:
    """Two sets of pieces take turns, so that one is whole while the other is written."""
    side = 1 - int(store["training"]["side"]) if "training" in store else 0
    for key, tensor in student.trained.items():
        store[f"training {side}/{key}"] = tensor.state
    store["training"] = best | {"side": torch.tensor(side), "done": torch.tensor(step)}


def _resume(student: Student, store: Store) -> tuple[int, Tensors]:
    if "training" not in store:
        return 0, {}
    best = store["training"]
    side, done = int(best.pop("side")), int(best.pop("done"))
    for key, tensor in student.trained.items():
        for name, saved in store[f"training {side}/{key}"].items():
            tensor.state[name].copy_(saved)
        tensor.update_weight()
    return done, best
