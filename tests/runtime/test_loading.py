import copy
import gc
import json
import shutil
import weakref

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError, NVFP4Linear
from nvfp4kit.checkpoint.layers import read_layer
from nvfp4kit.loading import building
from nvfp4kit.models.source import Source
from support import needs_gpu
from tiny_models import FAMILIES, byte_tokenizer, decoded_twin, edit_tensors, stored_tensors

IDS = torch.arange(40, 100).view(2, 30)
LAYER = "model.layers.1.mlp.up_proj"


def held_bytes(model):
    """Every tensor that a module keeps, registered or not, counted once."""
    kept = [
        t
        for m in model.modules()
        for t in (*m._parameters.values(), *m._buffers.values(), *vars(m).values())
    ]
    storages = [t.untyped_storage() for t in kept if isinstance(t, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_plain_transformers_on_the_decoded_weights(family, checkpoints, tmp_path):
    source, packed = checkpoints(family)
    model, twin = nvfp4kit.load(packed, "cpu"), decoded_twin(source, packed, tmp_path)
    assert type(model) is type(twin)
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, atol=2e-5, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2", "mixtral"])
def test_the_gpu_agrees_with_the_cpu(family, checkpoints):
    model = nvfp4kit.load(checkpoints(family)[1], "cpu").requires_grad_(False)
    wanted = model(IDS).logits
    torch.testing.assert_close(model.cuda()(IDS.cuda()).logits.cpu(), wanted, atol=5e-5, rtol=1e-4)


def test_weights_stay_packed_and_in_one_copy(packed, device):
    model = nvfp4kit.load(packed, device)
    on_disk, before = sum(t.nbytes for t in stored_tensors(packed).values()), held_bytes(model)
    wanted = model.get_submodule(LAYER).weight.dequantize().cpu()
    model(IDS.to(device))
    nvfp4kit.generate(model, "abc", max_new_tokens=3)
    assert before == held_bytes(model) < on_disk + 200
    for changed in (
        model.to(torch.float16),
        model.bfloat16(),
        model.to("cpu", torch.float32),
        copy.deepcopy(model),
    ):
        assert torch.equal(changed.get_submodule(LAYER).weight.dequantize().cpu(), wanted)
    assert held_bytes(model) == before


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_save_pretrained_writes_the_same_checkpoint(family, checkpoints, tmp_path):
    packed = checkpoints(family)[1]
    model = nvfp4kit.load(packed, "cpu")
    model.save_pretrained(tmp_path)
    before, after = stored_tensors(packed), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    assert all(
        torch.equal(before[key].view(torch.uint8), after[key].view(torch.uint8)) for key in before
    )
    configs = [json.loads((folder / "config.json").read_text()) for folder in (packed, tmp_path)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    assert torch.equal(nvfp4kit.load(tmp_path, "cpu")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_weight_is_freed_as_soon_as_it_has_been_joined(family, checkpoints, monkeypatch):
    """Or loading would take twice the memory of the weights."""
    read, alive = [], []
    set_weight, join = NVFP4Linear.set_weight, building.join_siblings

    def note_read(layer, weight, *rest):
        read.append(weakref.ref(weight))
        set_weight(layer, weight, *rest)

    def note_alive(model):
        alive.extend(weight() is not None for weight in read)
        join(model)

    monkeypatch.setattr(NVFP4Linear, "set_weight", note_read)
    monkeypatch.setattr(building, "join_siblings", note_alive)
    nvfp4kit.load(checkpoints(family)[1], "cpu")
    assert set(alive) == {False}


def test_generate_and_pipeline_work(packed, device):
    model, tokenizer = nvfp4kit.load(packed, device), byte_tokenizer()
    ids = model.generate(
        **tokenizer("abc", return_tensors="pt").to(device), max_new_tokens=5, do_sample=False
    )
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=tokenizer, device=model.device
    )
    [found] = pipeline("abc", max_new_tokens=5, do_sample=False, return_tensors=True)
    assert found["generated_token_ids"] == ids[0].tolist()


def test_an_adapter_on_a_packed_model_gets_the_gradients_of_a_dense_one(source, packed, tmp_path):
    adapter, gradients = torch.nn.Linear(64, 96), []
    for model in (nvfp4kit.load(packed, "cpu"), decoded_twin(source, packed, tmp_path / "twin")):
        layer = model.get_submodule("model.layers.0.mlp.up_proj")
        layer.register_forward_hook(lambda _, args, y: y + adapter(args[0]))
        gradients.append(torch.autograd.grad(model.train()(IDS, labels=IDS).loss, adapter.weight))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def test_from_linear(device):
    layer, x = torch.nn.Linear(64, 24, device=device), torch.randn(3, 64, device=device)
    ours = NVFP4Linear.from_linear(layer)
    torch.testing.assert_close(ours(x), x @ ours.weight.dequantize().T + layer.bias)
    assert (ours(x) - layer(x)).norm() < 0.2 * layer(x).norm()
    with nvfp4kit.set_batch_invariant_mode():
        wanted = nvfp4kit.kernels.linear(x, ours.weight.dequantize())
        assert torch.equal(torch.nn.functional.linear(x, ours.weight), wanted)
    with pytest.raises(NVFP4KitError, match="layer must be"):
        NVFP4Linear.from_linear(layer.weight)
    other = NVFP4Linear.from_linear(torch.nn.Linear(64, 24, device=device))
    other.load_state_dict(ours.state_dict())
    assert torch.equal(other(x), ours(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_packed"):
        other.load_state_dict({"bias": layer.bias})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.weight_scale"), "has no weight_scale"),
        (lambda t: t.pop(f"{LAYER}.weight_packed"), "has no weight_packed"),
        (lambda t: t[f"{LAYER}.weight_global_scale"].zero_(), "above 0"),
        (lambda t: t.update({f"{LAYER}.svdquant_lora_a": torch.ones(64)}), "not supported"),
        (lambda t: t.update({f"{LAYER}.bias": torch.ones(96)}), "not supported"),
        (lambda t: t.update({f"{LAYER}.input_quantizer.gain": torch.ones(1)}), "not supported"),
        (lambda t: t[f"{LAYER}.weight_scale"].view(torch.uint8)[0].fill_(0x7F), "NaN or negative"),
        (
            lambda t: t.update({f"{LAYER}.weight_scale": t[f"{LAYER}.weight_scale"][:9].clone()}),
            "do not match",
        ),
        (
            lambda t: t.update({k: t[k][:9].clone() for k in t if k.startswith(LAYER)}),
            "config.json implies",
        ),
    ],
)
def test_a_damaged_layer_is_named(damage, message, packed):
    edit_tensors(packed, damage)
    with pytest.raises(NVFP4KitError, match=message) as caught:
        nvfp4kit.load(packed, "cpu")
    assert LAYER in str(caught.value)


def test_wrong_arguments_are_named(source, packed):
    with pytest.raises(NVFP4KitError, match="is not quantized"):
        nvfp4kit.load(source)
    with pytest.raises(NVFP4KitError, match="cannot use cuda:99"):
        nvfp4kit.load(packed, "cuda:99")
    with pytest.raises(NVFP4KitError, match="not 'int8'"):
        nvfp4kit.load(packed, dtype="int8")


def test_the_real_model_takes_under_125_mb_and_writes_english(smollm, device):
    model = nvfp4kit.load(smollm[1], device, torch.bfloat16)
    assert (
        "four, five"
        in nvfp4kit.generate(model, "Counting: one, two, three,", max_new_tokens=6).text
    )
    assert held_bytes(model) < 125e6


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_experts_that_are_read_together_are_those_read_singly(
    layout, checkpoints, device, tmp_path
):
    folder = nvfp4kit.convert(checkpoints("qwen3_moe")[1], tmp_path / "out", layout=layout)
    source, model = Source.open(folder), nvfp4kit.load(folder, device)
    for layer in source.contents.layers:
        wanted = read_layer(source.shards, layer, torch.device(device)).weight.dequantize()
        assert torch.equal(model.get_submodule(layer.name).weight.dequantize(), wanted)


@pytest.mark.parametrize("part", ["weight_global_scale", "weight_scale"])
def test_a_damaged_expert_is_named(part, checkpoints, tmp_path):
    name, folder = "model.layers.1.mlp.experts.2.up_proj", tmp_path / "out"
    shutil.copytree(checkpoints("qwen3_moe")[1], folder)
    edit_tensors(folder, lambda t: t[f"{name}.{part}"].fill_(torch.nan))
    with pytest.raises(NVFP4KitError, match=name):
        nvfp4kit.load(folder, "cpu")
    assert gc.isenabled()
