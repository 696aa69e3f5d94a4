"""How a transformers module holds a block of MoE experts, and what it computes with them."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Form(NamedTuple):
    """Each expert is an MLP, down(act(up(x))) or a gated one, with or without biases."""

    kind: type  # the module's class, whose code makes the activation
    experts: int
    hidden: int
    inner: int
    gated: bool = True
    transposed: bool = False  # stacked as [experts, inputs, outputs]
    interleaved: bool = False  # gate and up alternate
    # As in Llama 4, the module takes a copy of each token for each expert, already weighted.
    weighs_inputs: bool = False

    @property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """The names of the two stacked weights, and the roles in each."""
        first = {"gate_up_proj": ("gate", "up")} if self.gated else {"up_proj": ("up",)}
        return first | {"down_proj": ("down",)}

    @property
    def roles(self) -> list[str]:
        return [role for roles in self.stacks.values() for role in roles]

    def stack_of(self, role: str) -> str:
        return next(name for name, roles in self.stacks.items() if role in roles)

    def shape(self, role: str) -> tuple[int, int]:
        return (self.hidden, self.inner) if role == "down" else (self.inner, self.hidden)

    def joined(self, parts: list[Tensor], axis: int) -> Tensor:
        """Gate and up as one tensor, in the module's order along this axis."""
        return torch.stack(parts, axis + self.interleaved).flatten(axis, axis + 1)

    @property
    def activate(self) -> Callable[[Any, Tensor], Tensor]:
        """Given the module and the first product."""
        return getattr(self.kind, "_apply_gate", _glu) if self.gated else _ungated


def _glu(experts: Any, y: Tensor) -> Tensor:
    gate, up = y.chunk(2, -1)
    return experts.act_fn(gate) * up


def _ungated(experts: Any, y: Tensor) -> Tensor:
    return experts.act_fn(y)


def form_of(module: nn.Module) -> Form | None:
    """None unless the module is a block of experts that we can run."""
    if isinstance(known := vars(module).get("form"), Form):  # It is one of ours.
        return known
    held: Any = module._parameters
    gated = "gate_up_proj" in held
    first, down = held.get("gate_up_proj" if gated else "up_proj"), held.get("down_proj")
    if first is None or down is None or not first.ndim == down.ndim == 3 or "gate_proj" in held:
        return None
    count, rows, columns = down.shape
    if hasattr(module, "is_transposed"):  # transformers' own description, which its kernels follow
        transposed, interleaved = module.is_transposed, not getattr(module, "is_concatenated", True)
    else:
        transposed, interleaved = first.shape[1] == columns, False
    hidden, inner = (columns, rows) if transposed else (rows, columns)
    form = Form(type(module), count, hidden, inner, gated, bool(transposed), interleaved)
    shape = (1 + gated) * inner, hidden
    if first.shape != (count, *(shape[::-1] if transposed else shape)):
        return None
    if hasattr(module, "is_transposed"):
        return form
    if form not in _probed:
        _probed[form] = _probe(module, form)
    return _probed[form]


_probed: dict[Form, Form | None] = {}


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _probe(module: nn.Module, form: Form) -> Form | None:
    """Run the module on two small random experts, in each of the two ways to call one."""
    if module._parameters.keys() != form.stacks.keys():
        return None
    generator, twin = torch.Generator().manual_seed(0), copy.copy(module)
    x, first, down = (
        torch.randn(2, n, form.hidden, generator=generator, device="cpu", dtype=torch.float32)
        for n in (1, 6 if form.gated else 3, 3)
    )
    weights = first / form.hidden**0.5, down.mT
    stored = (w.mT if form.transposed else w for w in weights)
    twin._parameters = dict(zip(form.stacks, stored, strict=True))  # type: ignore[arg-type]
    twin._modules = module._modules | {"act_fn": F.silu}  # type: ignore[assignment]
    routing = torch.arange(2, device="cpu")[:, None], x.new_ones(2, 1)
    for given in (routing, ()):
        try:
            wanted = form.activate(twin, x @ weights[0].mT) @ weights[1].mT
            if type(module).forward(twin, x[:, 0], *given).allclose(wanted[:, 0], 1e-3, 1e-4):
                return form._replace(weighs_inputs=not given)
        except (TypeError, RuntimeError, AttributeError, IndexError):  # It takes other things.
            continue
    return None
