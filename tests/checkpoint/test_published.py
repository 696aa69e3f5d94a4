"""What NVIDIA and Red Hat publish: mixes of formats, AWQ, folded rotations and KV caches."""

import json
from fnmatch import fnmatch

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError
from support import relative_error
from tiny_models import edit_tensors, quantization, set_config, stored_tensors

IDS = torch.arange(3, 195, 6).view(2, 16)
DOWN, OUT = "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.o_proj"
FACTORS = torch.tensor([0.25, 3.0]).repeat(48).bfloat16()
LAYOUTS = "compressed-tensors", "modelopt"


@torch.no_grad()
def logits(folder, rounds=False):
    return nvfp4kit.load(folder, "cpu", "float32", quantize_activations=rounds)(IDS).logits


@torch.no_grad()
def plain_logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def rounding(folder):
    modules = nvfp4kit.load(folder, "cpu").named_modules()
    return {name for name, module in modules if getattr(module, "rounds_inputs", False)}


def describe(folder, **settings):
    """As older releases do: in ModelOpt's own file alone."""
    set_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))


@pytest.fixture
def theirs(packed, tmp_path):
    """In ModelOpt's layout, with an input scale in every layer."""

    def add_input_scales(tensors):
        names = [key.removesuffix("weight_scale_2") for key in tensors if key.endswith("_2")]
        tensors |= {f"{name}input_scale": torch.tensor(1 / 64) for name in names}

    folder = nvfp4kit.convert(packed, tmp_path / "theirs", layout="modelopt")
    edit_tensors(folder, add_input_scales)
    describe(folder, quant_algo="NVFP4", exclude_modules=["lm_head"])
    return folder


@pytest.fixture
def dense(packed, tmp_path):
    return nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")


def mix(theirs, dense, label, leaf, stored, factors):
    """OUT becomes FP8 in both folders, the MLPs stay W4A4, and the rest becomes weight-only."""
    values = (stored_tensors(dense)[f"{OUT}.weight"] / factors).to(torch.float8_e4m3fn)

    def to_fp8(tensors):
        del tensors[f"{OUT}.weight_scale"], tensors[f"{OUT}.weight_scale_2"]
        if label != "FP8":
            del tensors[f"{OUT}.input_scale"]
        tensors |= {f"{OUT}.weight": values, f"{OUT}.{leaf}": stored}

    edit_tensors(theirs, to_fp8)
    edit_tensors(dense, lambda tensors: tensors.update({f"{OUT}.weight": values.float() * factors}))
    blocks = {"mlp": "NVFP4", "self_attn": "w4a16_nvfp4"}
    layers = {f"model.layers.{i}.{x}": algo for i in (0, 1) for x, algo in blocks.items()}
    layers = {name: {"quant_algo": algo} for name, algo in (layers | {OUT: label}).items()}
    describe(theirs, quant_algo="MIXED_PRECISION", quantized_layers=layers)


ROWS = torch.linspace(1e-3, 2e-3, 64)
EXPONENTS = 116 + torch.arange(128).view(64, 2).to(torch.uint8) % 3
BLOCKS = torch.tensor([[1e-3, 2e-3], [3e-3, 4e-3]])
# The label, the key of the scales, their stored form, and each weight's own.
FP8_KINDS = [
    ("FP8", "weight_scale", ROWS[0], ROWS[0]),
    ("W8A16_FP8", "weight_scale", ROWS[0], ROWS[0]),
    ("FP8_PER_CHANNEL_PER_TOKEN", "weight_scale", ROWS, ROWS[:, None]),
    ("FP8_PB_WO", "weight_scale", BLOCKS.view(2, 1, 2, 1), BLOCKS.kron(torch.ones(32, 32))),
    ("MXFP8", "weight_scale_inv", EXPONENTS, (EXPONENTS - 127.0).exp2().kron(torch.ones(1, 32))),
    ("", "scale", BLOCKS, BLOCKS.kron(torch.ones(32, 32))),
]


@pytest.mark.filterwarnings("ignore:.*are widened")
@pytest.mark.parametrize("kind", FP8_KINDS, ids=lambda kind: kind[0] or "DeepSeek")
def test_a_mix_keeps_each_layers_weights_and_rounding_in_every_layout(
    kind, theirs, dense, tmp_path
):
    mix(theirs, dense, *kind)
    wanted = plain_logits(dense)
    rounded = {f"model.layers.{i}.mlp.{x}_proj" for i in (0, 1) for x in ("gate", "up", "down")}
    rounded |= {OUT} if kind[0] in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN") else set()
    nvfp4kit.load(theirs, "cpu").save_pretrained(tmp_path / "saved")
    outputs = [
        tmp_path / "saved",
        *(nvfp4kit.convert(theirs, tmp_path / x, layout=x) for x in LAYOUTS),
    ]

    for folder in (theirs, *outputs):
        assert relative_error(logits(folder), wanted) < 1e-5
        assert rounding(folder) == rounded
    assert [nvfp4kit.inspect(x, check=True).problems for x in outputs] == [[]] * 3
    labels = quantization(outputs[-1])["quantized_layers"]
    assert labels[DOWN]["quant_algo"] == "NVFP4"
    assert labels["model.layers.0.self_attn.o_proj"]["quant_algo"] == "W4A16_NVFP4"
    decoded = nvfp4kit.convert(theirs, tmp_path / "decoded", layout="dense")
    assert relative_error(plain_logits(decoded), wanted) < 1e-5


def test_our_fp8_layers_are_widened_exactly_for_modelopt(source, tmp_path):
    recipe = nvfp4kit.Recipe(pin={"layers.0.mlp.down_proj": "fp8"})
    nvfp4kit.quantize(source, tmp_path / "ours", recipe=recipe, evaluate=False, device="cpu")
    with pytest.warns(UserWarning, match="1 FP8 layers are widened"):
        out = nvfp4kit.convert(tmp_path / "ours", tmp_path / "out", layout="modelopt")

    weight = nvfp4kit.load(tmp_path / "ours", "cpu").get_submodule(DOWN).weight.dequantize()
    assert torch.equal(stored_tensors(out)[f"{DOWN}.weight"].bfloat16().float(), weight)
    assert quantization(out)["quant_algo"] == "W4A16_NVFP4"
    assert DOWN in quantization(out)["ignore"]


@pytest.fixture
def awq(theirs):
    edit_tensors(theirs, lambda tensors: tensors.update({f"{DOWN}.pre_quant_scale": FACTORS}))
    describe(theirs, quant_algo="NVFP4_AWQ", exclude_modules=["lm_head"])
    return theirs


def test_awq_factors_are_applied_by_load_and_convert(awq, dense, tmp_path):
    edit_tensors(dense, lambda tensors: tensors[f"{DOWN}.weight"].mul_(FACTORS))
    wanted = plain_logits(dense)
    nvfp4kit.load(awq, "cpu").save_pretrained(tmp_path / "saved")
    again = nvfp4kit.convert(tmp_path / "saved", tmp_path / "again", layout="modelopt")
    decoded = nvfp4kit.convert(awq, tmp_path / "decoded", layout="dense")

    for found in (logits(awq), logits(again), plain_logits(decoded)):
        assert relative_error(found, wanted) < 1e-5
    assert quantization(again)["quant_algo"] == "NVFP4_AWQ"
    scores = nvfp4kit.evaluate(
        awq, dense, window=32, windows=1, layers=True, quantize_activations=False, device="cpu"
    )
    assert scores.kl < 1e-6 and max(layer.error for layer in scores.layers) < 1e-3
    with pytest.raises(NVFP4KitError, match="pre_quant_scale, which the layout"):
        nvfp4kit.convert(awq, tmp_path / "out", layout="compressed-tensors")


def test_awq_scales_an_input_before_it_is_rounded(awq, packed, device):
    model, x = nvfp4kit.load(awq, device), torch.randn(5, 96, device=device)
    weight = nvfp4kit.load(packed, device).get_submodule(DOWN).packed_weight()
    rounded = nvfp4kit.kernels.round_to_nvfp4(x * FACTORS.to(device), x.new_tensor([64]))

    assert torch.equal(model.get_submodule(DOWN)(x), nvfp4kit.kernels.nvfp4_matmul(rounded, weight))
    written = nvfp4kit.generate(model, IDS[0], max_new_tokens=1, return_logits=True)
    assert torch.equal(written.logits[0].cpu(), model(IDS[:1].to(device)).logits[0, -1].cpu())


@pytest.mark.parametrize("key", [f"{DOWN}.pre_quant_scale", "lm_head.pre_quant_scale"])
def test_awq_factors_that_do_not_fit_are_refused(key, awq):
    edit_tensors(awq, lambda tensors: tensors.update({key: torch.ones(7)}))
    with pytest.raises(NVFP4KitError, match=r"pre_quant_scale (must be 96|belongs to)"):
        logits(awq)


def test_only_rotations_that_are_needed_at_run_time_are_refused(packed):
    def rotate(location):
        steps = [{"location": "weight_output"}, {"location": location, "inverse": True}]
        transforms = {"transform_config": {"config_groups": {"R2": {"apply": steps}}}}
        set_config(packed, quantization_config=quantization(packed) | transforms)
        return packed

    wanted = logits(packed)
    assert torch.equal(logits(rotate("weight_input")), wanted)
    with pytest.raises(NVFP4KitError, match=r"rotations at run time \(at k_cache\)"):
        logits(rotate("k_cache"))


def test_a_declared_cache_outlives_convert(theirs, tmp_path):
    """Some releases declare it in ModelOpt's own file alone, and store no scales."""
    describe(theirs, quant_algo="NVFP4", kv_cache_quant_algo="FP8", exclude_modules=["lm_head"])
    set_config(theirs, quantization_config={"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"})
    ours = nvfp4kit.convert(theirs, tmp_path / "ours", layout="compressed-tensors")
    back = nvfp4kit.convert(ours, tmp_path / "back", layout="modelopt")

    assert [quantization(x)["kv_cache_scheme"]["num_bits"] for x in (ours, back)] == [8, 8]
    scales = [x.item() for key, x in stored_tensors(ours).items() if fnmatch(key, "*.[kv]_scale")]
    assert scales == [1] * 4


def test_an_nvfp4_cache_is_never_called_fp8(theirs, tmp_path):
    describe(theirs, quant_algo="NVFP4", kv_cache_quant_algo="NVFP4")
    out = nvfp4kit.convert(theirs, tmp_path / "out", layout="modelopt")
    assert quantization(out)["kv_cache_scheme"] == "NVFP4"
    with pytest.raises(NVFP4KitError, match="a KV cache in NVFP4"):
        nvfp4kit.convert(theirs, tmp_path / "ours", layout="compressed-tensors")
