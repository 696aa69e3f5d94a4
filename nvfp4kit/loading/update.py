"""`update_weights`: rounds a trainer's weights into a running model, in place."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint.quant_config import record_of
from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.generation.engine import drop_prefixes
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.kernels.quantize import largest_magnitude
from nvfp4kit.models.rounding import nearest, nearest_experts, refitted
from nvfp4kit.runtime.fingerprint import accept_values
from nvfp4kit.runtime.fusion import sharing_a_scale
from nvfp4kit.runtime.linear import NVFP4Linear, QuantizedLinear
from nvfp4kit.runtime.moe import Experts

# What DDP, FSDP, torch.compile, activation checkpointing and PEFT add to a parameter's name.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|base_model\.model)\.)+"
    r"|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module|base_layer)\."
)


@check_arguments
def update_weights(model: nn.Module, named_tensors: "Mapping[str, Tensor] | Iterable[Any]") -> None:
    """Give a packed model new weights, such as a trainer's `named_parameters()`, or some of them.

    Quantized layers are rounded as by the recipe fast, and other tensors are copied. They keep
    their memory, so `generate` keeps its replayed steps. It drops its cached prefixes.

    Each tensor is read before the next is asked for, and the model changes only after the last, so
    an error changes nothing. That takes room for a second, packed copy of what is updated.
    """
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        raise InputError(f"named_tensors must hold (name, tensor) pairs, not {pairs!r:.40}")
    update = _Update(model)
    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                update.add(name, tensor)
            case _:
                raise InputError(f"named_tensors must hold (name, tensor) pairs, not {pair!r:.40}")
    update.complete()
    update.write()
    drop_prefixes(model)


class _Stack:
    """The layers of a block of experts, for which a dense model has one tensor."""

    def __init__(self, block: Experts, name: str) -> None:
        self._form, roles = block.form, block.form.stacks[name]
        places = [block.form.roles.index(role) for role in roles]
        layers = map(block._layers, range(block.num_experts))
        self.experts = [[getattr(own[i], "base_layer", own[i]) for i in places] for own in layers]
        n, k = block.form.shape(roles[0])
        matrix = len(roles) * n, k
        self.shape = block.num_experts, *(matrix[::-1] if block.form.transposed else matrix)

    def plain(self, stack: Tensor) -> Tensor:
        """As [experts, outputs, inputs], with the gate's outputs first."""
        stack = _beside(self.experts[0][0], stack.mT if self._form.transposed else stack)
        if self._form.interleaved:
            stack = stack.unflatten(1, (-1, len(self.experts[0]))).transpose(1, 2).flatten(1, 2)
        return stack


class _Update:
    def __init__(self, model: nn.Module) -> None:
        self._model = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), model)
        self._targets = {_WRAPPERS.sub("", name): x for name, x in _targets(model)}
        self._groups = {x: group for group in sharing_a_scale(model, NVFP4Linear) for x in group}
        self._given = set[str]()
        # Layers whose tensor scale waits for their siblings, with their weights and the largest.
        self._waiting = dict[QuantizedLinear, tuple[Tensor, float]]()
        self._packed = dict[QuantizedLinear, QuantizedTensor]()
        self._dense = dict[Tensor, Tensor]()

    @cached_property
    def _by_stored_name(self) -> dict[str, str]:
        """The model's name for each key of a checkpoint that transformers only renames."""
        blanks = {
            name: torch.empty(getattr(x, "shape", (0, 0)), device="meta")
            for name, x in self._targets.items()
            if not isinstance(x, _Stack)
        }
        names = {blank: name for name, blank in blanks.items()}
        stored = revert_weight_conversion(self._model, blanks)
        return {key: names[blank] for key, blank in stored.items() if blank in names}

    def add(self, given: str, tensor: Tensor) -> None:
        name = _WRAPPERS.sub("", given)
        if name not in self._targets:
            name = self._by_stored_name.get(name, name)
        if (target := self._targets.get(name)) is None:
            raise InputError(f"the model has no weight named {given}")
        if name in self._given:
            raise InputError(f"{given} is given twice")
        self._given.add(name)
        if tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{given} is a meta or sparse tensor")
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # a DTensor
        is_float = not isinstance(target, Tensor) or target.is_floating_point()
        if is_float and tensor.dtype not in (*FLOATS, torch.float64):
            raise InputError(f"{given} is {dtype_name(tensor.dtype)}, not a dense float tensor")
        if tensor.shape != (shape := _dense_shape(target)):
            raise InputError(f"{given} has the shape {list(tensor.shape)}, not {list(shape)}")
        if isinstance(target, Tensor):
            copy = self._dense[target] = tensor.to(target.device, target.dtype, copy=True)
            # A buffer, such as a mask, may hold infinities.
            if is_float and (isinstance(target, nn.Parameter) or copy.isnan().any()):
                _finite(given, largest_magnitude(copy))
        elif isinstance(target, _Stack):
            self._add_stack(given, target.experts, target.plain(tensor))
        else:
            self._add_layer(given, target, tensor.T if target.transposed else tensor)

    def _add_layer(self, name: str, layer: QuantizedLinear, w: Tensor) -> None:
        if layer in self._waiting or layer in self._packed:
            raise InputError(f"{name} is given twice")
        w, group = _beside(layer, w), self._groups.get(layer, [layer])
        is_last = all(other is layer or other in self._waiting for other in group)
        # The caller may put the next tensor in the same memory.
        self._waiting[layer] = w if is_last else w.clone(), _finite(name, largest_magnitude(w))
        if is_last:
            largest = max(self._waiting[x][1] for x in group)
            for x in group:
                self._packed[x] = nearest(x.packed_weight(), self._waiting.pop(x)[0], largest)

    def _add_stack(self, name: str, experts: list[list[Any]], stack: Tensor) -> None:
        layers = [layer for expert in experts for layer in expert]
        if all(type(x) is NVFP4Linear and x.out_features % BLOCK == 0 for x in layers):
            tops = torch.linalg.vector_norm(stack, math.inf, (1, 2)).tolist()
            weights = nearest_experts(stack, [_finite(name, x) for x in tops], len(experts[0]))
            self._packed.update(zip(layers, weights, strict=True))
            return
        weights = stack.unflatten(1, (len(experts[0]), -1)).flatten(0, 1)
        for layer, w in zip(layers, weights, strict=True):
            self._add_layer(name, layer, w)

    def complete(self) -> None:
        """Deal with what was not given, but depends on what was."""
        self._follow_tie()
        self._check_smoothing()
        while self._waiting:
            group = self._groups[next(iter(self._waiting))]
            given = {x: self._waiting.pop(x)[0] for x in group if x in self._waiting}
            others = {x: x.weight.dequantize() for x in group if x not in given}
            weights = given | others
            largest = max(map(largest_magnitude, weights.values()))
            scale = refitted(next(iter(others)).global_scale.item(), largest)
            for x in group:
                if x in given or x.global_scale.item() != scale:
                    self._packed[x] = nearest(x.packed_weight(), weights[x], largest, scale)

    def _follow_tie(self) -> None:
        """A head that was packed from tied embeddings has no name among a trainer's parameters."""
        head = getattr(self._model, "get_output_embeddings", lambda: None)()
        if not isinstance(head, QuantizedLinear) or head in self._packed:
            return
        table = self._model.get_input_embeddings().weight  # type: ignore[operator]
        if table in self._dense and table.shape == _dense_shape(head):
            error = head.packed_weight().dequantize(table.dtype).to(table.device) - table.detach()
            if error.float().norm() < table.detach().float().norm() / 2:
                self._add_layer("the embeddings", head, self._dense[table])

    def _check_smoothing(self) -> None:
        """Smoothing moved factors between layers and norms, which a trainer's weights lack."""
        config = getattr(getattr(self._model, "config", None), "quantization_config", None)
        recipe = record_of(config).get("recipe")
        if isinstance(recipe, dict) and recipe.get("smooth") and (self._packed or self._waiting):
            for name, x in self._targets.items():
                is_own = isinstance(x, nn.Parameter) and "lora_" not in name
                missing = x not in self._packed and x not in self._waiting and x not in self._dense
                if missing and (is_own or isinstance(x, QuantizedLinear)):
                    raise InputError(
                        f"this checkpoint was smoothed, so an update must hold all its weights, "
                        f"and {name} is missing"
                    )

    @torch.inference_mode()
    def write(self) -> None:
        pairs: list[Any] = list(self._dense.items())
        for layer, weight in self._packed.items():
            pairs += [(layer._buffers[name], x) for name, x in layer.buffers_for(weight).items()]
        if pairs:
            # A write through `data` leaves the version that fingerprints watch. One call makes all
            # the copies, so Ctrl-C cannot come between them.
            torch._foreach_copy_([held.data for held, _ in pairs], [new for _, new in pairs])
        for layer in self._packed:
            if layer._fields.get("multiplier"):
                layer._fields = layer._fields | {"multiplier": None}
        # A replayed step relies only on siblings having equal scales, which they still have.
        scales = (x.packed_weight().global_scale for x in self._packed if x in self._groups)
        with torch.inference_mode(False), torch.no_grad():
            accept_values(self._model, scales)


def _targets(model: nn.Module) -> Iterable[tuple[str, Any]]:
    """What can be updated, under the names that a dense model has for it."""
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}.".lstrip(".")
        held: dict[str, Any] = dict(module._parameters)
        if isinstance(module, QuantizedLinear):
            held["weight"] = module
        else:
            held |= module._buffers
        if isinstance(module, Experts):
            held |= {name: _Stack(module, name) for name in module.form.stacks}
        yield from ((prefix + name, x) for name, x in held.items() if x is not None)


def _dense_shape(target: Any) -> tuple[int, ...]:
    if not isinstance(target, QuantizedLinear):
        return tuple(target.shape)
    shape = target.out_features, target.in_features
    return shape[::-1] if target.transposed else shape


def _beside(layer: QuantizedLinear, w: Tensor) -> Tensor:
    """On the layer's device, and in a type that the kernels take."""
    device = layer.get_buffer(layer._held[0]).device
    return w.to(device, w.dtype if w.dtype in FLOATS else torch.float32)


def _finite(name: str, largest: float) -> float:
    if not math.isfinite(largest):
        raise InputError(f"{name} holds NaN or infinite values, or values too large for the model")
    return largest
