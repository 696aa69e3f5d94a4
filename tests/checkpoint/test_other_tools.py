"""Checkpoints that llm-compressor and ModelOpt wrote, `convert` and `inspect`."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.checkpoint.shards import open_shards
from support import SHARED, needs_shared
from tiny_models import contents, convert, edit_tensors, quantization, set_config, stored_tensors

FIXTURES = ["llama-ct-mixed-fp8-kv"] + [
    f"{family}-{kind}"
    for family in ("llama", "qwen3moe")
    for kind in ("ct-nvfp4", "ct-nvfp4a16", "modelopt-nvfp4", "modelopt-w4a16")
]
LAYER = "model.layers.1.self_attn.k_proj"


def assert_expected(model, name):
    expected = load_file(SHARED / "fixtures" / name / "expected/expected.safetensors")
    logits = model(expected.pop("input_ids").to(model.device)).logits.cpu()
    torch.testing.assert_close(logits, expected.pop("logits"), atol=1e-4, rtol=0)
    return {key.removeprefix("dequant."): weight for key, weight in expected.items()}


@needs_shared
@pytest.mark.parametrize("name", FIXTURES)
def test_they_give_their_expected_values_through_every_call(name, device):
    folder = SHARED / "fixtures" / name
    model = nvfp4kit.load(folder, device, "float32", quantize_activations=False)
    for layer, weight in assert_expected(model, name).items():
        assert torch.equal(model.get_submodule(layer).weight.dequantize().cpu(), weight)
    assert nvfp4kit.verify(folder, tokens=8, device=device).passed
    assert len(nvfp4kit.generate(nvfp4kit.load(folder, device), "Hi", max_new_tokens=3).tokens) > 0
    source = SHARED / "fixtures" / f"{name.split('-')[0]}-dense"
    scores = nvfp4kit.evaluate(folder, source, window=64, windows=2, device=device)
    assert 0 < scores.kl < 0.5 and scores.rounded_activations != name.endswith("16")


@needs_shared
@pytest.mark.parametrize("name", FIXTURES)
def test_they_convert_to_each_layout_and_save_again(name, tmp_path):
    folder = SHARED / "fixtures" / name
    dense = nvfp4kit.convert(folder, tmp_path / "dense", layout="dense")
    assert_expected(
        transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32), name
    )
    nvfp4kit.load(folder, "cpu").save_pretrained(tmp_path / "saved")
    layouts = ["compressed-tensors"] + ["modelopt"] * ("mixed" not in name)
    for out in [
        tmp_path / "saved",
        *(nvfp4kit.convert(folder, tmp_path / x, layout=x) for x in layouts),
    ]:
        assert_expected(nvfp4kit.load(out, "cpu", "float32", quantize_activations=False), name)
        found, before = (nvfp4kit.inspect(x, check=True) for x in (out, folder))
        assert found.rounds_activations == before.rounds_activations
        assert all("subnormal" in problem for problem in found.problems + before.problems)


def test_our_modelopt_layout_is_the_other_one_renamed(short, tmp_path):
    recipe = Recipe(activations=True, kv_cache_scales=True, calibration_rows=2)
    ours = convert(short(), tmp_path / "ours", recipe=recipe)
    theirs = convert(short(), tmp_path / "theirs", recipe=recipe, layout="modelopt")
    side = json.loads((theirs / "hf_quant_config.json").read_text())["quantization"]
    assert (side["quant_algo"], side["kv_cache_quant_algo"]) == ("NVFP4", "FP8")
    tensors = stored_tensors(theirs)
    assert tensors[f"{LAYER}.weight_scale_2"].shape == () and f"{LAYER}.k_scale" in tensors
    assert (
        tensors[f"{LAYER}.input_scale"] == 1 / stored_tensors(ours)[f"{LAYER}.input_global_scale"]
    )
    back = stored_tensors(nvfp4kit.convert(theirs, tmp_path / "back", layout="compressed-tensors"))
    assert back.keys() == stored_tensors(ours).keys()
    assert all(
        torch.equal(back[k].view(torch.uint8), x.view(torch.uint8))
        for k, x in stored_tensors(ours).items()
    )
    set_config(theirs, quantization_config=None)  # Older ones have only the side file.
    ids = torch.arange(9)[None]
    assert torch.equal(*(nvfp4kit.load(x, "cpu")(ids).logits for x in (ours, theirs)))


def test_convert_never_replaces_its_input(packed):
    before = contents(packed)
    with pytest.raises(NVFP4KitError, match="is, holds or lies inside"):
        nvfp4kit.convert(packed, packed, layout="dense", overwrite=True)
    assert contents(packed) == before


def test_inspect_reads_headers_without_torch(packed):
    script = (
        "import sys; from nvfp4kit_cli.main import main\n"
        "main(['inspect', sys.argv[1], '--json'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, packed], capture_output=True, check=True
    )
    summary = json.loads(printed.stdout)
    assert (summary["nvfp4_layers"], summary["recipe"]) == (14, {"method": "search"})
    assert summary["total_bytes"] == sum(x.nbytes for x in stored_tensors(packed).values())
    assert summary["bits_per_weight"] == pytest.approx(4.5, abs=0.01)
    assert {"name": "model.layers.*.input_layernorm.weight", "tensors": 2, "bytes": 512} in summary[
        "dense"
    ]


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def config(**changes):
    return lambda folder: set_config(folder, quantization_config=quantization(folder) | changes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (tensors(lambda t: t[f"{LAYER}.weight_scale"].view(torch.uint8)[0].fill_(0x7F)), "NaN or"),
        (tensors(lambda t: t[f"{LAYER}.weight_scale"].view(torch.uint8)[0].fill_(3)), "subnormal"),
        (tensors(lambda t: t[f"{LAYER}.weight_global_scale"].mul_(2)), "unequal"),
        (tensors(lambda t: t[f"{LAYER}.weight_global_scale"].zero_()), "not one finite"),
        (
            tensors(lambda t: t.update({f"{LAYER}.input_global_scale": torch.ones(1)})),
            "weight-only",
        ),
        (
            config(ignore=["lm_head", "re:.*k_proj$"]),
            "says to ignore: model.layers.0.self_attn.k_proj and 1 more",
        ),
        (config(quantization_status="frozen"), "quantization_status"),
        (
            config(config_groups={"g": {"weights": {"num_bits": 4, "strategy": "group"}}}),
            "blocks of 16",
        ),
        (lambda folder: set_config(folder, intermediate_size=64), "does not fit the tensors"),
        (
            lambda folder: shutil.copy(folder / "model.safetensors", folder / "old.safetensors"),
            "old.safe",
        ),
    ],
)
def test_check_finds_what_servers_would_miss(damage, words, packed):
    assert nvfp4kit.inspect(packed, check=True).problems == []
    damage(packed)
    assert any(words in problem for problem in nvfp4kit.inspect(packed, check=True).problems)


def test_check_finds_a_dense_layer_that_is_not_ignored(source, tmp_path):
    out = convert(source, tmp_path / "out", recipe=Recipe(skip=["o_proj"]))
    config(ignore=["lm_head"])(out)
    assert "does not say to ignore" in nvfp4kit.inspect(out, check=True).problems[0]


def test_siblings_with_unequal_scales_each_use_their_own(packed):
    ids = torch.arange(9)[None]
    wanted = nvfp4kit.load(packed, "cpu")(ids).logits

    def rescale(tensors):
        tensors[f"{LAYER}.weight_global_scale"] /= 2
        tensors[f"{LAYER}.weight_scale"].view(torch.uint8).sub_(8)

    edit_tensors(packed, rescale)
    written = nvfp4kit.generate(
        nvfp4kit.load(packed, "cpu"), ids[0], max_new_tokens=1, return_logits=True
    )
    assert torch.equal(written.logits[0], wanted[0, -1])


def test_a_missing_input_scale_is_an_error_and_not_a_quiet_weight_only_layer(short, tmp_path):
    recipe = Recipe(activations=True, pin={"down_proj": "fp8"}, calibration_rows=1)
    out = convert(short(), tmp_path / "out", recipe=recipe)
    edit_tensors(out, lambda t: t.pop(f"{LAYER}.input_global_scale"))
    with pytest.raises(NVFP4KitError, match=f"the layer {LAYER} has no input scale"):
        nvfp4kit.load(out)


def test_a_packed_head_is_used_even_if_the_config_ties_it(source, tmp_path):
    out, ids = (
        convert(source, tmp_path / "out", recipe=Recipe(pack_head=True)),
        torch.arange(9)[None],
    )
    wanted = nvfp4kit.load(out, "cpu")(ids).logits
    set_config(out, tie_word_embeddings=True)
    assert torch.equal(nvfp4kit.load(out, "cpu")(ids).logits, wanted)
    assert "ties to the embedding" in nvfp4kit.inspect(out, check=True).problems[0]


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 16)
    | st.sampled_from(["", "re:(", "Linear", "NVFP4"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["weights", "input_activations", "num_bits", "recipe"]), inner
        )
    ),
    max_leaves=6,
)
KEYS = (
    "quant_method format config_groups ignore quant_algo kv_cache_scheme nvfp4kit transform_config"
)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(KEYS.split()), JUNK, min_size=1, max_size=2))
def test_any_config_gives_a_summary_or_a_clear_error(checkpoints, tmp_path_factory, changes):
    folder = shutil.copytree(checkpoints()[1], tmp_path_factory.mktemp("config") / "packed")
    config(**changes)(folder)
    with contextlib.suppress(NVFP4KitError):
        assert nvfp4kit.inspect(folder, check=True).nvfp4_layers == 14


@given(st.integers(0, 1 << 20), st.integers(0, 255), st.booleans())
def test_any_changed_byte_of_a_header_or_pickle_gives_tensors_or_a_clear_error(
    checkpoints, tmp_path_factory, place, byte, pickled
):
    folder, wanted = tmp_path_factory.mktemp("fuzz"), stored_tensors(checkpoints()[0])
    path = folder / ("pytorch_model.bin" if pickled else "model.safetensors")
    (torch.save if pickled else save_file)(wanted, path)
    content = bytearray(path.read_bytes())
    content[place % 2000] = byte
    path.write_bytes(content)
    with contextlib.suppress(NVFP4KitError):
        shards = open_shards(folder)
        assert all(shards.read(key).shape == entry.shape for key, entry in shards.entries.items())
