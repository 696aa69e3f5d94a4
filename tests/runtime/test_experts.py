import copy

import pytest
import torch

import nvfp4kit
from nvfp4kit import NVFP4KitError
from nvfp4kit.generation.program import program_of
from support import needs_gpu

IDS = torch.arange(40, 100).view(2, 30)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_mixture_decodes_fused_with_the_bits_of_a_forward_pass(family, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family, wide=device == "cuda")[1], device, "bfloat16")
    assert program_of(model)
    prompts = [[1, 2, 3], list(range(5, 45))]
    written = nvfp4kit.generate(
        model, prompts, max_new_tokens=5, return_logits=True, stop_tokens=()
    )
    for prompt, completion in zip(prompts, written, strict=True):
        ids = torch.tensor([prompt + completion.tokens[:-1]], device=device)
        assert torch.equal(model(ids).logits[0, len(prompt) - 1 :], completion.logits)
    assert len(model(ids, output_router_logits=True).router_logits) == 2


def test_a_hook_on_an_expert_is_not_passed_over_and_weights_stay_in_one_copy(checkpoints):
    model = copy.deepcopy(nvfp4kit.load(checkpoints("qwen3_moe")[1], "cpu")).half().float()
    before, text = model(IDS).logits, nvfp4kit.generate(model, "abc", max_new_tokens=8).tokens
    experts = model.model.layers[0].mlp.experts
    assert len({x.untyped_storage().data_ptr() for x in experts.buffers()}) == 6
    with experts.get_submodule("1.up_proj").register_forward_hook(lambda *a: a[2] * 1):
        torch.testing.assert_close(model(IDS).logits, before)
    with experts.get_submodule("1.up_proj").register_forward_hook(lambda *a: a[2] * 999):
        assert nvfp4kit.generate(model, "abc", max_new_tokens=8).tokens != text


def test_a_device_map_is_checked(packed):
    model = nvfp4kit.load(packed, device_map={"model": "cpu", "lm_head": "cpu"})
    assert torch.equal(model(IDS).logits, nvfp4kit.load(packed, "cpu")(IDS).logits)
    assert nvfp4kit.load(packed, device_map="auto").hf_device_map
    for options, words in [
        ({"device_map": {"model": "cpu"}}, "lm_head"),
        ({"device_map": "sequential", "max_memory": {"cpu": 1000}}, "on disk"),
        ({"device_map": "auto", "device": "cpu"}, "not both"),
    ]:
        with pytest.raises(NVFP4KitError, match=words):
            nvfp4kit.load(packed, **options)


@needs_gpu
@pytest.mark.parametrize("family", ["gemma", "mixtral"])
def test_a_model_spreads_over_the_gpu_and_the_cpu(family, checkpoints):
    packed = checkpoints(family)[1]
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "lm_head": 0}
    model = nvfp4kit.load(
        packed, device_map=places | {"model.layers.1": "cpu", "model.norm": "cpu"}
    )
    held = [layer.self_attn.q_proj.weight.device.type for layer in model.model.layers]
    assert held == ["cuda", "cpu"]
    wanted = nvfp4kit.load(packed, "cpu")(IDS).logits
    torch.testing.assert_close(model(IDS.cuda()).logits.cpu(), wanted, atol=5e-5, rtol=1e-4)
    assert len(nvfp4kit.generate(model, "abc", max_new_tokens=3, stop_tokens=()).tokens) == 3
