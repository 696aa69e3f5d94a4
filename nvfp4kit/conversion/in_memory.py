"""`quantize_model`: the stages of `quantize`, from a model in memory to that same model."""

import copy
import json
import tempfile
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.checkpoint.folder import CONFIG, locate, read_json
from nvfp4kit.checkpoint.hub import is_hub_id
from nvfp4kit.checkpoint.layers import Quantized, from_parts
from nvfp4kit.checkpoint.shards import CPU, Entry, Shards
from nvfp4kit.checkpoint.side_files import with_tokenizer, without_private
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.calibrate import Calibrator
from nvfp4kit.conversion.calibration_text import read_calibration_text
from nvfp4kit.conversion.estimate import check_memory, estimate
from nvfp4kit.conversion.pipeline import CalibrationData, batches_in, or_uncalibrated, recipe_with
from nvfp4kit.conversion.plan import Plan, make_plan
from nvfp4kit.conversion.report import describe
from nvfp4kit.conversion.write import write_metadata
from nvfp4kit.distributed import SINGLE_PROCESS
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.formats.spec import KV_SCALES
from nvfp4kit.kernels.devices import choose_device, choose_dtype, dtype_name, on_device
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.kernels.quantize import finite_largest
from nvfp4kit.loading.building import build, finish
from nvfp4kit.models.layers import owner_of
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import dense_view
from nvfp4kit.recipe.schema import Recipe
from nvfp4kit.reporting.progress import Progress, counter, silent
from nvfp4kit.runtime.linear import QuantizedLinear


@check_arguments
def quantize_model(
    model: nn.Module,
    recipe: Recipe | StrPath = "auto",
    *,
    tokenizer: Any = None,
    calibration: CalibrationData | None = None,
    calibration_rows: int | None = None,
    bits: float | None = None,
    device: torch.device | str | int | None = None,
    progress: Progress = silent,
) -> PreTrainedModel:
    """Quantize a transformers model in place, and return it, as `load` would give it after
    `quantize`. An error leaves it as it was. Its dense parameters stay the same objects.

    `tokenizer`, or a processor, defaults to that of the folder that the model came from. It serves
    for calibration, `generate` and `save_pretrained`. `device` is where the work is done, and
    defaults to the model's. The other keywords are those of `quantize`.
    """
    recipe = recipe_with(recipe, calibration, calibration_rows, bits)
    dense: Any = _checked(model)
    device = choose_device(dense.device if device is None else device)
    folder = _side_folder(dense, tokenizer)
    with tempfile.TemporaryDirectory() as scratch, on_device(device), torch.inference_mode(False):
        source = dense_view(_source_of(dense, folder or Path(scratch)))
        convert = partial(_convert, source, batches_in(calibration), device, progress)
        (plan, built, changed), _ = or_uncalibrated(recipe, convert)
        with _undone_on_error(dense), torch.no_grad():
            _transplant(built, dense, plan, changed)
            dense.checkpoint_folder = folder
    return dense


def _checked(model: nn.Module) -> PreTrainedModel:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise InputError("the model has a PEFT adapter. Call its merge_and_unload() first.")
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"model must be a transformers model, not {type(model).__name__}")
    is_packed = any(isinstance(module, QuantizedLinear) for module in model.modules())
    if is_packed or getattr(model, "is_quantized", False):
        raise InputError("the model is already quantized. Start from the original model.")
    if any(x.is_meta or type(x) is not nn.Parameter for x in model.parameters()):
        raise InputError("some weights are offloaded or sharded. Use `quantize` on their folder.")
    return model


def _side_folder(model: PreTrainedModel, tokenizer: Any) -> Path | None:
    """Where the model's tokenizer and other side files are, if that is known."""
    origin = None
    with suppress(CheckpointError):
        origin = locate(model.name_or_path).resolve() if model.name_or_path else None
    if tokenizer is None:
        return origin
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.40}")
    return with_tokenizer(origin, tokenizer.save_pretrained)


class _Held(Shards):
    def __init__(self, tensors: Tensors) -> None:
        self.files, self._tensors = [], tensors
        self.entries = {key: Entry(x.dtype, tuple(x.shape)) for key, x in tensors.items()}

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        found = self._tensors[key] if index is None else self._tensors[key][index]
        return found.to(device, copy=True, memory_format=torch.contiguous_format)


def _source_of(model: PreTrainedModel, folder: Path) -> Source:
    """As if it had been saved, but for stacks of experts, which saving would copy."""
    state = model.state_dict()
    settings = without_private(json.loads(model.config.to_json_string()))
    for twin, original in model.all_tied_weights_keys.items():
        if twin in state and original in state:
            if state[twin].is_set_to(state[original]):
                del state[twin]
            else:
                settings["tie_word_embeddings"] = False
    stacks = {
        key: state.pop(key) for key, x in list(state.items()) if x.ndim == 3 and "expert" in key
    }
    own = (x.__name__ for x in type(model).__mro__ if x.__module__.startswith("transformers."))
    settings["architectures"] = [next(x for x in own if hasattr(transformers, x))]
    settings["dtype"] = dtype_name(choose_dtype(model.dtype))
    name = model.name_or_path or type(model).__name__
    hub_id = name if is_hub_id(model.name_or_path) and folder.parent.name == "snapshots" else None
    shards = _Held(revert_weight_conversion(model, state) | stacks)
    return Source(name, hub_id, folder, settings, shards)


def _convert(
    source: Source, batches: Iterable[Any] | None, device: torch.device, progress: Progress,
    recipe: Recipe,
) -> tuple[Plan, PreTrainedModel, set[str]]:  # fmt: skip
    """A second model with the quantized layers, and the names of the dense tensors that changed.
    Its other large tensors are blanks."""
    plan = make_plan(source, recipe)
    text = read_calibration_text(plan, SINGLE_PROCESS, batches) if recipe.needs_text else None
    with tempfile.TemporaryDirectory() as name:
        scratch, changed = Path(name), Tensors()
        needs = estimate(plan, text and text.shape, False, scratch, device, SINGLE_PROCESS)
        check_memory(needs, plan)
        store = Store(scratch, durable=False)
        if text:
            plan, changed, _ = Calibrator(plan, store, device, SINGLE_PROCESS, progress).run(text)
        weights = dict(_quantized(plan, store, changed, device, progress))
        write_metadata(plan, scratch, describe(plan, "", needs), text and text.digest)
        settings = read_json(scratch / CONFIG)
    targets = source.match.targets
    touched = {targets[key] for key in changed if key in plan.dense and key in targets}
    dense = {key: x for key, x in changed.items() if key.endswith(KV_SCALES)}
    for key in plan.dense:
        shape = source.shards.entries[key].shape
        if key in changed or targets.get(key) in touched or len(shape) < 2 or "bias" in key:
            dense[key] = changed[key] if key in changed else source.shards.read(key)
        else:
            dense[key] = torch.empty((), dtype=source.dtype, device=CPU).expand(shape)
    packed = replace(source, settings=settings, shards=_Held(dense))
    built = build(packed, weights, dense, None, weights if recipe.activations else ())
    built.config.quantization_config = settings["quantization_config"]
    return plan, built, touched


def _quantized(
    plan: Plan, store: Store, changed: Tensors, device: torch.device, progress: Progress
) -> Iterator[tuple[str, Quantized]]:
    advance, shards = counter(progress, "Packing", len(plan.layers)), plan.source.shards
    for group in plan.quantized:
        if plan.recipe.is_layerwise:
            made = store[group.name]
        else:
            made = plan.recipe.quantizer(group, [x.read(shards, device) for x in group.layers])
        for layer in group.layers:
            keys = {x: f"{layer.name}.{x}" for x in (*group.format.parts, group.format.input_scale)}
            found = ChainMap(changed, made)
            parts = {x: found[key].to(device) for x, key in keys.items() if key in plan.entries}
            yield layer.name, from_parts(layer.name, group.format, parts)
            advance(1)


def _transplant(built: Any, model: Any, plan: Plan, changed: set[str]) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype in FLOATS:
            finite_largest(name, parameter)
    values = {
        (own := model.get_parameter_or_buffer(name)): built.get_parameter_or_buffer(name).to(own)
        for name in changed
    }
    # Another model may have been made from the same config object.
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
    model.config.quantization_config = built.config.quantization_config
    model._weight_conversions = built._weight_conversions
    for path in {layer.module for layer in plan.layers}:
        old, new = model.get_submodule(path), built.get_submodule(path)
        new.to(next(old.parameters()).device).train(old.training)
        for name, _ in list(new.named_parameters()):
            setattr(owner_of(new, name), name.rpartition(".")[2], old.get_parameter(name))
        model.set_submodule(path, new)
    if plan.source.match.head in plan.layers:
        model.all_tied_weights_keys = built.all_tied_weights_keys
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    for name, scale in built.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf in KV_SCALES:
            owner = model.get_submodule(path)
            owner.register_buffer(leaf, scale.to(model.device))
    training = {name: module.training for name, module in model.named_modules()}
    finish(model, None)
    for name, module in model.named_modules():
        module.training = training.get(name, model.training)
    if values:
        torch._foreach_copy_(list(values), list(values.values()))


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """Puts back every module's attributes, children and hooks."""
    saved = {
        module: (dict(vars(module)), {k: x.copy() for k, x in vars(module).items() if _is_table(x)})
        for module in model.modules()
    }
    try:
        yield
    except BaseException:
        for module, (state, tables) in saved.items():
            module.__dict__ = state
            for name, items in tables.items():  # A hook's handle refers to its table.
                state[name].clear()
                state[name].update(items)
        raise


def _is_table(value: Any) -> bool:
    return isinstance(value, dict | set)
