"""A packed checkpoint's FP8 tensors keep their scales, whichever path reads them."""

import pytest
import torch

import nvfp4kit
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.models.views import open_dense
from support import relative_error
from tiny_models import build, convert, edit_tensors, stored_tensors

OUT = "model.layers.1.self_attn.o_proj"
BLOCKS = torch.tensor([[1e-3, 2e-3], [3e-3, 4e-3]])
ROWS = torch.linspace(1e-3, 2e-3, 64)[:, None]
EXPONENTS = 116 + torch.arange(128).view(64, 2).to(torch.uint8) % 3
BY_BLOCK = BLOCKS.kron(torch.ones(32, 32))
# The key of the scales, their stored form, and each weight's own.
SCALES = {
    "rows": ("weight_scale", ROWS, ROWS),
    "blocks": ("weight_scale", BLOCKS, BY_BLOCK),
    "inverse": ("weight_scale_inv", BLOCKS, BY_BLOCK),
    "mxfp8": ("weight_scale", EXPONENTS, (EXPONENTS - 127.0).exp2().kron(torch.ones(1, 32))),
}


def to_fp8(folder, source, kind, dtype=torch.float8_e4m3fn):
    """Stores OUT in FP8, and returns the weight that this stands for."""
    leaf, stored, factors = SCALES[kind]
    values = (stored_tensors(source)[f"{OUT}.weight"] / factors).to(dtype)

    def change(tensors):
        for key in [key for key in tensors if key.startswith(OUT)]:
            del tensors[key]
        tensors |= {f"{OUT}.weight": values, f"{OUT}.{leaf}": stored}

    edit_tensors(folder, change)
    return values.float() * factors


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("target", ["o_proj", "q_proj"])
@pytest.mark.parametrize("kind", SCALES)
def test_an_adapter_is_merged_into_the_scaled_weights(kind, target, source, packed, tmp_path):
    peft = pytest.importorskip("peft")
    weight = to_fp8(packed, source, kind)
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, lora_alpha=1)
    with no_invariance_warning():
        tuned = peft.get_peft_model(nvfp4kit.load(packed, "cpu"), config)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    if target == "o_proj":
        weight += tuned.get_base_model().get_submodule(OUT).get_delta_weight("default").detach()

    nvfp4kit.quantize(adapter, tmp_path / "out", recipe="fast", device="cpu", evaluate=False)

    torch.testing.assert_close(open_dense(adapter).shards.read(f"{OUT}.weight"), weight)
    with no_invariance_warning():
        merged = nvfp4kit.load(tmp_path / "out", "cpu").get_submodule(OUT).weight.dequantize()
    assert relative_error(merged, weight) < 0.12


@pytest.mark.parametrize("kind", SCALES)
def test_e5m2_weights_are_loaded_with_their_scales(kind, source, packed):
    weight = to_fp8(packed, source, kind, torch.float8_e5m2)
    with no_invariance_warning():
        assert torch.equal(nvfp4kit.load(packed, "cpu").get_submodule(OUT).weight, weight)


@pytest.mark.filterwarnings("ignore:.*are widened")
@pytest.mark.parametrize("leaf", ["_scale", "_scale_inv", "_unknown"])
def test_stacked_experts_are_loaded_with_their_scales_or_refused(leaf, checkpoints, tmp_path):
    experts, factors = "model.layers.1.mlp.experts", torch.linspace(1e-3, 2e-3, 4).view(4, 1, 1)
    source, mixed = checkpoints("qwen3_moe")[0], tmp_path / "mixed"
    convert(source, mixed, recipe=nvfp4kit.Recipe(skip=["model.layers.1.mlp"]))
    stacks = build("qwen3_moe").get_submodule(experts).state_dict()
    stacks = {name: (x / factors).to(torch.float8_e4m3fn) for name, x in stacks.items()}

    def change(tensors):
        for key in [key for key in tensors if key.startswith(experts)]:
            del tensors[key]
        for name, values in stacks.items():
            tensors |= {f"{experts}.{name}": values, f"{experts}.{name}{leaf}": factors.clone()}

    edit_tensors(mixed, change)
    if leaf == "_unknown":
        with pytest.raises(nvfp4kit.NVFP4KitError, match="is in FP8, but has no"):
            nvfp4kit.load(mixed, "cpu")
        return
    for folder in (mixed, nvfp4kit.convert(mixed, tmp_path / "other", layout="modelopt")):
        with no_invariance_warning():
            loaded = nvfp4kit.load(folder, "cpu").get_submodule(experts)
        assert all(torch.equal(getattr(loaded, k), x.float() * factors) for k, x in stacks.items())
