"""Gives the usual router of a mixture one kernel for its softmax, its choice and its weights."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.kernels.moe import route


def _forward(
    router: Any, normalized: bool, wide: bool, hidden_states: Tensor
) -> tuple[Tensor, ...]:
    logits = kernels.linear(hidden_states.reshape(-1, router.weight.shape[1]), router.weight)
    return logits, *route(logits, router.top_k, normalized, torch.float32 if wide else logits.dtype)


def is_fused(router: Any) -> bool:
    return getattr(vars(router).get("forward"), "func", None) is _forward


@torch.no_grad()
def fuse_router(router: Any) -> None:
    """If a probe shows that it takes the k likeliest of a softmax. It keeps its class, by which
    transformers finds its logits."""
    if "Router" not in type(router).__name__ or not hasattr(router, "top_k"):
        return
    tensors = {name for name, _ in (*router.named_parameters(), *router.named_buffers())}
    if tensors != {"weight"}:
        return
    probed, generator = (
        copy.deepcopy(router).to("cpu", torch.float32),
        torch.Generator().manual_seed(0),
    )
    probed.weight.normal_(0, probed.weight.shape[1] ** -0.5, generator=generator)
    x = torch.randn(32, probed.weight.shape[1], generator=generator, device="cpu")
    try:
        logits, (found, shares, choices) = x @ probed.weight.T, probed(x)
        narrow = probed.bfloat16()(x.bfloat16())[1].dtype == torch.bfloat16
    except (TypeError, ValueError):  # It takes or gives other things.
        return
    wanted, picked = logits.softmax(1).topk(router.top_k)
    if (
        torch.equal(choices, picked)
        and found.shape == logits.shape
        and found.allclose(logits, 1e-4, 1e-4)
    ):
        for normalized in (False, True):
            if shares.allclose(wanted / wanted.sum(1, keepdim=True) if normalized else wanted):
                router.forward = partial(_forward, router, normalized, not narrow)
