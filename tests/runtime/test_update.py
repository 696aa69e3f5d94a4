import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import nvfp4kit
import tiny_models
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.formats.awq import AWQTensor
from nvfp4kit.generation.program import program_of
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.models.rounding import nearest
from nvfp4kit.runtime.linear import AWQLinear
from support import needs_gpu, relative_error

PROMPT = list(range(3, 80))
MIXED = Recipe(pack_head=True, pin={"*o_proj": "fp8", "*.1.mlp.*": "fp8"})
Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


@pytest.fixture(autouse=True)
def without_the_invariance_probe():
    with no_invariance_warning():
        yield


def logits(model):
    options = {"max_new_tokens": 5, "stop_tokens": (), "return_logits": True, "reuse_cache": True}
    return nvfp4kit.generate(model, PROMPT, **options).logits


def packed_copy(model, recipe="fast"):
    return nvfp4kit.quantize_model(copy.deepcopy(model), recipe)


def state(model):
    return {key: x.flatten().view(torch.uint8).clone() for key, x in model.state_dict().items()}


def assert_same(ours, wanted):
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)


@torch.no_grad()
def trained(model):
    """Far enough that tensor scales change, by different factors."""
    for index, weight in enumerate(model.parameters()):
        weight.add_(torch.randn_like(weight) * 0.03 * (1 + index % 4))
    return model


def through_one_buffer(model):
    buffer = model.get_input_embeddings().weight.new_empty(1 << 18).detach()
    for name, weight in model.named_parameters():
        yield name, buffer[: weight.numel()].view_as(weight).copy_(weight.detach())


@pytest.mark.parametrize(("family", "recipe"), [
    ("llama", "fast"), ("gemma", MIXED), ("gpt2", "fast"), ("qwen3_moe", "fast"),
    ("gpt_oss", "fast"), ("llama4_text", "fast"), ("qwen3_5_text", "fast"),
])  # fmt: skip
def test_an_update_is_a_fresh_quantization_that_keeps_the_program(family, recipe, device):
    changes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 96}
    changes = changes if family in ("gpt_oss", "llama4_text") else {}
    if family == "qwen3_5_text":
        changes = {"layer_types": ["linear_attention", "full_attention"]}
        changes |= {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
        changes |= {f"linear_{x}_head_dim": 16 for x in ("key", "value")}
    trainer = tiny_models.build(family, dtype=torch.bfloat16, **changes).to(device)
    sampler = packed_copy(trainer, recipe)
    before, program = logits(sampler), program_of(sampler)
    addresses = [x.data_ptr() for x in (*sampler.parameters(), *sampler.buffers())]

    nvfp4kit.update_weights(sampler, through_one_buffer(trained(trainer)))

    fresh = packed_copy(trainer, recipe)
    assert torch.equal(logits(sampler), logits(fresh)) and not torch.equal(logits(fresh), before)
    assert program is not None and program_of(sampler) is program
    assert addresses == [x.data_ptr() for x in (*sampler.parameters(), *sampler.buffers())]
    assert_same(state(sampler), state(fresh))


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_a_checkpoints_own_keys_serve_too(layout, checkpoints, tmp_path):
    trainer = trained(tiny_models.build("mixtral"))
    stored = tiny_models.stored_tensors(tiny_models.save(trainer, tmp_path / "new"))
    old = tiny_models.convert(checkpoints("mixtral")[0], tmp_path / "old", layout=layout)
    sampler, fresh = nvfp4kit.load(old, "cpu"), packed_copy(trainer)
    nvfp4kit.update_weights(sampler, stored)
    assert_same(state(sampler), state(fresh))
    assert torch.equal(
        sampler.get_submodule(Q[:-7]).weight.dequantize(),
        fresh.get_submodule(Q[:-7]).weight.dequantize(),
    )


@pytest.fixture(scope="module")
def pair():
    trainer = tiny_models.build()
    return trainer, packed_copy(trainer)


@settings(max_examples=10)
@given(factor=st.floats(0.05, 50), scale=st.floats(0.6, 1.9))
def test_one_sibling_leaves_the_others_values_and_shares_their_scale(pair, factor, scale):
    """`scale` stands for other tools' tensor scales, which are no powers of two."""
    trainer, sampler = pair
    nvfp4kit.update_weights(sampler, trainer.state_dict())
    q, k, v = (sampler.model.layers[0].self_attn.get_submodule(f"{x}_proj") for x in "qkv")
    for layer in (q, k, v):
        layer.global_scale.mul_(scale)
    new, kept = trainer.get_parameter(Q) * factor, k.weight.dequantize()

    nvfp4kit.update_weights(sampler, [(f"module._orig_mod.{Q}", new)])

    assert q.global_scale == k.global_scale == v.global_scale
    assert relative_error(q.weight.dequantize(), new) < 0.1
    assert relative_error(k.weight.dequantize(), kept) < 1e-6


def failing():
    raise OSError("the connection dropped")
    yield


@pytest.mark.parametrize(("last", "reason"), [
    ([("model.norm.wieght", torch.ones(64))], "no weight named model.norm.wieght"),
    ([("model.norm.weight", torch.ones(63))], r"shape \[63\], not \[64\]"),
    ([("model.norm.weight", torch.full((64,), torch.nan))], "norm.weight holds NaN"),
    ([("model.norm.weight", torch.full((64,), 1e300, dtype=torch.float64))], "too large"),
    ([(K, torch.full((32, 64), torch.inf))], "k_proj.weight holds NaN or infinite"),
    ([(K, torch.ones(32, 64, dtype=torch.int8))], "not a dense float"),
    ([(K, torch.ones(32, 64, device="meta"))], "meta"),
    ([(Q, torch.ones(64, 64))], "given twice"),
    ([torch.ones(2)], "pairs"),
    (failing(), "connection"),
])  # fmt: skip
def test_an_error_changes_nothing(last, reason, pair):
    trainer, sampler = pair
    before = state(sampler)

    def tensors():
        for name, x in trainer.named_parameters():
            if name not in (K, "model.norm.weight"):
                yield name, x + 1
        yield from last

    with pytest.raises((NVFP4KitError, OSError), match=reason):
        nvfp4kit.update_weights(sampler, tensors())
    assert_same(state(sampler), before)


def test_a_smoothed_model_takes_all_weights_or_none(short):
    trainer = transformers.AutoModelForCausalLM.from_pretrained(short())
    recipe = Recipe(method="gptq", smooth=True, calibration="bundled", calibration_rows=1, bits=4.5)
    sampler = packed_copy(trainer, recipe)
    with pytest.raises(NVFP4KitError, match="was smoothed"):
        nvfp4kit.update_weights(sampler, {Q: trainer.get_parameter(Q)})
    nvfp4kit.update_weights(sampler, trainer.named_parameters())
    assert_same(state(sampler), state(packed_copy(trainer)))


def test_a_layer_keeps_its_awq_factors():
    w, factors = torch.randn(32, 64), torch.rand(64) + 0.5
    parts = nvfp4kit.quantize_tensor(w).parts() | {"pre_quant_scale": factors.clone()}
    model = torch.nn.Sequential(AWQLinear(AWQTensor.from_parts(parts)))
    nvfp4kit.update_weights(model, {"0.weight": 9 * w})
    assert torch.equal(model[0].pre_quant_scale, factors)
    assert relative_error(model(torch.eye(64)).T, 9 * w) < 0.12


@needs_gpu
@pytest.mark.parametrize("shape", [(1, 16), (37, 48), (64, 1040)])
def test_the_tiles_of_any_shape_are_those_of_a_checkpoint(shape):
    w = torch.randn(shape, device="cuda")
    wanted = nvfp4kit.quantize_tensor(w)
    assert_same(vars(nearest(wanted, w, w.abs().max().item())), vars(wanted))
