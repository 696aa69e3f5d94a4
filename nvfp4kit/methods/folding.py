"""Rescales and reorders channels between layers, which changes nothing but how well they round.

Loud inputs are made quieter and their weights larger, as in AWQ (Lin et al., 2023) and SmoothQuant
(Xiao et al., 2022). An MLP's inner channels are sorted, so that a block holds weights of like size.
"""

import torch
from torch import Tensor

from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.methods.hollow import COLUMN_ORDER, COLUMNS, ROW_ORDER, ROWS, Hollow
from nvfp4kit.methods.nearest import finite_largest
from nvfp4kit.methods.structure import Feed, Norm
from nvfp4kit.models.layers import Layer

# A channel is divided by its loudness to the first power, over the size of its weights to the
# second. Inputs that will be rounded themselves gain from more.
POWERS, POWERS_FOR_ROUNDED_INPUTS = (0.1, 0.1), (0.4, 0.4)
FURTHEST = 64.0
REORDER = True


def find_folds(
    hollow: Hollow, feeds: list[Feed], importance: Tensors, activations: bool
) -> Tensors:
    """What `Hollow.fold` takes: new norms and biases by key, and the changes to each layer."""
    folds, keys = dict[str, Tensor](), {target: key for key, target in hollow.targets.items()}
    loud_power, size_power = POWERS_FOR_ROUNDED_INPUTS if activations else POWERS
    for maker, groups in feeds:
        touched = [*groups, *([hollow.group_of[maker.name]] if isinstance(maker, Layer) else [])]
        if any(g.format == "dense" for g in touched) or f"{maker.module}.weight" not in keys:
            continue
        readers = [layer for group in groups for layer in group.layers]
        loud = _relative(importance[f"inputs/{groups[0].unit}"].to(hollow.device))
        size = _relative(torch.stack([_column_squares(hollow, x) for x in readers]).sum(0))
        factors = (loud**loud_power / size**size_power).clamp(1 / FURTHEST, FURTHEST)
        if isinstance(maker, Norm):
            key = keys[f"{maker.module}.weight"]
            folds[key], factors = _divided_norm(hollow.tensor(key), maker.offset, factors)
        else:
            folds[f"{maker.name}/{ROWS}"] = 1 / factors
        if key := keys.get(f"{maker.module}.bias", ""):
            folds[key] = (hollow.tensor(key) / factors).to(hollow.tensor(key).dtype)
        folds |= {f"{layer.name}/{COLUMNS}": factors for layer in readers}
        if (
            REORDER
            and isinstance(maker, Layer)
            and _is_whole_mlp(hollow, touched[-1].layers, readers)
        ):
            order = (size * factors).argsort(stable=True)
            folds[f"{readers[0].name}/{COLUMN_ORDER}"] = order
            for layer in touched[-1].layers:
                folds[f"{layer.name}/{ROW_ORDER}"] = order
                if key := keys.get(f"{layer.module}.bias", ""):
                    folds[key] = folds.get(key, hollow.tensor(key))[order]
    return folds


def _column_squares(hollow: Hollow, layer: Layer) -> Tensor:
    finite_largest(layer.key, weight := hollow.read(layer))
    return torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square()


def _relative(squares: Tensor) -> Tensor:
    """Root mean squares as multiples of their median."""
    return (squares / squares.median().clamp(min=1e-30)).clamp(1e-4, 1e12).sqrt()


def _divided_norm(weight: Tensor, offset: float, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The new weight as it can be stored, and the factors that this really divides by."""
    gain = weight.float() + offset
    new = (gain / factors - offset).to(weight.dtype)
    real = gain / (new.float() + offset)
    usable = real.isfinite() & (real > 0)
    return new.where(usable, weight), real.where(usable, 1.0)


def _is_whole_mlp(hollow: Hollow, makers: list[Layer], readers: list[Layer]) -> bool:
    """Whether these are all of a gated MLP's layers, so that nothing else knows of the order."""
    paths = {layer.module.rpartition(".")[0] for layer in (*makers, *readers)}
    if len(paths) != 1 or len(readers) != 1 or len({layer.shape for layer in makers}) != 1:
        return False
    owner = hollow.model.get_submodule(paths.pop())
    leaves = {layer.module.rpartition(".")[2] for layer in (*makers, *readers)}
    others = [child for name, child in owner.named_children() if name not in leaves]
    stateful = [
        *owner.parameters(False),
        *owner.buffers(),
        *(p for x in others for p in x.parameters()),
    ]
    linears = [x for other in others for x in other.modules() if hasattr(x, "layer")]
    return len(makers) == 2 and not stateful and not linears


def fold_importance(importance: Tensors, folds: Tensors) -> Tensors:
    """Outputs that were made smaller have larger gradients."""
    changed = {}
    for key, halves in importance.items():
        if (rows := folds.get(f"{key.removeprefix('outputs/')}/{ROWS}")) is not None:
            rows = rows.view(halves.shape[1:3])
            changed[key] = halves / rows[:, :, None] / rows[:, None]
    return importance | changed
