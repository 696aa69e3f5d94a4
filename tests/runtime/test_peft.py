import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch

import nvfp4kit
import tiny_models
from nvfp4kit import NVFP4KitError, NVFP4Linear, NVFP4Tensor
from nvfp4kit.generation.program import program_of
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.kernels.lora import add_lora
from support import relative_error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(3, 35)[None]
KINDS = {"lora": {}, "dora": {"use_dora": True}}


@pytest.fixture(autouse=True)
def without_the_invariance_probe():
    with no_invariance_warning():
        yield


def resident(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def lora(model, **options):
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


def state(model):
    return {key: x.clone().view(-1).view(torch.uint8) for key, x in model.state_dict().items()}


@pytest.fixture(scope="module")
def mixed(checkpoints, tmp_path_factory):
    recipe = nvfp4kit.Recipe(pin={"*down_proj": "fp8"})
    return tiny_models.convert(checkpoints()[0], tmp_path_factory.mktemp("fp8"), recipe=recipe)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_computes_and_learns_as_on_the_decoded_model(
    family, kind, checkpoints, tmp_path
):
    source, packed = checkpoints(family)
    ours = lora(nvfp4kit.load(packed, "cpu"), **KINDS[kind])
    ours.save_pretrained(tmp_path / "adapter")
    twin = tiny_models.decoded_twin(source, packed, tmp_path / "twin")
    twin = peft.PeftModel.from_pretrained(twin, tmp_path / "adapter", is_trainable=True).eval()
    again = peft.PeftModel.from_pretrained(nvfp4kit.load(packed, "cpu"), tmp_path / "adapter")

    assert torch.equal(again(IDS).logits, ours(IDS).logits)
    gradients = []
    for model in (ours, twin):
        model(IDS, labels=IDS).loss.backward()
        gradients.append({k: x.grad for k, x in model.named_parameters() if x.requires_grad})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("safe", [False, True])
@torch.no_grad()
def test_a_merged_adapter_stays_packed(kind, safe, mixed, device):
    model = nvfp4kit.load(mixed, device)
    ids = IDS.to(device)
    size, untuned = resident(model), model(ids).logits
    tuned = lora(model, lora_alpha=16, **KINDS[kind])
    wanted = tuned(ids).logits

    merged = tuned.merge_and_unload(safe_merge=safe)

    assert (merged(ids).logits - wanted).norm() < (untuned - wanted).norm() / 2
    assert resident(merged) == size


@pytest.mark.parametrize("name", ["up_proj", "down_proj"], ids=["nvfp4", "fp8"])
@torch.no_grad()
def test_merging_keeps_a_change_far_below_a_step_of_the_grid(name, checkpoints, tmp_path):
    recipe = nvfp4kit.Recipe(pin={"*down_proj": "fp8"})
    source = tiny_models.save(tiny_models.build(hidden_size=256, intermediate_size=512), tmp_path)
    model = nvfp4kit.load(tiny_models.convert(source, tmp_path / "packed", recipe=recipe), "cpu")
    tuned = lora(model, target_modules=[name], lora_alpha=0.1)
    layer = model.model.layers[0].mlp.get_submodule(name)
    before, change = layer.base_layer.weight.dequantize(), layer.get_delta_weight("default")
    assert change.norm() < 0.01 * before.norm()

    tuned.merge_and_unload()

    moved = layer.base_layer.weight.dequantize() - before
    assert 0.8 < (moved * change).sum() / change.square().sum() < 1.2
    assert moved.norm() < 0.05 * before.norm()


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_unmerging_restores_every_bit(kind, mixed):
    tuned = lora(nvfp4kit.load(mixed, "cpu"), **KINDS[kind])
    before = state(tuned)
    tuned.merge_adapter()
    assert any(not torch.equal(x, before[key]) for key, x in state(tuned).items())
    tuned.unmerge_adapter()
    torch.testing.assert_close(state(tuned), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@torch.no_grad()
def test_all_linear_reaches_the_experts(family, checkpoints, tmp_path):
    model = nvfp4kit.load(checkpoints(family)[1], "cpu")
    untuned = model(IDS).logits
    tuned = lora(model)
    wanted = tuned(IDS).logits
    assert any("experts" in name for name, x in tuned.named_parameters() if x.requires_grad)
    tuned.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(nvfp4kit.load(checkpoints(family)[1], "cpu"), tmp_path)
    assert torch.equal(again(IDS).logits, wanted)
    merged = again.merge_and_unload()(IDS).logits
    assert relative_error(merged, wanted) < relative_error(untuned, wanted) / 2


def test_a_weight_is_both_a_tensor_and_a_packed_one():
    layer, x = NVFP4Linear.from_linear(torch.nn.Linear(64, 32, False)), torch.randn(3, 64)
    weight, dense = layer.weight, layer.packed_weight().dequantize()

    assert isinstance(weight, torch.Tensor) and isinstance(weight, NVFP4Tensor)
    assert (weight.shape, weight.nbytes) == ((32, 64), 32 * 64 * 9 // 16 + 4)
    assert torch.equal(weight.T[3], dense[:, 3]) and torch.equal(weight * 2, dense * 2)
    assert torch.equal(nvfp4kit.kernels.nvfp4_matmul(x, weight), layer(x))
    assert torch.equal(NVFP4Linear(weight)(x), layer(x))
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert torch.equal(other.packed, weight.packed)
    assert layer.half().weight.dtype == torch.float16


@pytest.mark.parametrize("write", [
    "w.mul_(2)", "w.data.zero_()", "w.data += 1", "w[0] = 1", "w.data = torch.ones(32, 64)",
    "torch.nn.init.normal_(w)", "torch.mul(w, 2, out=w)", "w.requires_grad_()",
    "layer.weight = torch.ones(32, 64)",
])  # fmt: skip
def test_other_writes_to_a_weight_are_refused(write):
    layer = NVFP4Linear.from_linear(torch.nn.Linear(64, 32))
    with pytest.raises(NVFP4KitError, match="update_weights"):
        exec(write, {"torch": torch, "layer": layer, "w": layer.weight})


@torch.no_grad()
def test_siblings_are_saved_with_one_scale_after_one_has_outgrown_it(packed, tmp_path):
    tuned = lora(nvfp4kit.load(packed, "cpu"), target_modules=["q_proj"], lora_alpha=800)
    merged = tuned.merge_and_unload()
    attention, wanted = merged.model.layers[0].self_attn, merged(IDS).logits
    assert attention.q_proj.global_scale < attention.k_proj.global_scale

    merged.save_pretrained(tmp_path / "saved")

    assert not nvfp4kit.inspect(tmp_path / "saved", check=True).problems
    torch.testing.assert_close(nvfp4kit.load(tmp_path / "saved", "cpu")(IDS).logits, wanted)


@pytest.mark.parametrize("variant", ["plain", "autocast", "dropout", "checkpointing"])
def test_the_fused_layer_has_pefts_bits_and_gradients(variant, mixed, device, dtype):
    model = nvfp4kit.load(mixed, device, dtype)
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    tuned = lora(model, lora_dropout=0.3 * (variant == "dropout")).train()
    learned, ids = [x for x in tuned.parameters() if x.requires_grad], IDS.to(device)

    def run():
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16, variant == "autocast"):
            output = tuned(ids, labels=ids, use_cache=False)
        gradients = torch.autograd.grad(output.loss, learned)
        return output.logits, torch.cat([x.flatten() for x in gradients])

    with mock.patch("nvfp4kit.kernels.lora.add_lora", wraps=add_lora) as fused:
        logits, gradients = run()
        assert fused.call_count >= 14
        fused.reset_mock()
        for layer in tuned.modules():  # A hook leaves the layer to PEFT's own code.
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.lora_A.default.register_forward_hook(lambda *_: None)
        wanted = run()
        assert not fused.called
    assert torch.equal(logits, wanted[0])
    is_wide = dtype == torch.float32 and variant != "autocast"
    assert relative_error(gradients, wanted[1]) < (1e-5 if is_wide else 0.02)


def test_an_optimizers_step_reaches_generate_without_a_new_trace(packed, device):
    tuned = lora(nvfp4kit.load(packed, device))
    ids, options = torch.arange(3, 90, device=device)[None], {"reuse_cache": True}
    generate = partial(nvfp4kit.generate, tuned, ids[0].tolist(), max_new_tokens=1, **options)
    before, program = generate(return_logits=True).logits, program_of(tuned)

    tuned(ids, labels=ids).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=0.1).step()

    after = generate(return_logits=True).logits
    assert torch.equal(after[0], tuned(ids).logits[0, -1]) and not torch.equal(after, before)
    assert program is not None and program_of(tuned) is program
