"""`load`: a packed checkpoint to an ordinary transformers model."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError, first_line
from nvfp4kit.kernels.devices import choose_device, choose_dtype
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Layer, match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.invariant_model import make_invariant
from nvfp4kit.runtime.modules import NVFP4Experts, NVFP4Linear
from nvfp4kit.runtime.steps import add_fast_steps
from nvfp4kit.tensor import NVFP4Tensor

_INPUT_SCALE = "input_global_scale"
READERS = 4


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
) -> Any:
    """Load a packed checkpoint from a folder or the hub, with its weights still packed.

    `device` defaults to the GPU if there is one. `dtype` is the type of the activations and the
    dense tensors, and defaults to the one in config.json. A token's logits have the same bits in
    any batch; a warning names the layers, if any, for which that cannot be promised.
    """
    return load_source(Source.open(path), choose_device(device), dtype)


def load_source(source: Source, device: torch.device, dtype: torch.dtype | str | None) -> Any:
    layout.check_readable(source.name, source.quantization)
    if dtype in (None, "auto"):
        dtype = source.config.dtype if source.config.dtype in FLOATS else torch.float32
    dtype = choose_dtype(dtype)
    layers, dense = _sort_tensors(source)
    with ThreadPoolExecutor(READERS if device.type == "cuda" else 1) as pool:
        weights = pool.map(lambda layer: _read_weight(source, layer.name, device), layers)
        state = {key: source.shards.read(key) for key in dense}
        model = _build(source, state | dict(_placeholders(source, layers, dtype)), dtype)
        _install(model, source, zip(layers, weights, strict=True))
    model.config.quantization_config = source.quantization
    if any(key.endswith(_INPUT_SCALE) for key in source.shards.entries):
        message = f"{source.name} also has input scales (W4A4), but runs here weight-only (W4A16)"
        warnings.warn(message, stacklevel=3)
    model.to(device).eval()
    join_siblings(model)
    make_invariant(model)
    add_fast_steps(model)
    return model


def _sort_tensors(source: Source) -> tuple[list[Layer], list[str]]:
    """The packed layers and the dense keys, all checked against the config from headers alone."""
    entries, names = dict(source.shards.entries), layout.packed_layers(source.shards.entries)
    if not names:
        raise CheckpointError(f"config.json of {source.name} says NVFP4, but no tensor is packed")
    shapes = {}
    for name in names:
        found = {part: entries.pop(f"{name}.{part}", None) for part in layout.PARTS}
        entries.pop(f"{name}.{_INPUT_SCALE}", None)
        if lacking := [part for part, entry in found.items() if entry is None]:
            raise CheckpointError(f"the layer {name} has no {lacking[0]}")
        shape = source.shards.entries[f"{name}.{layout.CODES}"].shape
        if len(shape) != 2 or f"{name}.weight" in entries:
            raise CheckpointError(f"the layer {name} is not stored as one packed matrix")
        shapes[name] = shape[0], shape[1] * 2
    for key in entries:
        if key.endswith((layout.SCALES, layout.GLOBAL_SCALE)):
            raise CheckpointError(f"{key} belongs to a layer that has no {layout.CODES}")
    packed = {f"{name}.weight": Entry(torch.uint8, shape) for name, shape in shapes.items()}
    match = match_layers(source.skeleton, entries | packed, packed.keys())
    by_name = {layer.name: layer for layer in match.layers}
    for name in names:
        obstacle = by_name[name].obstacle if name in by_name else "not a linear layer"
        if obstacle:
            raise CheckpointError(f"the layer {name} is packed, but cannot run packed: {obstacle}")
    mixtures = {by_name[name].module for name in names if by_name[name].expert}
    for layer in match.layers:
        if layer.module in mixtures and layer.name not in shapes:
            raise CheckpointError(
                f"the expert {layer.name} is dense, but others beside it are packed"
            )
    return [by_name[name] for name in names], [key for key in entries if key in match.targets]


def _read_weight(source: Source, name: str, device: torch.device) -> NVFP4Tensor:
    stored = {part: source.shards.read(f"{name}.{part}").to(device) for part in layout.PARTS}
    return layout.from_stored(name, stored)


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


def _build(source: Source, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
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


def _install(model: Any, source: Source, packed: Iterator[tuple[Layer, NVFP4Tensor]]) -> None:
    mixtures: dict[str, dict[int, dict[str, NVFP4Linear]]] = defaultdict(lambda: defaultdict(dict))
    roles = {}
    for layer, weight in packed:
        bias = None if layer.expert else model.get_submodule(layer.module).bias
        linear = NVFP4Linear(weight, bias)
        if (key := f"{layer.name}.{_INPUT_SCALE}") in source.shards.entries:
            linear.register_buffer(_INPUT_SCALE, source.shards.read(key))  # for save_pretrained
        if layer.expert:
            leaf = roles[layer.expert.role] = layer.name.rpartition(".")[2]
            mixtures[layer.module][layer.expert.number][leaf] = linear
        else:
            model.set_submodule(layer.module, linear)
    for path, experts in mixtures.items():
        act_fn, ordered = model.get_submodule(path).act_fn, [experts[n] for n in sorted(experts)]
        model.set_submodule(path, NVFP4Experts(list(ordered), roles, act_fn))
