import pytest
import torch

from nvfp4kit.formats.grids import E2M1, E4M3, pack_e2m1, snap, unpack_e2m1
from nvfp4kit.kernels import gptq
from nvfp4kit.kernels.gptq import round_panel_torch, round_with_feedback
from nvfp4kit.methods.gptq import ldl


def curvature(*shape, device):
    x = torch.randn(*shape, 6, device=device)
    return x @ x.mT + 0.3 * torch.eye(shape[-1], device=device)


def loss(w, found, h, g):
    errors = w - found.points * found.scales.repeat_interleave(16, 1)
    errors = errors.view(len(g), -1, len(h))
    return (g @ errors @ h * errors).sum().item()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("height", [1, 12])
def test_the_kernel_rounds_as_its_twin_does(height, fp8, device, monkeypatch):
    w, h = 50 * torch.randn(24, 112, device=device), curvature(112, device=device)
    w[3, :16] = 0
    outputs = ldl(curvature(24 // height, height, device=device)).m
    arguments = w, ldl(h).m, ldl(h).d, outputs, E4M3 if fp8 else E2M1, not fp8
    ours = round_with_feedback(*arguments)
    twin = type("Twin", (), {"round_panel": round_panel_torch})
    monkeypatch.setattr(gptq, "body", lambda *_: twin)
    wanted = round_with_feedback(*arguments)
    # One rounding that falls the other way would change much of what follows it in its group.
    assert (ours.points == wanted.points).float().mean() > 0.95
    assert (ours.scales == wanted.scales).float().mean() > 0.95


def test_feedback_on_each_side_lowers_the_loss(device):
    w, h = 50 * torch.randn(128, 256, device=device), curvature(256, device=device)
    g, inputs = curvature(2, 64, device=device), ldl(h)
    plain, one_side, both = (
        loss(w, round_with_feedback(w, m, inputs.d, outputs, E2M1, True), h, g)
        for m, outputs in [(0 * h, None), (inputs.m, None), (inputs.m, ldl(g).m)]
    )
    assert both < 0.5 * one_side < 0.1 * plain


def test_stages_keep_most_of_the_gain_of_row_by_row_feedback(device, monkeypatch):
    w, h = 50 * torch.randn(400, 64, device=device), curvature(64, device=device)
    g, inputs = curvature(2, 200, device=device), ldl(h)

    def loss_with(outputs):
        return loss(w, round_with_feedback(w, *inputs, outputs, E2M1, True), h, g)

    none, staged = loss_with(None), loss_with(ldl(g).m)
    monkeypatch.setattr(gptq, "TALLEST_GROUP", 200)
    exact = loss_with(ldl(g).m)
    assert exact < staged < exact + 0.15 * (none - exact)


def test_snapping_agrees_with_torchs_own_e4m3_and_codes_survive_packing():
    x = torch.cat([torch.randn(4096) * 10.0**power for power in range(-3, 3)])
    assert torch.equal(snap(x, E4M3), x.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    ties = torch.tensor([[0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5.0, 9.0]])
    assert unpack_e2m1(pack_e2m1(snap(ties, E2M1))).tolist() == [[0, 1, 1, -2, 2, 4, -4, 6]]
