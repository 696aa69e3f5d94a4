"""Has transformers build a model in which some linear layers are ours, through an HfQuantizer."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvfp4kit.checkpoint.contents import canonical_key
from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.layers import Quantized
from nvfp4kit.errors import CheckpointError, first_line
from nvfp4kit.formats.spec import KV_SCALES
from nvfp4kit.generation.steps import add_fast_steps
from nvfp4kit.invariance.model import make_invariant
from nvfp4kit.kernels.devices import choose_dtype
from nvfp4kit.loading.saving import complete_checkpoint, keep_experts_apart
from nvfp4kit.models.layers import Layer, Match, match_quantized, owner_of
from nvfp4kit.models.source import Source
from nvfp4kit.models.stacked import restack
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.linear import QuantizedLinear, linear_type
from nvfp4kit.runtime.moe import Experts, NVFP4Experts


@dataclass(kw_only=True)
class LoadPlan(QuantizationConfigMixin):
    """The `quantization_config` that `from_pretrained` gets: which layers to replace, and how."""

    layers: list[Layer]
    make: Callable[[Layer, Tensor | None], nn.Module]  # without its weight, given the bias
    fill: Callable[[Layer, Any], None] = lambda layer, module: None  # gives it the weight
    experts: type[Experts] = Experts
    quant_method: str = "nvfp4kit"

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # transformers copies the config, and this holds all the weights.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class NVFP4Quantizer(HfQuantizer):
    """transformers loads the dense tensors, biases included. The others stay out of its loader,
    which would cast the scales, stack the experts, and take far longer over each tensor."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        plan: LoadPlan = self.quantization_config
        for module in model.modules():  # Some parts have their own copy of the config.
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                vars(config).pop("quantization_config", None)
        roles: dict[str, dict[str, str]] = defaultdict(dict)
        for layer in plan.layers:
            if layer.expert:
                roles[layer.module][layer.expert.role] = layer.name.rpartition(".")[2]
            else:
                bias = model.get_submodule(layer.module).bias
                model.set_submodule(layer.module, plan.make(layer, bias))
                model.all_tied_weights_keys.pop(f"{layer.module}.weight", None)
        for path, names in roles.items():
            model.set_submodule(path, plan.experts(model.get_submodule(path), names))
            # A block's own initializer may look for the stacked weights.
            owner_of(model, path)._is_hf_initialized = True

    def postprocess_model(self, model: PreTrainedModel, **_: Any) -> PreTrainedModel:
        plan: LoadPlan = self.quantization_config
        experts: dict[tuple[str, int], dict[str, nn.Module]] = defaultdict(dict)
        for layer in plan.layers:
            module = plan.make(layer, None) if layer.expert else model.get_submodule(layer.module)
            plan.fill(layer, module)
            if layer.expert:
                experts[layer.module, layer.expert.number][layer.name.rpartition(".")[2]] = module
        for (path, _number), layers in sorted(experts.items()):
            model.get_submodule(path).append(layers)
        # transformers refuses to cast or train a model that has these marks, and ours can do both.
        del model.hf_quantizer, model.is_quantized, model.quantization_method
        return model


def from_pretrained(
    source: Source, match: Match, plan: LoadPlan, dense: Mapping[str, Tensor], dtype: torch.dtype,
    **options: Any,
) -> PreTrainedModel:  # fmt: skip
    """`dense` holds the tensors outside the plan, by stored key."""
    auto.AUTO_QUANTIZER_MAPPING[plan.quant_method] = NVFP4Quantizer
    with quiet_transformers(), torch.device("cpu"):
        model = source.model_class.from_pretrained(
            None,  # Given the folder, it would also load any adapter there.
            config=copy.deepcopy(source.config),
            state_dict=_dense_state(source, match, dense),
            quantization_config=plan,
            dtype=dtype,
            use_kernels=False,
            generation_config=_generation_config(source),
            **options,
        )
    model.name_or_path = model.config.name_or_path = source.name
    model.checkpoint_folder = source.folder.resolve()
    return model


def build(
    source: Source,
    weights: Mapping[str, Quantized],
    dense: Mapping[str, Tensor],
    dtype: torch.dtype | str | None,
    rounded: Container[str] = (),
    **options: Any,
) -> PreTrainedModel:
    """`weights` is by layer and `dense` by key. The layers named in `rounded` round
    their inputs. Only `finish` makes the model ready to run."""
    chosen = choose_dtype(source.dtype if dtype is None or dtype == "auto" else dtype)

    def make(layer: Layer, bias: Tensor | None) -> nn.Module:
        return linear_type(weights[layer.name].weight.format)(layer.shape, bias, dtype=chosen)

    def fill(layer: Layer, module: QuantizedLinear) -> None:
        weight, scale = weights[layer.name]
        module.set_weight(weight, scale, layer.name in rounded)
        if layer.transposed:
            module.transposed = True

    shapes = {name: quantized.weight.shape for name, quantized in weights.items()}
    match = match_quantized(source.skeleton, source.shards.entries, shapes, list(dense))
    layers = [layer for layer in match.layers if layer.name in shapes and layer.module]
    plan = LoadPlan(layers=layers, make=make, fill=fill, experts=NVFP4Experts)
    model = from_pretrained(source, match, plan, dense, chosen, **options)
    # Layers tell where a stored name lies in the model, under whatever renaming.
    owners = {x.name.rpartition(".")[0]: x.module.rpartition(".")[0] for x in match.layers}
    for key, scale in dense.items():
        owner, _, leaf = canonical_key(key).rpartition(".")
        if leaf in KV_SCALES and owners.get(owner):  # Only `save_pretrained` reads these.
            model.get_submodule(owners[owner]).register_buffer(leaf, scale)
    return model


def finish(model: PreTrainedModel, device: torch.device | None) -> PreTrainedModel:
    model.to(device).eval()
    model.register_state_dict_pre_hook(complete_checkpoint)
    keep_experts_apart(model)
    join_siblings(model)
    make_invariant(model)
    add_fast_steps(model)
    return model


def _dense_state(source: Source, match: Match, dense: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the tensors that the model has, with experts stacked if transformers cannot."""
    state = {key: x for key, x in dense.items() if key in match.targets}
    stacks = defaultdict(list)
    for part, suffix in (("weight", ""), ("bias", "_bias")):
        keys = {x: f"{x.name}.{part}" for x in match.layers if f"{x.name}.{part}" in state}
        for name, own in restack(source.skeleton, keys, lambda x: state.pop(keys[x])):  # noqa: B023
            stacks[name + suffix].append(own)
    return state | {name: torch.stack(parts) for name, parts in stacks.items()}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bars from transformers while the block runs."""
    logging = transformers.utils.logging
    with ExitStack() as undo:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def _generation_config(source: Source) -> GenerationConfig:
    path = source.folder / "generation_config.json"
    try:
        if path.exists():
            return GenerationConfig.from_dict(read_json(path))
        return GenerationConfig.from_model_config(source.config)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not valid: {first_line(error)}") from error
