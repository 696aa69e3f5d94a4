"""A packed checkpoint's FP8 tensors keep their scales, whichever path reads them."""

import pytest
import torch

import nvfp4kit
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.models.views import open_dense
from support import relative_error
from tiny_models import edit_tensors, stored_tensors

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
