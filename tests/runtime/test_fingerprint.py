import sys

import pytest
import torch
from torch import nn

import nvfp4kit
from nvfp4kit.runtime.fingerprint import Fingerprint


def block(model):
    return model.model.layers[1]


def expert(model):
    return block(model).mlp.experts.get_submodule("2.up_proj")


def home(model):
    return sys.modules[type(model).__module__]


def rebind(tensor):
    tensor.data = tensor * 2


CHANGES = {
    "an attribute": lambda m, patch: setattr(block(m).self_attn, "scaling", 3.0),
    "a number made a tensor": lambda m, patch: setattr(
        block(m).self_attn, "scaling", torch.ones(2)
    ),
    "a nested config value": lambda m, patch: m.config.rope_parameters.update(rope_theta=5.0),
    "a class": lambda m, patch: patch.setattr(type(block(m)), "forward", print),
    "a function": lambda m, patch: patch.setattr(home(m), "rotate_half", print),
    "a global hook": lambda m, patch: patch.setitem(nn.modules.module._global_forward_hooks, 0, 0),
    "a hook": lambda m, patch: block(m).register_forward_pre_hook(print),
    "a module": lambda m, patch: setattr(m.model, "norm", nn.Identity()),
    "training": lambda m, patch: m.train(),
    "a cast": lambda m, patch: m.half(),
    "a write": lambda m, patch: m.model.norm.weight.detach().mul_(2),
    "other memory": lambda m, patch: rebind(m.model.norm.weight),
    "a copied value": lambda m, patch: m.model.rotary_emb.inv_freq.data.mul_(2),
    "an expert's hook": lambda m, patch: expert(m).register_forward_hook(print),
    "an expert's bias": lambda m, patch: setattr(expert(m), "bias", torch.ones(48)),
    "an expert's memory": lambda m, patch: rebind(expert(m).global_scale),
    "an expert's listed buffer": lambda m, patch: rebind(next(expert(m).buffers())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, checkpoints, device, monkeypatch):
    model = nvfp4kit.load(checkpoints("qwen3_moe")[1], device)
    fingerprint = Fingerprint(model, [model.model.rotary_emb.inv_freq])
    model(torch.tensor([[1, 2, 3]], device=device))
    model.state_dict()
    assert fingerprint.matches(model)

    CHANGES[change](model, monkeypatch)

    assert not fingerprint.matches(model)
