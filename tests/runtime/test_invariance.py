"""A token's logits keep their bits, through plain `model(...)` and `model.generate` calls."""

import warnings

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit.generation.program import Program
from nvfp4kit.invariance.model import InvarianceWarning
from support import needs_gpu
from tiny_models import FAMILIES, WIDE, build, convert, save

pytestmark = pytest.mark.filterwarnings("error::nvfp4kit.invariance.model.InvarianceWarning")


def failures(model, **options):
    checks = nvfp4kit.verify(model, **options).checks
    return {check.name: check.first_difference for check in checks if not check.passed}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_invariant(family, dtype, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family, wide=True)[1], device, dtype)
    assert failures(model, tokens=19) == {}


def test_fp16_and_other_thread_counts_are_invariant(checkpoints, device):
    model, ids = (
        nvfp4kit.load(checkpoints("gemma2", wide=True)[1], device, "float16"),
        torch.arange(99)[None],
    )
    assert failures(model, tokens=19) == {}
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(model(ids.to(device)).logits)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@needs_gpu
def test_sequences_that_span_several_segments_of_keys_are_invariant(tmp_path):
    source = save(build("mistral", sliding_window=600, head_dim=128), tmp_path / "source")
    assert (
        failures(nvfp4kit.load(convert(source, tmp_path / "out"), "cuda", "bfloat16"), tokens=700)
        == {}
    )


def test_the_real_model_is_invariant(smollm, device):
    assert failures(smollm[1], device=device, tokens=20) == {}


def test_plain_transformers_fails_these_checks(checkpoints, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints("llama", wide=True)[0])
    assert {"left padding", "token by token"} <= failures(model.to(device), tokens=19).keys()


def test_the_first_module_that_differs_is_named(packed):
    model = nvfp4kit.load(packed, "cpu")
    layer = model.get_submodule("model.layers.1.mlp.up_proj")
    layer.register_forward_hook(lambda _, args, y: y * (1 + 1e-6 * len(y)))
    found = failures(model)
    assert found["first in a batch of 2"] == "model.layers.1.mlp.up_proj"
    assert "token by token" not in found


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_generate_is_invariant(side, cache, checkpoints, device):
    """With right padding, the padding ends up between the prompt and the new tokens."""
    model = nvfp4kit.load(checkpoints("llama", wide=True)[1], device, "bfloat16")
    ids = torch.randint(1, 256, (2, 30)).to(device)
    mask = torch.ones_like(ids)
    real = slice(7, None) if side == "left" else slice(None, -7)
    mask[0], mask[0, real] = 0, 1
    if side == "right":  # One more real token, so that the prompt's last logits are its own.
        mask[0, -1] = 1
    options = {
        "max_new_tokens": 4,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    alone = model.generate(ids[:1, mask[0].bool()], **options)
    together = model.generate(
        ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options
    )
    assert torch.equal(torch.stack(together.logits)[:, 0], torch.stack(alone.logits)[:, 0])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_loaded_model_compiles_as_one_graph(family, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family)[1], device)
    ids = torch.arange(24, device=device).view(2, 12)
    inputs = {"attention_mask": (ids > 2).long(), "use_cache": False}
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(ids, **inputs).logits, model(ids, **inputs).logits)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "mish"}, r"model.layers.\*.mlp.act_fn \(MishActivation\)"),
    ],
)
def test_a_layer_outside_the_guarantee_is_named_at_load(changes, named, tmp_path):
    packed = convert(save(build(**changes), tmp_path / "source"), tmp_path / "out")
    with pytest.warns(InvarianceWarning, match=named):
        nvfp4kit.load(packed, "cpu")


def test_verify_checks_the_path_that_generate_takes(packed, monkeypatch):
    logits = Program.__call__
    monkeypatch.setattr(Program, "_check_against", lambda *_: None)
    monkeypatch.setattr(Program, "__call__", lambda *args: logits(*args) * (1 + 1e-6))
    assert failures(packed, device="cpu", tokens=8) == {
        "generate": "the logits of new token 1",
        "generate in a batch of 3": "the logits of new token 1",
        "model.generate in a batch of 3": "the logits of new token 2",
    }


class PlainNorm(torch.nn.Module):
    eps = 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


def add_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, config).eval()


def add_layers(model):
    mlp = model.model.layers[1].mlp
    added = torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.LayerNorm(1024), PlainNorm()
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj, *added).to(model.device)
    return model


def resize(model):
    model.resize_token_embeddings(300, mean_resizing=False)
    return model


@pytest.mark.parametrize("change", [add_lora, add_layers, resize])
def test_layers_that_are_added_after_load_are_invariant(change, checkpoints, device):
    model = nvfp4kit.load(checkpoints("llama", wide=True)[1], device)
    model(torch.tensor([[1, 2]], device=device))
    assert failures(change(model), tokens=5) == {}


def test_an_added_layer_outside_the_guarantee_is_named(packed):
    model = nvfp4kit.load(packed, "cpu")
    model.model.layers[0].mlp.act_fn = torch.nn.Mish()
    with pytest.warns(InvarianceWarning, match=r"LlamaMLP.act_fn \(Mish\)"):
        model(torch.tensor([[1, 2]]))


def test_experts_that_are_left_dense_are_invariant(checkpoints, device, tmp_path):
    source, recipe = checkpoints("qwen3_moe", wide=True)[0], nvfp4kit.Recipe(skip=["*.0.mlp.*"])
    model = nvfp4kit.load(convert(source, tmp_path / "out", recipe=recipe), device)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(1, 1024, device=device)
    routing = torch.tensor([[3, 0]], device=device), torch.tensor([[0.7, 0.3]], device=device)
    assert not isinstance(experts, nvfp4kit.NVFP4Experts)
    own = type(experts).forward.__wrapped__(experts, x, *routing)
    torch.testing.assert_close(experts(x, *routing), own, atol=1e-4, rtol=1e-4)
    assert failures(model, tokens=5) == {}


def test_a_block_that_calls_torch_itself_is_invariant(device, tmp_path):
    """Qwen2-MoE gates its shared expert with `sigmoid`, and has a router of its own kind."""
    sizes = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    source = save(build("qwen2_moe", WIDE, **sizes), tmp_path / "source")
    assert failures(convert(source, tmp_path / "out"), device=device, tokens=19) == {}


def test_left_padding_does_not_matter_to_a_vision_language_model(device, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=build("gemma3_text").config.to_dict(),
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    source = save(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "source")
    with warnings.catch_warnings(action="ignore"):  # about the tower's convolution
        assert failures(convert(source, tmp_path / "out"), device=device, tokens=19) == {}


@pytest.mark.parametrize("place", ["mlp.gate", "mlp.experts", "self_attn.o_proj"])
def test_ctrl_c_leaves_no_mode_switched_on(place, checkpoints):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nvfp4kit.load(checkpoints("deepseek_v3")[1], "cpu")
    hook = model.model.layers[1].get_submodule(place).register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        nvfp4kit.generate(model, [1, 2, 3])
    assert torch._C._len_torch_function_stack() == 0 and torch.is_grad_enabled()
    assert failures(model, tokens=5) == {}
