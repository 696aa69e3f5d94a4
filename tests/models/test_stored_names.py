"""Stored tensors that the model has under another name, or has no place for."""

import shutil

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.models.layers import Renamer, match_layers
from nvfp4kit.models.stacked import unstack
from tiny_models import build, convert, edit_tensors, quantization, save, set_config, stored_tensors

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
IDS = torch.arange(3, 35).view(2, 16)


def logits(folder):
    return nvfp4kit.load(folder, "cpu")(IDS).logits


def repeat(tensors, old, new):
    own = {key: x for key, x in tensors.items() if key.startswith(old)}
    tensors |= {new + key.removeprefix(old): x.clone() for key, x in own.items()}


def test_a_packed_mtp_head_is_passed_over_and_converted(checkpoints, tmp_path):
    packed = shutil.copytree(checkpoints("qwen3_moe")[1], tmp_path / "packed")
    wanted = logits(packed)
    edit_tensors(packed, lambda tensors: repeat(tensors, "model.layers.1.", "mtp.layers.0."))
    assert torch.equal(logits(packed), wanted)
    dense = stored_tensors(nvfp4kit.convert(packed, tmp_path / "dense", layout="dense"))
    leaf = "mlp.experts.2.up_proj.weight"
    assert torch.equal(dense[f"mtp.layers.0.{leaf}"], dense[f"model.layers.1.{leaf}"])


def test_a_packed_layer_under_a_wrong_name_is_missed(packed, tmp_path):
    def misname(tensors):
        for key in [key for key in tensors if ".0.mlp.down_proj." in key]:
            tensors[key.replace("down_proj", "out_proj")] = tensors.pop(key)

    edit_tensors(folder := shutil.copytree(packed, tmp_path / "copy"), misname)
    with pytest.raises(NVFP4KitError, match=r"mlp\.down_proj\.weight, but no shard has it"):
        logits(folder)


def test_kv_scales_load_beside_dense_attention_under_renamed_keys(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=build("gemma3_text").config.to_dict(),
        vision_config=tower | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    source = save(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "source")
    packed = convert(source, tmp_path / "packed", recipe=Recipe(skip=["self_attn"]))
    wanted, key = logits(packed), "language_model.model.layers.1.self_attn.k_scale"
    edit_tensors(packed, lambda tensors: tensors.update({key: torch.tensor([0.5])}))
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    set_config(packed, quantization_config=quantization(packed) | {"kv_cache_scheme": scheme})
    model = nvfp4kit.load(packed, "cpu")
    assert torch.equal(model(IDS).logits, wanted)
    assert model.get_decoder().layers[1].self_attn.k_scale == 0.5


def test_a_rule_that_shifts_names_holds_in_any_order_of_the_keys():
    """Kimi-K2.5's tower stores fc0 and fc1, which transformers calls fc1 and fc2."""
    model = skeleton("kimi_k25")
    keys = [f"vision_tower.encoder.blocks.0.mlp.fc{number}.weight" for number in (1, 0)]
    found = Renamer(model).targets(keys)
    assert [found[key][0].split(".")[-2] for key in keys] == ["fc2", "fc1"]


def test_the_report_names_each_expert_that_no_token_chose(short, tmp_path):
    def shun(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100

    edit_tensors(source := shutil.copytree(short("deepseek_v3"), tmp_path / "source"), shun)
    recipe = Recipe(method="gptq", calibration_rows=4)
    report = nvfp4kit.quantize(
        source, tmp_path / "out", recipe=recipe, device="cpu", evaluate=False
    )
    assert report.calibration.unreached_experts == ["model.layers.1.mlp.experts.5"]


def skeleton(family, **text):
    config = transformers.AutoConfig.for_model(family, text_config={"num_hidden_layers": 2} | text)
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(config)


def as_published(model):
    tensors = revert_weight_conversion(model, model.state_dict())
    return {key: Entry(x.dtype, tuple(x.shape)) for key, x in tensors.items()}


def test_gate_and_up_may_have_a_stack_each():
    model = skeleton("step3p7", n_routed_experts=4, mlp_layer_types=["dense", "sparse"])
    entries = as_published(model)
    slabs = unstack(model, entries)
    assert slabs[key := "model.layers.1.moe.experts.3.up_proj.weight"][:2] == (
        "model.layers.1.moe.up_proj.weight",
        3,
    )
    apart = {k: x for k, x in entries.items() if k not in {slab.key for slab in slabs.values()}}
    match = match_layers(
        model, apart | {k: Entry(torch.float32, x.shape) for k, x in slabs.items()}
    )
    assert match.targets[key].endswith("layers.1.mlp.experts.gate_up_proj")


def test_experts_may_be_numbered_through_two_blocks():
    model = skeleton("ernie4_5_vl_moe", moe_num_experts=4, moe_k=2)
    layers = {layer.name: layer for layer in match_layers(model, as_published(model)).layers}
    vision = layers["model.layers.1.mlp.experts.5.up_proj"]
    assert (vision.module.split(".")[-2], vision.expert.number) == ("vision_moe", 1)
