"""Builds an ordinary transformers model around a checkpoint's packed and dense tensors."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError, first_line
from nvfp4kit.kernels.devices import choose_dtype
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Layer, match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.invariant_model import make_invariant
from nvfp4kit.runtime.modules import NVFP4Experts, NVFP4Linear
from nvfp4kit.runtime.steps import add_fast_steps
from nvfp4kit.tensor import NVFP4Tensor


def build(
    source: Source,
    weights: Mapping[str, NVFP4Tensor],
    dense: Mapping[str, Tensor],
    dtype: torch.dtype | str | None,
) -> Any:
    """`weights` is by layer and `dense` by key. Only `finish` makes the model ready to run."""
    if dtype in (None, "auto"):
        dtype = source.config.dtype if source.config.dtype in FLOATS else torch.float32
    dtype = choose_dtype(dtype)
    layers, used = _match(source, list(weights), list(dense))
    state = {key: dense[key] for key in used} | dict(_placeholders(source, layers, dtype))
    model = _from_state(source, state, dtype)
    _install(model, layers, weights, dense)
    model.config.quantization_config = source.quantization
    return model


def finish(model: Any, device: torch.device) -> Any:
    model.to(device).eval()
    join_siblings(model)
    make_invariant(model)
    add_fast_steps(model)
    return model


def _match(source: Source, names: list[str], dense: list[str]) -> tuple[list[Layer], list[str]]:
    """The packed layers and the dense keys that the model has, checked against the config."""
    entries, packed = source.shards.entries, {}
    for name in names:
        rows, half = entries[f"{name}.{layout.CODES}"].shape
        packed[f"{name}.weight"] = Entry(torch.uint8, (rows, 2 * half))
    match = match_layers(source.skeleton, {key: entries[key] for key in dense} | packed, packed)
    by_name = {layer.name: layer for layer in match.layers}
    for name in names:
        obstacle = by_name[name].obstacle if name in by_name else "not a linear layer"
        if obstacle:
            raise CheckpointError(f"the layer {name} is packed, but cannot run packed: {obstacle}")
    mixtures = {by_name[name].module for name in names if by_name[name].expert}
    for layer in match.layers:
        if layer.module in mixtures and f"{layer.name}.weight" not in packed:
            raise CheckpointError(f"the expert {layer.name} is dense, but others are packed")
    return [by_name[name] for name in names], [key for key in dense if key in match.targets]


def _placeholders(
    source: Source, layers: list[Layer], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Weights of the right shapes that take no memory, for transformers to load in their stead."""
    zero = torch.zeros((), dtype=dtype, device="cpu")
    for path in dict.fromkeys(layer.module for layer in layers):
        for name, parameter in source.skeleton.get_submodule(path).named_parameters():
            if name != "bias":
                yield f"{path}.{name}", zero.expand(parameter.shape)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bars from transformers while the block runs."""
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    if shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _from_state(source: Source, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
    with quiet_transformers(), torch.device("cpu"):
        model = source.model_class.from_pretrained(
            None,
            config=copy.deepcopy(source.config),
            state_dict=state,
            dtype=dtype,
            use_kernels=False,
            generation_config=_generation_config(source),
        )
    model.name_or_path = model.config.name_or_path = source.name
    model.checkpoint_folder = source.folder.resolve()
    return model


def _generation_config(source: Source) -> Any:
    path = source.folder / "generation_config.json"
    try:
        if path.exists():
            return transformers.GenerationConfig.from_dict(read_json(path))
        return transformers.GenerationConfig.from_model_config(source.config)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not valid: {first_line(error)}") from error


def _install(
    model: Any, layers: list[Layer], weights: Mapping[str, NVFP4Tensor], dense: Mapping[str, Tensor]
) -> None:
    mixtures: dict[str, dict[int, dict[str, NVFP4Linear]]] = defaultdict(lambda: defaultdict(dict))
    roles = {}
    for layer in layers:
        bias = None if layer.expert else model.get_submodule(layer.module).bias
        linear = NVFP4Linear(weights[layer.name], bias)
        if (key := f"{layer.name}.{layout.INPUT_SCALE}") in dense:
            linear.register_buffer(layout.INPUT_SCALE, dense[key])  # for save_pretrained
        if layer.expert:
            leaf = roles[layer.expert.role] = layer.name.rpartition(".")[2]
            mixtures[layer.module][layer.expert.number][leaf] = linear
        else:
            model.set_submodule(layer.module, linear)
    for path, experts in mixtures.items():
        act_fn, ordered = model.get_submodule(path).act_fn, [experts[n] for n in sorted(experts)]
        model.set_submodule(path, NVFP4Experts(ordered, roles, act_fn))
