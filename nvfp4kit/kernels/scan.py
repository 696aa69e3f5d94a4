"""The recurrence of gated delta nets (Yang et al., arXiv 2412.06464), Kimi Delta Attention
(arXiv 2510.26692), Mamba (Gu and Dao, arXiv 2312.00752) and Mamba-2 (arXiv 2405.21060).

Each head has an FP32 state S [V, K]. For each token:

    S = S * exp(g)                          g is a number, or one for each of the K channels
    u = beta * (v - S @ k), or dt * v       the delta rule, or a selective state space
    S = S + outer(u, k)
    y = S @ q + D * v

The kernels take one token after another, with the same arithmetic for each. So no bit depends on
where a sequence is cut into calls, as it does with the chunked algorithms of those papers.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.ops import backward_of, body, library_op

L2_EPS = 1e-6


class Recurrence(NamedTuple):
    """Tokens lie in one row, sequence after sequence. Neighbouring heads share a group."""

    q: Tensor  # [tokens, groups, K]: Mamba's C. The delta rule normalizes q and k, and scales q.
    k: Tensor  # Mamba's B
    v: Tensor  # [tokens, heads, V]: Mamba's x
    dt: Any  # [tokens, heads, 1]. Without A it is g itself, and may be [tokens, groups, K].
    beta: Any = None  # [tokens, heads, 1], for the delta rule
    A: Tensor | None = None  # FP32 [heads, 1 or K]: g = A * clamp(softplus(dt + dt_bias))
    dt_bias: Tensor | None = None  # FP32 [heads]
    D: Tensor | None = None  # FP32 [heads]
    low: float = 0.0  # the limits of that clamp. A dt of -inf gives 0, which skips its token.
    high: float = math.inf
    beta_is_logit: bool = False


class Runs(NamedTuple):
    """Where a step's sequences lie among its tokens, and their states among a pool's slots.

    Each row of `table` holds a first token, an end, a checkpoint, a source and a target. The run
    starts from the state in the source slot, or from zeros if that is -1. The state that it has
    on reaching the checkpoint goes to the target slot, unless the checkpoint is its first token.
    """

    table: Tensor  # int64 [sequences, 5]
    longest: int  # no run has more tokens


def by_token(x: Any) -> Any:
    """With each token's elements side by side. A SplitSum has them so already."""
    if not isinstance(x, Tensor):
        return x
    return x if x[:1].is_contiguous() else x.contiguous()


def _terms(r: Recurrence, batch: int) -> list[Tensor]:
    """q, k, v, g and the factor of u, in FP32 and as [batch, heads, tokens, ...]."""
    q, k, dt = r.q.float(), r.k.float(), r.dt.float()
    if r.A is not None:
        dt = F.softplus(dt if r.dt_bias is None else dt + r.dt_bias[:, None]).clamp(r.low, r.high)
        dt = dt.masked_fill(r.dt == -math.inf, 0)
    factor = dt
    if r.beta is not None:
        factor = (r.beta.sigmoid() if r.beta_is_logit else r.beta).float()
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
        q = q * q.shape[-1] ** -0.5
    if q.shape[1] > 1:
        q, k = (x.repeat_interleave(r.v.shape[1] // x.shape[1], 1) for x in (q, k))
    terms = q, k, r.v.float(), dt if r.A is None else dt * r.A, factor
    return [x.unflatten(0, (batch, -1)).transpose(1, 2) for x in terms]


def _token(state: Tensor, terms: tuple[Tensor, ...], delta: bool) -> tuple[Tensor, Tensor]:
    q, k, v, g, factor = terms
    state = state * g.exp()
    state = state + (factor * (v - k @ state.mT if delta else v)).mT * k
    return q @ state.mT, state


def _chunk(state: Tensor, terms: tuple[Tensor, ...], delta: bool) -> tuple[Tensor, Tensor]:
    """As `_token` for several, by the papers' matmuls. Gradients take far less time and memory."""
    q, k, v, g, factor = terms
    total = g.cumsum(2)
    later = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device).triu(1)
    decays = (total[:, :, :, None] - total[:, :, None]).masked_fill(later[..., None], -math.inf)

    def scores(x: Tensor) -> Tensor:
        if g.shape[3] == 1:
            return x @ k.mT * decays[..., 0].exp()
        return (x[:, :, :, None] * k[:, :, None] * decays.exp()).sum(-1)

    u = factor * (v - (k * total.exp()) @ state.mT if delta else v)
    if delta:
        u = torch.linalg.solve_triangular(factor * scores(k), u, upper=False, unitriangular=True)
    y = (q * total.exp()) @ state.mT + scores(q) @ u
    return y, state * total[:, :, -1:].exp() + u.mT @ (k * (total[:, :, -1:] - total).exp())


def scan_torch(
    r: Recurrence, batch: int, initial: Tensor | None = None, chunk: int = 1
) -> tuple[Tensor, Tensor]:
    terms, outputs = _terms(r, batch), []
    state = terms[0].new_zeros(batch, *r.v.shape[1:], r.k.shape[2]) if initial is None else initial
    for part in zip(*(x.split(chunk, 2) for x in terms), strict=True):
        y, state = (_token if chunk == 1 else _chunk)(state, part, r.beta is not None)
        outputs.append(y)
    y = torch.cat(outputs, 2).transpose(1, 2).flatten(0, 1)
    return (y if r.D is None else y + r.D[:, None] * r.v).to(r.v.dtype), state


def _in_chunks(batch: int, initial: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    r = Recurrence(*fields)
    # Mamba has a decay for each element of its state, which no matmul can apply.
    chunk = 1 if r.A is not None and r.A.shape[1] > 1 else 64 if r.dt.shape[2] == 1 else 8
    with torch.autocast(r.v.device.type, enabled=False):
        return scan_torch(r, batch, initial, chunk)


def _outputs(batch: int, _: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return v.new_empty(v.shape), v.new_empty(batch, *v.shape[1:], k.shape[2], dtype=torch.float32)


@library_op(_outputs, backward_of(_in_chunks))
def _scan(
    batch: int, initial: Tensor | None, q: Tensor, k: Tensor, v: Tensor, dt: Tensor,
    beta: Tensor | None, A: Tensor | None, dt_bias: Tensor | None, D: Tensor | None, low: float,
    high: float, beta_is_logit: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    r = Recurrence(q, k, v, dt, beta, A, dt_bias, D, low, high, beta_is_logit)
    y, final = _outputs(batch, initial, *r)
    if not v.numel():
        return y, final.zero_() if initial is None else final.copy_(initial)
    _run(r, y, initial if initial is None else initial.contiguous(), final, None)
    return y, final


def _run(r: Recurrence, y: Tensor, source: Any, target: Tensor, runs: Runs | None) -> None:
    vectors = (x if x is None else x.contiguous() for x in r[5:8])
    r = Recurrence._make((*map(by_token, r[:5]), *vectors, *r[8:]))
    body("scan", y).scan(r, y, source, target, runs)


def scan(r: Recurrence, batch: int, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """y, like v, and the last states [batch, heads, V, K] of sequences of one length."""
    return _scan(batch, initial, *r)


def scan_in_place(r: Recurrence, states: Tensor, runs: Runs) -> Tensor:
    """y for runs of any lengths, with their states in `states` [slots, heads, V, K]."""
    _run(r, y := r.v.new_empty(r.v.shape), states, states, runs)
    return y
