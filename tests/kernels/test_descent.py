import pytest
import torch

from nvfp4kit.formats.grids import E2M1, snap
from nvfp4kit.kernels import descent
from nvfp4kit.kernels.descent import descend, descend_panel_torch, newton_steps
from nvfp4kit.kernels.gptq import round_with_feedback
from nvfp4kit.methods.gptq import ldl


def curvature(*shape, device):
    """With a spectrum that falls as that of real activations does."""
    size = shape[-1]
    x = torch.randn(*shape, size, device=device) * torch.arange(1, size + 1, device=device) ** -0.5
    return x @ x.mT + 0.1 * torch.eye(size, device=device)


def problem(rows, columns, height, device):
    w, h = 50 * torch.randn(rows, columns, device=device), curvature(columns, device=device)
    g = curvature(rows // height, height, device=device) if height > 1 else None
    found = round_with_feedback(w, *ldl(h), None if g is None else ldl(g).m, E2M1, True)
    return w, found.points, found.scales, h, g


def loss(w, points, scales, h, g):
    errors = w - points * scales.repeat_interleave(16, 1)
    mixed = errors if g is None else (g @ errors.view(len(g), -1, len(h))).flatten(0, 1)
    return (mixed @ h * errors).sum().item()


@pytest.mark.parametrize(("columns", "height"), [(16, 1), (112, 1), (624, 4), (208, 20)])
def test_the_kernel_moves_as_its_twin_does(columns, height, device, monkeypatch):
    monkeypatch.setattr(descent, "PANEL", 576 if height < 20 else 64)
    w, start, *rest = problem(40, columns, height, device)
    ours, wanted = start.clone(), start.clone()
    descend(w, ours, *rest, 2)
    twin = type("Twin", (), {"descend_panel": descend_panel_torch})
    monkeypatch.setattr(descent, "body", lambda *_: twin)
    descend(w, wanted, *rest, 2)
    assert (ours != wanted).sum() < 0.1 * (start != wanted).sum()
    assert torch.equal(snap(ours, E2M1), ours)


@pytest.mark.parametrize("height", [1, 32, 192])
def test_descent_lowers_the_loss_that_feedback_left(height, device):
    given = problem(192, 256, height, device)
    before = loss(*given)
    descend(*given, 4)
    assert loss(*given) < 0.96 * before


def test_no_single_move_gains_at_the_end(device):
    w, points, scales, h, _ = given = problem(8, 96, 1, device)
    descend(*given, 8)
    steps = scales.repeat_interleave(16, 1)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    changes = (torch.cat([-grid, grid])[:, None, None] - points) * steps
    gains = changes * (2 * (w - points * steps) @ h - changes * h.diagonal())
    assert gains.max() < 1e-4 * loss(*given) / w.numel()


def test_the_layout_of_the_weight_and_the_hessian_changes_nothing(device):
    w, points, scales, h, _ = problem(40, 64, 1, device)
    other = points.clone()
    descend(w, points, scales, h, None, 2)
    descend(w.T.contiguous().T, other, scales, h.T.contiguous().T, None, 2)
    assert torch.equal(points, other)


@pytest.mark.parametrize("height", [1, 4])
def test_a_newton_step_takes_one_point_to_its_least_loss(height, device):
    w, points, *rest = problem(8, 32, height, device)
    step, losses = newton_steps(w, points, *rest)[5, 20], []
    for offset in (-1, 0, 1):
        moved = points.clone()
        moved[5, 20] += step + offset
        losses.append(loss(w, moved, *rest))
    assert losses[0] - losses[1] == pytest.approx(losses[2] - losses[1], rel=1e-2)
