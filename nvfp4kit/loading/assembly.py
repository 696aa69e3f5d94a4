"""Has transformers build a model, with modules of ours in place of some of its linear layers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.errors import CheckpointError, first_line
from nvfp4kit.models.layers import Layer, Match
from nvfp4kit.models.source import Source
from nvfp4kit.models.stacked import stacking_order
from nvfp4kit.runtime.linear import NVFP4Linear
from nvfp4kit.runtime.moe import Experts, NVFP4Experts

# Makes the module for a layer, given its bias.
Maker = Callable[[Layer, Tensor | None], nn.Module]


def assemble(
    source: Source, layers: list[Layer], dense: Mapping[str, Tensor], dtype: torch.dtype,
    make: Maker, **options: Any,
) -> Any:  # fmt: skip
    """`dense` holds every other tensor of the model, by stored key."""
    with quiet_transformers(), torch.device("cpu"):
        model = source.model_class.from_pretrained(
            None,
            config=copy.deepcopy(source.config),
            state_dict={**dense, **dict(_placeholders(source, layers, dtype))},
            dtype=dtype,
            use_kernels=False,
            generation_config=_generation_config(source),
            **options,
        )
    model.name_or_path = model.config.name_or_path = source.name
    model.checkpoint_folder = source.folder.resolve()
    _install(model, layers, make)
    return model


def dense_state(source: Source, match: Match, dense: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the tensors that the model has, with experts stacked if transformers cannot."""
    state, stacks = {key: x for key, x in dense.items() if key in match.targets}, defaultdict(list)
    loose = [x for x in match.layers if x.key in state and x.expert and not x.expert.merged]
    for layer in sorted(loose, key=stacking_order):
        stacks[match.targets[layer.key]].append(state.pop(layer.key))
    shapes = {name: source.skeleton.get_parameter(name).shape for name in stacks}
    return state | {name: torch.cat(parts).view(shapes[name]) for name, parts in stacks.items()}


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


def _generation_config(source: Source) -> Any:
    path = source.folder / "generation_config.json"
    try:
        if path.exists():
            return transformers.GenerationConfig.from_dict(read_json(path))
        return transformers.GenerationConfig.from_model_config(source.config)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not valid: {first_line(error)}") from error


def _install(model: Any, layers: list[Layer], make: Maker) -> None:
    mixtures: dict[str, dict[int, dict[str, nn.Module]]] = defaultdict(lambda: defaultdict(dict))
    roles = {}
    for layer in layers:
        if layer.expert:
            leaf = roles[layer.expert.role] = layer.name.rpartition(".")[2]
            mixtures[layer.module][layer.expert.number][leaf] = make(layer, None)
        else:
            model.set_submodule(layer.module, make(layer, model.get_submodule(layer.module).bias))
    for path, experts in mixtures.items():
        ordered = [experts[number] for number in sorted(experts)]
        packed = all(type(x) is NVFP4Linear for expert in ordered for x in expert.values())
        kind = NVFP4Experts if packed else Experts
        model.set_submodule(path, kind(ordered, roles, model.get_submodule(path).act_fn))
