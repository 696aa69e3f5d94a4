"""MXFP4 sources, which NVFP4 holds without loss."""

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from tiny_models import build, convert, edit_tensors, save, set_config, stored_tensors

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
LAYER = "model.layers.0.mlp.down_proj"


def random_mxfp4(*shape, exponents=(109, 124)):
    """Code bytes [..., K / 32, 16], exponent bytes [..., K / 32], and the weight they stand for."""
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    blocks[..., ::3, :, 8:] &= 0xBB  # Half of these blocks is far below the block's largest value.
    powers = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    values = torch.cat([grid, -grid])[codes] * 2 ** (powers[..., None].float() - 127)
    return blocks, powers, values.flatten(-2)


def decoded(source, tmp_path, **options):
    packed = convert(source, tmp_path / "packed", **options)
    dense = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    return transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)


def llama_with(tensors, tmp_path):
    def replace(stored):
        del stored[f"{LAYER}.weight"]
        stored |= {f"{LAYER}.{leaf}": tensor for leaf, tensor in tensors.items()}

    source = save(build(max_position_embeddings=32), tmp_path / "source")
    edit_tensors(source, replace)
    set_config(source, quantization_config={"quant_method": "other"})
    return source


@pytest.mark.parametrize(
    ("codes", "scales", "recipe"),
    [
        ("weight_packed", "weight_scale", "fast"),
        ("weight", "weight_scale", "rtn"),
        ("weight", "scale", Recipe(method="distill", smooth=True, calibration_rows=4)),
    ],
)
def test_a_layer_is_cast_exactly_by_any_method(codes, scales, recipe, tmp_path):
    blocks, powers, weight = random_mxfp4(64, 96)
    if scales == "scale":
        blocks, powers = blocks.view(torch.int8), powers.view(torch.float8_e8m0fnu)
    source = llama_with({codes: blocks.flatten(1), scales: powers}, tmp_path)
    assert torch.equal(decoded(source, tmp_path, recipe=recipe).get_submodule(LAYER).weight, weight)


def test_only_blocks_too_small_for_a_scale_are_rounded(tmp_path):
    blocks, powers, weight = random_mxfp4(64, 96, exponents=(100, 124))
    source = llama_with({"weight_packed": blocks.flatten(1), "weight_scale": powers}, tmp_path)
    found, fits = decoded(source, tmp_path).get_submodule(LAYER).weight, powers >= 109
    assert torch.equal(found.view(64, 3, 32)[fits], weight.view(64, 3, 32)[fits])
    assert (found - weight).abs().max() <= 2.0 ** (109 - 127)


def test_a_scale_that_is_nan_is_refused(tmp_path):
    blocks, powers, _ = random_mxfp4(64, 96)
    powers[3, 1] = 255
    source = llama_with({"weight_packed": blocks.flatten(1), "weight_scale": powers}, tmp_path)
    with pytest.raises(NVFP4KitError, match=r"down_proj\.weight holds NaN"):
        convert(source, tmp_path / "packed")


def test_mxfp8_scales_are_powers_of_two(tmp_path):
    values, powers = torch.randn(64, 96).to(torch.float8_e4m3fn), random_mxfp4(64, 96)[1]
    source = llama_with({"weight": values, "weight_scale": powers}, tmp_path)
    kept = stored_tensors(convert(source, tmp_path / "out", recipe=Recipe(skip=[LAYER])))
    wanted = values.float() * 2 ** (powers.float() - 127).repeat_interleave(32, 1)
    assert torch.equal(kept[f"{LAYER}.weight"], wanted)


def test_the_experts_of_gpt_oss_are_cast_exactly(tmp_path):
    wanted = {}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            blocks, powers, weight = random_mxfp4(*tensors.pop(key).mT.shape)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": powers}
            wanted[key] = weight.mT

    source = save(build("gpt_oss", num_local_experts=4), tmp_path / "source")
    edit_tensors(source, pack)
    set_config(source, quantization_config={"quant_method": "mxfp4"})
    model = decoded(source, tmp_path)
    assert len(wanted) == 4
    assert all(torch.equal(model.get_parameter(key), x) for key, x in wanted.items())
