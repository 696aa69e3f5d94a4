"""Scans, short convolutions and gated norms: near their twins, and the same however cut."""

import math
from itertools import pairwise

import pytest
import torch

from nvfp4kit.kernels.convolution import causal_conv, causal_conv_in_place, causal_conv_torch
from nvfp4kit.kernels.gated_norm import gated_norm, gated_norm_torch
from nvfp4kit.kernels.scan import Recurrence, Runs, scan, scan_in_place, scan_torch
from support import assert_rounded, assert_rows_alone_match, relative_error

# groups, heads, V, K and type: those of published models, and awkward ones.
KINDS = {
    "delta": (2, 4, 128, 128, torch.bfloat16),
    "delta with gates": (1, 3, 21, 40, torch.float32),
    "kimi": (2, 2, 48, 96, torch.float16),
    "mamba2": (2, 6, 24, 128, torch.bfloat16),
    "mamba": (1, 75, 1, 16, torch.float32),
}
CUTS = [0, 1, 2, 21, 37, 45]


def recurrence(kind, tokens, device):
    groups, heads, width, depth, dtype = KINDS[kind]

    def random(*shape):
        return torch.randn(shape, device=device)

    q, k = random(tokens, 2, groups, depth).to(dtype).unbind(1)
    v, (dt, beta) = random(tokens, heads, width).to(dtype), random(2, tokens, heads, 1).to(dtype)
    rates, bias = -random(heads, depth if kind == "mamba" else 1).abs() / 4, random(heads)
    if kind.startswith("mamba"):
        return Recurrence(q, k, v, dt, None, rates, bias, random(heads), 0.2, 2.0)
    if kind == "delta with gates":
        return Recurrence(q, k, v, dt, beta, rates, bias, beta_is_logit=True)
    g = -random(tokens, heads, depth if kind == "kimi" else 1).abs() / 4
    return Recurrence(q, k, v, g, beta.sigmoid())


def changed(r, change):
    return Recurrence(*(x if x is None else change(x) for x in r[:5]), *r[5:])


def runs(device, *rows):
    return Runs(torch.tensor(rows, device=device), max(row[1] - row[0] for row in rows))


@pytest.mark.parametrize("kind", KINDS)
def test_a_scan_matches_its_twin(kind, device):
    r = recurrence(kind, 2 * 45, device)
    initial = torch.randn(2, *r.v.shape[1:], r.k.shape[2], device=device)
    if r.A is not None:
        r.dt[7] = -math.inf
    y, final = scan(r, 2, initial)
    exact, last = scan_torch(changed(r, torch.Tensor.float), 2, initial)
    assert_rounded(y, exact)
    assert relative_error(final, last) < 2e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_scan_has_the_same_bits_in_pieces_in_a_batch_and_in_slots(kind, device):
    r = recurrence(kind, 2 * 45, device)
    whole, final = scan(r, 2)
    state, states = None, torch.full((3, *final.shape[1:]), math.nan, device=device)
    for start, end in pairwise(CUTS):
        y, state = scan(changed(r, lambda x, own=slice(start, end): x[own]), 1, state)
        assert torch.equal(y, whole[start:end])
        # The second sequence, three tokens that no state takes in, and the first in another slot.
        order = [*range(45 + start, 45 + end), 0, 1, 2, *range(start, end)]
        count, source = end - start, 2 if start else -1
        table = runs(
            device, [0, count + 3, count, source, 2], [0, 0, 0, 0, 0],
            [count + 3, len(order), len(order), start % 2 if start else -1, end % 2],
        )  # fmt: skip
        y = scan_in_place(changed(r, lambda x, order=order: x[order]), states, table)
        assert torch.equal(y[:count], whole[45 + start : 45 + end])
        assert torch.equal(y[count + 3 :], whole[start:end])
    assert torch.equal(state[0], final[0])
    assert torch.equal(states[1:], final)


def test_a_long_run_has_the_bits_of_short_ones(device):
    r = recurrence("delta", 600, device)
    first, state = scan(changed(r, lambda x: x[:300]), 1)
    second, _ = scan(changed(r, lambda x: x[300:]), 1, state)
    assert torch.equal(scan(r, 1)[0], torch.cat([first, second]))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_by_chunks_are_those_of_the_recurrence(kind):
    r = changed(recurrence(kind, 70, "cpu"), torch.Tensor.float)
    initial = torch.randn(1, *r.v.shape[1:], r.k.shape[2])
    inputs = [x.requires_grad_() for x in (*r[:8], initial) if x is not None]
    weights = torch.randn_like(r.v), torch.randn_like(initial)
    found, wanted = (
        torch.autograd.grad(f(r, 1, initial), inputs, weights) for f in (scan, scan_torch)
    )
    assert max(map(relative_error, found, wanted)) < 1e-4


@pytest.mark.parametrize(
    ("channels", "taps", "dilation", "name", "dtype"),
    [(512, 4, 1, "silu", torch.bfloat16), (75, 3, 3, None, torch.float32)],
)
def test_a_convolution_matches_its_twin_and_goes_on_from_a_slot(
    channels, taps, dilation, name, dtype, device
):
    x = torch.randn(2 * 45, channels + 16, device=device).to(dtype)[:, 16:]
    weight, bias = (torch.randn(taps + 1, channels, device=device).to(dtype)).split(taps)
    rest = weight, bias[0], name, dilation
    whole = causal_conv(x, *rest, 2)
    assert_rounded(whole, causal_conv_torch(x.float(), *rest, 2))
    states = x.new_full((2, (taps - 1) * dilation + 1, channels), math.nan)
    for start, end in pairwise(CUTS):
        count = end - start
        table = runs(
            device, [0, 2, 0, -1, 1], [2, count + 5, count + 2, start % 2 if start else -1, end % 2]
        )
        given = x[[0, 1, *range(45 + start, 45 + end), 5, 6, 7]]
        y = causal_conv_in_place(given, *rest, states, table)
        assert torch.equal(y[: count + 2], torch.cat([whole[:2], whole[45 + start : 45 + end]]))


@pytest.mark.parametrize(
    ("length", "period", "group", "name", "gate_first", "dtype"),
    [(512, 128, 128, "silu", False, torch.bfloat16), (4096, 4096, 512, "silu", True, torch.float16),
     (150, 75, 25, "sigmoid", False, torch.float32)],
)  # fmt: skip
def test_a_gated_norm_matches_its_twin_row_by_row(
    length, period, group, name, gate_first, dtype, device
):
    x = torch.randn(19, 2 * length, device=device).to(dtype)
    rest = torch.randn(period, device=device).to(dtype), 1e-2, group, name, gate_first
    assert_rounded(
        gated_norm(*x.chunk(2, 1), *rest), gated_norm_torch(*x.float().chunk(2, 1), *rest)
    )
    assert_rows_alone_match(lambda rows: gated_norm(*rows.chunk(2, 1), *rest), x)
