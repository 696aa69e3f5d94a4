import pytest
import torch

from nvfp4kit import Recipe
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.structure import find_structure
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.kernels.inputs import round_to_nvfp4
from nvfp4kit.methods.learned_smoothing import expected_error, learn_scales
from nvfp4kit.methods.smoothing import smoothing_changes
from nvfp4kit.models.views import open_dense


@pytest.mark.parametrize("spread", [0.0, 0.5, 1.5])
def test_the_expected_error_is_near_that_of_real_rounding(spread):
    x = torch.randn(512, 256) * (spread * torch.randn(256)).exp()
    real = (round_to_nvfp4(x, 2688 / x.abs().max().reshape(1)) - x).square().mean()
    assert 0.7 < expected_error(x.abs()).mean() / real < 1.4


@pytest.mark.parametrize("checkpointed", [False, True])
def test_scales_that_were_spoiled_are_mended(checkpointed, short, device, monkeypatch):
    if checkpointed:
        monkeypatch.setattr("nvfp4kit.calibration.model.CPU_ACTIVATION_BYTES", 0)
        monkeypatch.setattr("nvfp4kit.calibration.model.GPU_ACTIVATION_SHARE", 0)
    source = open_dense(short())
    rows, scored = torch.randint(32, 127, (400, 32)).split([384, 16])

    def error(learns):
        model = OffloadedModel(source, make_plan(source, Recipe()).groups, torch.device(device))
        feeds, seeded = find_structure(model).feeds, torch.Generator().manual_seed(0)
        scales = [torch.randn(x.heads * x.width, generator=seeded).exp().to(device) for x in feeds]
        scales = learn_scales(model, feeds, scales, rows, 0, int) if learns else scales
        model.rescale(smoothing_changes(model, feeds, scales))

        def rounded(layer, x, bias):
            x = round_to_nvfp4(x, 2688 / x.abs().max().reshape(1))
            return model.source_linear(layer, x, bias)

        states = []
        for linear in (model.source_linear, rounded):
            with model.running(linear):
                states.append(model.hidden_states(scored.to(device)))
        return (states[0] - states[1]).square().mean()

    assert error(learns=True) < 0.7 * error(learns=False)
