"""A program is the model's own forward pass, in fewer launches, or the model runs without one."""

import gc
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers.masking_utils import blockwise_overlay, causal_mask_function, or_masks

import nvfp4kit
from nvfp4kit import generate
from nvfp4kit.bench.loads import with_fp8, with_lora
from nvfp4kit.generation import tracing
from nvfp4kit.generation.attention import kind_of_mask
from nvfp4kit.generation.program import Program, program_of
from tiny_models import SMALL, build, convert, save

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
PROMPTS = [list(range(3, 3 + length)) for length in (1, 40, 7)]
OPTIONS = {"max_new_tokens": 7, "temperature": 1.0, "stop_tokens": (), "return_logits": True}


@pytest.fixture
def load(tmp_path_factory, device):
    def make(family, dtype="bfloat16", **changes):
        folder = tmp_path_factory.mktemp(family)
        source = save(build(family, SMALL, pad_token_id=0, **changes), folder / "source")
        return nvfp4kit.load(convert(source, folder / "packed", recipe="fast"), device, dtype)

    return make


@torch.no_grad()
def assert_generates_like_forward(model, prompts=PROMPTS, **options):
    for prompt, done in zip(prompts, generate(model, prompts, **OPTIONS | options), strict=True):
        ids = torch.tensor([prompt + done.tokens[:-1]], device=model.device)
        assert torch.equal(done.logits, model(ids).logits[0, len(prompt) - 1 :])


@torch.no_grad()
def calls(model):
    """How often the program calls each function that is not a view."""
    with mock.patch.object(tracing, "to_function", side_effect=tracing.to_function) as spy:
        Program(model)
    nodes = spy.call_args.args[0].graph.nodes
    found = Counter(n.target.__name__.strip("_") for n in nodes if n.op == "call_function")
    return {
        k: v for k, v in found.items() if k not in ("reshape", "slice.Tensor", "getitem", "mul")
    }


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("gemma3_text", {}), ("olmo2", {}), ("glm4", {}),
     ("phi3", {"partial_rotary_factor": 0.75}),
     ("gemma4_text", {"global_head_dim": 32, "hidden_size_per_layer_input": 0})],
)  # fmt: skip
def test_blocks_are_fused_by_pattern(family, changes, load):
    deep = {"num_hidden_layers": 4} if family != "gemma3_text" else {}
    model = load(family, **changes, **deep)
    found, layers = calls(model), model.config.num_hidden_layers
    assert found["attend"] == found["glu"] == layers
    assert found["quantized_matmul"] == 3 * layers
    assert "neg.default" not in found
    assert found.get("add.Tensor", 0) <= 1
    assert_generates_like_forward(model)


@pytest.mark.parametrize("family", ["phi", "granite", "cohere", "starcoder2", "deepseek_v3"])
def test_blocks_of_other_kinds_are_replayed_with_their_own_ops(family, load):
    model = load(family)
    assert_generates_like_forward(model)
    with torch.no_grad():
        assert program_of(model)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_lora_and_fp8_layers_keep_their_siblings_joined(load):
    pytest.importorskip("peft")
    for variant, adapters in ((with_lora, 6), (with_fp8, 0)):
        model = variant(load("llama"))
        found = calls(model)
        assert (found["quantized_matmul"], found.get("add_lora", 0)) == (2 * 3, adapters)
        assert_generates_like_forward(model)


def test_attention_temperature_follows_a_tokens_position(load):
    """Llama 4's attention temperature is 1 up to `floor_scale`."""
    changes = {"no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 96}
    assert_generates_like_forward(load("llama4_text", floor_scale=8, **changes))


@pytest.mark.parametrize("family", ["lfm2_moe", "phimoe"])
def test_experts_with_a_plain_activation_or_a_linear_router_generate(family, load):
    lfm2 = {"layer_types": ["full_attention"] * 2, "num_dense_layers": 1, "num_experts": 4}
    changes = {"lfm2_moe": lfm2 | {"moe_intermediate_size": 32}, "phimoe": {"num_local_experts": 4}}
    assert_generates_like_forward(load(family, **changes[family]))


def test_transformers_loop_takes_heads_that_differ_by_layer(load):
    model = load("gemma4_text", global_head_dim=32, hidden_size_per_layer_input=0)
    model.register_forward_hook(lambda *_: None)
    assert_generates_like_forward(model)


def test_a_fast_step_reads_no_key_that_the_cache_has_dropped(load):
    model = load("llama")
    ids = torch.tensor([PROMPTS[1]], device=model.device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    model.config.sliding_window = 8  # The cache reads it, and Llama's mask does not.
    fast = model.generate(ids, **options).logits
    del model.forward
    assert torch.equal(torch.stack(fast), torch.stack(model.generate(ids, **options).logits))


def test_a_mask_may_look_up_image_blocks_that_text_has_none_of():
    def work():
        sees = or_masks(causal_mask_function, blockwise_overlay(torch.full((1, 13), -1)))
        windows.append(kind_of_mask(sees, 2048, "cpu").window)

    windows = []
    tracing.record(work, [], [13])
    assert windows == [None]


def test_a_draft_model_may_have_fewer_tokens(load):
    draft = load("llama", vocab_size=260)
    assert_generates_like_forward(load("llama"), [[274] * 3], draft=draft, repetition_penalty=1.3)


def test_a_model_that_its_own_hook_holds_is_freed(load):
    model = load("llama")
    model.register_forward_hook(lambda *_, held=model: None)
    generate(model, PROMPTS[0], max_new_tokens=2)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_branch_on_positions_limits_the_programs_reach(load):
    rope = {
        "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 8, "long_factor": [4.0] * 8,
    }  # fmt: skip
    model = load("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    assert_generates_like_forward(model)
    with torch.no_grad():
        assert program_of(model).reach == 32
    crossing = list(range(28))
    together = generate(model, [crossing, PROMPTS[1]], **OPTIONS)
    assert torch.equal(together[0].logits, generate(model, crossing, **OPTIONS).logits)


def test_a_model_that_mixes_tokens_outside_attention_has_no_program(load):
    model = load("llama")
    mixer = torch.nn.Sequential(model.model.norm, torch.nn.Softmax(dim=1)).eval()
    model.model.norm = mixer
    with torch.no_grad(), pytest.raises(tracing.Untraceable, match="logits differ"):
        Program(model)
    # It would read padding too, so transformers' loop gives it none.
    together = generate(model, PROMPTS, **OPTIONS)
    assert torch.equal(together[2].logits, generate(model, PROMPTS[2], **OPTIONS).logits)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_model_in_training_mode_has_a_program_unless_it_is_random(dropout, load):
    model = load("phi3", resid_pdrop=dropout).train()
    model.gradient_checkpointing_enable()
    assert (program_of(model) is None) == bool(dropout)
    if not dropout:
        assert_generates_like_forward(model)


def test_a_hook_sees_every_step(load):
    model, seen = load("llama"), []
    generate(model, PROMPTS[2], **OPTIONS)
    model.model.layers[0].register_forward_hook(lambda _, x, __: seen.append(x[0].shape[1]))
    generate(model, PROMPTS[2], **OPTIONS)
    assert seen == [7, 1, 1, 1, 1, 1, 1]


def test_a_patched_forward_may_read_anything(load, monkeypatch):
    model, strength = load("llama"), [1.0]
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda _, x: x * strength[0])
    assert_generates_like_forward(model)
    strength[0] = 5.0
    assert_generates_like_forward(model)
