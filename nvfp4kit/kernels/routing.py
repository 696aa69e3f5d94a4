"""Top-k, and a whole MoE router as one op. The first wins a tie."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.activations import activation, activation_torch
from nvfp4kit.kernels.dense import autocast, linear
from nvfp4kit.kernels.ops import FLOATS, body, check, library_op
from nvfp4kit.kernels.probabilities import softmax
from nvfp4kit.kernels.reduce import row_sum

SCORES = ("softmax", "sigmoid", "sqrt_softplus")


class Routing(NamedTuple):
    """Groups and the bias on the choice are those of DeepSeek-V3 (DeepSeek-AI, 2024)."""

    k: int
    score: str = "softmax"
    normalized: bool = False  # whether the k weights are divided by their sum
    scale: float = 1.0  # of the weights
    groups: int = 1  # of experts, of which only the best are `kept`
    kept: int = 1
    group_top: int = 2  # how many of a group's best experts rank it
    wide_logits: bool = False  # in FP32, whatever the model's type
    wide_weights: bool = False


def top_k_torch(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    # Adding zero turns -0.0 into 0.0, which a GPU's radix sort would tell apart.
    choices = (x + 0).sort(descending=True, stable=True).indices[..., :k].contiguous()
    return x.gather(-1, choices), choices


def _fake_top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], k), x.new_empty(*x.shape[:-1], k, dtype=torch.long)


@library_op(_fake_top_k, None)
def _top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if not (x.is_cuda and x.numel()):
        return top_k_torch(x, k)
    body("routing", x).top_k(x, *(outputs := _fake_top_k(x, k)))
    return outputs


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest along the last axis, and their places. torch's own choice among equal numbers
    may depend on the shape."""
    if x.dtype not in FLOATS or not 0 < k <= min(x.shape[-1], 32) or x.shape[-1] > 1024:
        return top_k_torch(x, k)  # More than one warp holds.
    values, choices = _top_k(x.detach(), k)
    return x.gather(-1, choices) if x.requires_grad else values, choices


def _choose(logits: Tensor, scores: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    if bias is None and routing.groups == 1:
        return top_k_torch(logits, routing.k)[1]  # Scores may tie where the logits do not.
    keys = scores if bias is None else scores + bias.float()
    if routing.groups > 1:
        keys = keys.unflatten(1, (routing.groups, -1))
        kept = top_k_torch(keys.topk(routing.group_top).values.sum(-1), routing.kept)[1]
        dropped = keys.new_ones(keys.shape[:2], dtype=torch.bool).scatter(1, kept, False)
        keys = keys.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    return top_k_torch(keys, routing.k)[1]


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    wide = logits.float()
    return softmax(wide) if routing.score == "softmax" else activation(wide, routing.score)


def _weights(scores: Tensor, choices: Tensor, routing: Routing, add: Any = row_sum) -> Tensor:
    weights = scores.gather(1, choices)
    if routing.normalized:
        weights = weights / (add(weights)[:, None] + 1e-20)
    return weights if routing.scale == 1 else weights * routing.scale


def select_torch(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """The FP32 routing weights and the choices."""
    wide, name = logits.float(), routing.score
    scores = wide.softmax(1) if name == "softmax" else activation_torch(wide, name)
    choices = _choose(logits, scores, bias, routing)
    return _weights(scores, choices, routing, lambda x: x.sum(1)), choices


def _types(x: Tensor, routing: Routing) -> list[torch.dtype]:
    return [torch.float32 if wide else x.dtype for wide in routing[-2:]]


def _logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, multiply: Any = linear
) -> Tensor:
    dtype = _types(x, routing)[0]
    with torch.autocast(x.device.type, enabled=False):
        return multiply(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype))


def route_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, choice_bias: Tensor | None, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    logits = _logits(x, weight, bias, routing, F.linear)
    weights, choices = select_torch(logits, choice_bias, routing)
    return logits, weights.to(_types(x, routing)[1]), choices


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    routing = Routing(*rest[2:])
    kinds = zip((len(weight), routing.k, routing.k), (*_types(x, routing), torch.long), strict=True)
    return tuple(x.new_empty(len(x), width, dtype=dtype) for width, dtype in kinds)


@library_op(_fake, None)
def _route(
    x: Tensor, weight: Tensor, bias: Tensor | None, choice_bias: Tensor | None, k: int, score: str,
    normalized: bool, scale: float, groups: int, kept: int, group_top: int, wide_logits: bool,
    wide_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    routing = Routing(
        k, score, normalized, scale, groups, kept, group_top, wide_logits, wide_weights
    )
    if x.is_cuda and len(x):
        outputs: Any = _fake(x, weight, bias, choice_bias, *routing)
        body("routing", x).route(x, weight, bias, choice_bias, routing, outputs)
        return outputs
    logits = _logits(x, weight, bias, routing)
    scores = _scores(logits, routing)
    choices = _choose(logits, scores, choice_bias, routing)
    return logits, _weights(scores, choices, routing).to(_types(x, routing)[1]), choices


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, choice_bias: Tensor | None, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """For x [tokens, K] and a weight [experts, K]: the logits, each token's k routing weights, and
    its k experts. `bias` is added to the logits, and `choice_bias` to the scores, only to rank."""
    check("route", x, weight, bias, choice_bias)
    if not routing.wide_logits:
        x, weight = autocast(x), autocast(weight)
    given = x, weight, bias, choice_bias
    with torch.no_grad():
        logits, weights, choices = _route(*given, *routing)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given[:3]):
        again = _logits(x, weight, bias, routing)
        shares = _weights(_scores(again, routing), choices, routing).to(weights.dtype)
        return logits + (again - again.detach()), weights + (shares - shares.detach()), choices
    return logits, weights, choices
