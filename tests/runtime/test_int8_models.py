import json

import pytest
import torch
import transformers
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit import NVFP4KitError, kernels
from nvfp4kit.bench.loads import with_fp8
from nvfp4kit.generation.program import program_of
from nvfp4kit_cli.main import main
from support import relative_error

IDS = torch.arange(20)[None]


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_it_is_near_the_16_bit_path_and_keeps_its_bits_in_the_engine(family, checkpoints, device):
    folder = checkpoints(family, wide=device == "cuda")[1]
    model = nvfp4kit.load(folder, device, "bfloat16", activations="int8")
    plain = nvfp4kit.load(folder, device, "bfloat16")
    assert 0 < relative_error(logits(model), logits(plain)) < 0.3
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert program_of(model)
    assert nvfp4kit.verify(model, tokens=12).passed


def test_the_step_joins_siblings_and_quantizes_each_input_once(checkpoints, monkeypatch):
    from nvfp4kit.kernels.cpu import int8

    model, calls = nvfp4kit.load(checkpoints()[1], "cpu", activations="int8"), []
    nvfp4kit.generate(model, [[1, 2, 3]], max_new_tokens=1)
    for name in ("quantize", "multiply"):
        run = getattr(int8, name)
        monkeypatch.setattr(int8, name, lambda *args, run=run: calls.append(run) or run(*args))
    nvfp4kit.generate(model, [[1, 2]], max_new_tokens=1)
    assert len(calls) == 2 * 4 * model.config.num_hidden_layers


def test_norms_quantize_for_the_matmuls_that_follow(checkpoints, monkeypatch):
    model, calls = nvfp4kit.load(checkpoints()[1], "cpu", activations="int8"), []
    nvfp4kit.generate(model, [[1, 2, 3]], max_new_tokens=1)
    run = kernels.norms.int8_inputs
    monkeypatch.setattr(kernels.norms, "int8_inputs", lambda x: calls.append(x) or run(x))
    nvfp4kit.generate(model, [[1, 2]], max_new_tokens=1)
    assert len(calls) == 2 * model.config.num_hidden_layers - 1  # The first follows no add.


def test_grouped_experts_have_the_bits_of_their_layers(checkpoints):
    model = nvfp4kit.load(checkpoints("qwen3_moe")[1], "cpu", activations="int8")
    experts, grouped = model.model.layers[0].mlp.experts, logits(model)
    assert experts.is_grouped()
    experts.get_submodule("0.up_proj").register_forward_hook(lambda *_: None)
    assert not experts.is_grouped() and torch.equal(logits(model), grouped)


def test_fp8_layers_that_round_their_inputs_keep_their_bits_in_the_engine(checkpoints, device):
    model = with_fp8(nvfp4kit.load(checkpoints(wide=device == "cuda")[1], device, "bfloat16"))
    before = logits(model)
    for layer in model.modules():
        layer.rounds_inputs = type(layer).__name__ == "FP8Linear"
    assert not torch.equal(logits(model), before)
    assert program_of(model) and nvfp4kit.verify(model, tokens=12).passed


def test_new_weights_bring_new_row_steps(checkpoints):
    source, folder = checkpoints()
    model = nvfp4kit.load(folder, "cpu", activations="int8")
    dense = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    layer, x = model.model.layers[0].self_attn.k_proj, torch.randn(2, 64)
    stored = {key: value.clone() for key, value in model.state_dict().items()}
    for change in (
        lambda: nvfp4kit.update_weights(model, {key: w.flip(0) for key, w in dense.items()}),
        lambda: model.load_state_dict(stored),
    ):
        before = layer(x)
        change()
        assert torch.equal(layer(x), kernels.int8_matmul_torch(x, layer.packed_weight()))
        assert not torch.equal(layer(x), before)


def test_eval_reports_what_it_costs(checkpoints):
    source, folder = checkpoints()
    words = f"eval {folder} --reference {source} --window 32 --windows 2 --device cpu".split()
    plain, rounded = (
        json.loads(CliRunner().invoke(main, [*words, "--json", *more]).stdout)
        for more in ([], ["--activations", "int8"])
    )
    assert rounded["activations"] == "int8" and rounded["kl"] != plain["kl"]
    assert rounded["kl_added"] == pytest.approx(rounded["kl"] - plain["kl"], abs=1e-7)
    assert "KL added" in CliRunner().invoke(main, [*words, "--activations", "int8"]).stdout
    with pytest.raises(NVFP4KitError, match="int8"):
        nvfp4kit.load(folder, activations="fp8")
