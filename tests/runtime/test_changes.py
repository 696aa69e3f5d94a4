"""Whatever is done to a loaded model, every path through it gives the logits of its own code."""

import copy
import sys

import pytest
import torch
from torch import nn

import nvfp4kit
from nvfp4kit import NVFP4Linear
from nvfp4kit.generation.steps import CACHE_FIELD
from nvfp4kit.invariance.modules import Activation

PROMPT = [5, 9, 17, 33, 65, 129]


def attn(model):
    return model.model.layers[0].self_attn


def mlp(model):
    return model.model.layers[0].mlp


def expert(model):
    return mlp(model).experts.get_submodule("1")


def home(model):
    return sys.modules[type(model).__module__]


def doubled(patch, owner, name="forward"):
    own = getattr(owner, name)
    patch.setattr(owner, name, torch.no_grad()(lambda *args: own(*args) * 2))


def hook_everywhere(model, patch):
    def hook(module, _, output):
        return output * 2 if isinstance(module, NVFP4Linear) else None

    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def another(layer, bias=False):
    device = layer.weight.device
    return NVFP4Linear.from_linear(nn.Linear(layer.in_features, layer.out_features, bias, device))


def assign_state(model, _):
    state = {k: x * 2 if "global_scale" in k else x for k, x in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def reverse_routers(model, patch):
    kind = type(mlp(model).gate)
    own = kind.forward
    patch.setattr(kind, "forward", lambda router, x: own(router, -x))


def shallow_copy(model, _):
    twin = copy.copy(mlp(model))
    twin._modules = twin._modules | {"down_proj": another(twin.down_proj)}
    model.model.layers[0].mlp = twin


DENSE = {
    "attribute": lambda m, _: setattr(attn(m), "scaling", 9.0),
    "config": lambda m, _: setattr(m.config, "sliding_window", 3),
    "class": lambda m, patch: doubled(patch, type(mlp(m))),
    "instance": lambda m, patch: doubled(patch, mlp(m)),
    "function": lambda m, patch: doubled(patch, home(m), "rotate_half"),
    "our class": lambda m, patch: doubled(patch, NVFP4Linear),
    "hook": lambda m, _: mlp(m).register_forward_hook(lambda _, __, y: y * 2),
    "global hook": hook_everywhere,
    "layer": lambda m, _: setattr(mlp(m), "up_proj", another(mlp(m).up_proj)),
    "activation": lambda m, _: setattr(mlp(m), "act_fn", Activation("gelu").eval()),
    "shallow copy": shallow_copy,
    "cast": lambda m, _: m.bfloat16(),
    "scale's data": lambda m, _: mlp(m).up_proj.global_scale.data.mul_(2),
    "RoPE's data": lambda m, _: m.model.rotary_emb.inv_freq.data.mul_(2),
    "state": assign_state,
}
MOE = {
    "router": lambda m, _: setattr(mlp(m).gate, "norm_topk_prob", not mlp(m).gate.norm_topk_prob),
    "router's class": reverse_routers,
    "layer": lambda m, _: expert(m).update({"up_proj": another(expert(m).up_proj)}),
    "bias": lambda m, _: expert(m).update({"up_proj": another(expert(m).up_proj, True)}),
    "scale's data": lambda m, _: setattr(
        expert(m).up_proj.global_scale, "data", expert(m).up_proj.global_scale / 2
    ),
    "activation's hook": lambda m, _: mlp(m).experts.act_fn.register_forward_hook(lambda *a: -a[2]),
    "our class": DENSE["our class"],
    "global hook": hook_everywhere,
    "state": assign_state,
}


@torch.no_grad()
def agreed_logits(model):
    done = nvfp4kit.generate(model, PROMPT, max_new_tokens=6, stop_tokens=(), return_logits=True)
    ids = torch.tensor([PROMPT + done.tokens[:-1]], device=model.device)
    theirs = model.generate(
        ids[:, : len(PROMPT)], max_new_tokens=6, eos_token_id=None, pad_token_id=0,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    wanted = model(ids).logits[0, -6:]
    assert torch.equal(done.logits, wanted)
    assert torch.equal(torch.cat(theirs.logits), wanted.float())
    return wanted[0].float()


@pytest.mark.parametrize(
    ("family", "name"), [*(("mistral", x) for x in DENSE), *(("qwen3_moe", x) for x in MOE)]
)
def test_a_change_takes_effect_on_every_path(family, name, checkpoints, device, monkeypatch):
    model = nvfp4kit.load(checkpoints(family)[1], device)
    before = agreed_logits(model)

    (DENSE if family == "mistral" else MOE)[name](model, monkeypatch)
    model.eval()

    assert not torch.equal(agreed_logits(model), before)


@torch.no_grad()
def test_a_change_between_two_steps_on_one_cache_takes_effect(packed, device):
    model = nvfp4kit.load(packed, device)
    ids, found = torch.tensor([PROMPT * 2], device=device), []
    for fast in (True, False):
        output = None
        for at, token in enumerate(ids.split(1, 1)):
            attn(model).scaling = 0.25 if at < 9 else 9.0
            cache = {CACHE_FIELD: output and output[CACHE_FIELD]}
            output = model(input_ids=token, **cache, return_dict=fast or None)
        found.append(output.logits)
    assert torch.equal(*found)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_an_adapter_can_be_switched_off_and_taken_away(packed, device):
    peft = pytest.importorskip("peft")
    model = nvfp4kit.load(packed, device)
    plain = agreed_logits(model)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()

    assert not torch.equal(agreed_logits(adapted), plain)
    with adapted.disable_adapter():
        assert torch.equal(agreed_logits(adapted), plain)
    assert torch.equal(agreed_logits(adapted.unload()), plain)
