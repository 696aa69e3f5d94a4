"""Each kind of MoE block, in each format, beside transformers' own code on the decoded weights."""

import functools

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import Recipe
from nvfp4kit.generation.program import program_of
from nvfp4kit.kernels.moe import NO_GATE, Gate
from nvfp4kit.models.experts import form_of
from nvfp4kit.runtime.moe import _fused_gate
from nvfp4kit.runtime.routers import fused_router
from tiny_models import build, convert, edit_tensors, save, stored_tensors

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
IDS = torch.arange(40, 80).view(2, 20)
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
KINDS = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.5},
    "llama4_text": {
        "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 32,
        "attn_temperature_tuning": False, "no_rope_layers": [1, 1],
        "layer_types": ["full_attention"] * 2,
    },
    "nemotron_h": ROUTED | {
        "layers_block_type": ["attention", "moe"], "moe_latent_size": 32, "n_group": 4,
        "topk_group": 2, "moe_shared_expert_intermediate_size": 80, "routed_scaling_factor": 2.5,
    },
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 48,
        "hidden_size_per_layer_input": 0, "global_head_dim": 16,
    },
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 3},
}  # fmt: skip
RECIPES = {
    "nvfp4": Recipe(),
    "dense": Recipe(skip=["experts"]),
    "w4a4 and fp8": Recipe(activations=True, pin={"1.*experts": "fp8"}, calibration_rows=2),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @functools.cache
    def make(family):
        model = build(family, max_position_embeddings=64, **KINDS[family])
        for name, tensor in model.state_dict().items():
            if "expert" in name or "router" in name or "bias" in name:
                tensor.normal_(0, 0.1)
        return save(model, tmp_path_factory.mktemp(family) / "source")

    return make


def plain(folder):
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not (notes["missing_keys"] or notes["unexpected_keys"])
    return model


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_it_matches_transformers_and_replays_with_the_same_bits(
    family, recipe, sources, device, tmp_path
):
    with torch.enable_grad():
        packed = convert(sources(family), tmp_path / "packed", recipe=RECIPES[recipe])
    twin = plain(nvfp4kit.convert(packed, tmp_path / "dense", layout="dense"))
    for found, source in zip(twin.parameters(), plain(sources(family)).parameters(), strict=True):
        assert (found - source).norm() < 0.15 * source.norm()
    wanted = twin(IDS).logits
    model = nvfp4kit.load(packed, device, quantize_activations=False)
    torch.testing.assert_close(model(IDS.to(device)).logits.cpu(), wanted, atol=1e-4, rtol=1e-3)

    model = nvfp4kit.load(packed, device, "bfloat16")
    blocks = [x for x in model.modules() if isinstance(x, nvfp4kit.NVFP4Experts)]
    assert all(x.is_grouped() for x in blocks) and bool(blocks) == (recipe != "dense")
    assert program_of(model)
    prompts = [[1, 2, 3], list(range(5, 25))]
    written = nvfp4kit.generate(
        model, prompts, max_new_tokens=4, return_logits=True, stop_tokens=()
    )
    for prompt, completion in zip(prompts, written, strict=True):
        ids = torch.tensor([prompt + completion.tokens[:-1]], device=device)
        assert torch.equal(model(ids).logits[0, len(prompt) - 1 :], completion.logits)


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_it_saves_and_runs_one_by_one_too(family, sources, tmp_path):
    packed = convert(sources(family), tmp_path / "packed")
    model = nvfp4kit.load(packed, "cpu")
    wanted = model(IDS).logits
    model.save_pretrained(tmp_path / "saved")
    assert stored_tensors(tmp_path / "saved").keys() == stored_tensors(packed).keys()
    assert torch.equal(nvfp4kit.load(tmp_path / "saved", "cpu")(IDS).logits, wanted)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        torch.testing.assert_close(model(IDS).logits, wanted)


@torch.no_grad()
def test_biases_may_be_stored_with_each_expert(sources, tmp_path):
    def split(tensors):
        for key in [key for key in tensors if key.endswith("_proj_bias")]:
            block, _, stack = key.rpartition(".")
            for number, bias in enumerate(tensors.pop(key)):
                own = {"gate": bias[::2], "up": bias[1::2]} if "gate" in stack else {"down": bias}
                tensors |= {f"{block}.{number}.{x}_proj.bias": b.clone() for x, b in own.items()}

    packed = convert(sources("gpt_oss"), tmp_path / "packed")
    wanted = nvfp4kit.load(packed, "cpu")(IDS).logits
    edit_tensors(packed, split)
    assert torch.equal(nvfp4kit.load(packed, "cpu")(IDS).logits, wanted)
    dense = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    torch.testing.assert_close(plain(dense)(IDS).logits, wanted, atol=1e-4, rtol=1e-3)


def test_the_gate_is_learned_and_follows_a_change(sources, tmp_path):
    model = nvfp4kit.load(convert(sources("gpt_oss"), tmp_path / "packed"), "cpu")
    experts = model.model.layers[0].mlp.experts
    assert _fused_gate(experts, form_of(experts)) == Gate("silu", True, experts.limit, 1.702, 1.0)
    experts.limit = 0.25
    assert _fused_gate(experts, form_of(experts)).limit == 0.25
    experts.act_fn = torch.nn.Mish()
    assert _fused_gate(experts, form_of(experts)) == NO_GATE


@pytest.mark.parametrize(
    ("family", "name", "is_known"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", True),
        ("gpt_oss", "GptOssTopKRouter", True),
        ("mixtral", "MixtralTopKRouter", True),
        ("deepseek_v3", "DeepseekV3TopkRouter", True),
        ("nemotron_h", "NemotronHTopkRouter", True),
        ("deepseek_v4", "DeepseekV4TopKRouter", True),
        ("minimax_m2", "MiniMaxM2TopKRouter", True),
        ("lfm2_moe", "Lfm2MoeTopKRouter", False),  # It adds 1e-6 to the sum of the weights.
        ("phimoe", "PhimoeTopKRouter", False),
    ],
)
@torch.no_grad()
def test_a_router_is_fused_only_if_that_gives_its_own_result(family, name, is_known):
    config = transformers.AutoConfig.for_model(family, hidden_size=64)
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    router = getattr(module, name)(config).eval()
    for tensor in router.state_dict().values():
        tensor.normal_(0, 0.1)
    fused = fused_router(router)
    assert (fused is not None) == is_known
    if is_known:
        given = [torch.randn(50, 64)] + [torch.randn(256) / 9] * (family == "minimax_m2")
        found, wanted = (
            (logits, torch.zeros_like(logits).scatter(1, choices, weights))
            for logits, weights, choices in (fused(router, *given), router(*given))
        )
        torch.testing.assert_close(found, wanted)
