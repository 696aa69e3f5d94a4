import pytest
import torch

from nvfp4kit import kernels, set_batch_invariant_mode
from nvfp4kit.kernels.cpu_graph import CPUGraph
from support import random_weight


def churn():
    """Overwrite freed memory, where a graph that let its tensors go would still point."""
    return [torch.full((size,), torch.nan) for size in (32, 64, 96, 128, 192) * 20]


@pytest.mark.parametrize("routed", [False, True])
def test_a_replay_follows_its_inputs_through_kernels_views_and_torch_calls(routed):
    weight, x, count = random_weight(48, 32), torch.randn(2, 32), torch.zeros(1)

    def work(x, count):
        count += 1
        y = kernels.nvfp4_matmul(kernels.rms_norm(x * count), weight)
        values, order = y[:, 8:40].t().contiguous().t().softmax(1).sort(1)
        values[:, 0] = count
        return kernels.softmax(torch.cat([values, order.float()], 1))

    graph = CPUGraph()
    with torch.no_grad(), set_batch_invariant_mode(routed):
        y = graph.record(lambda: work(x, count))
        assert graph.replayable
        for _ in range(3):
            wanted, litter = work(x.normal_(), count.clone()), churn()
            assert not torch.equal(y, wanted)
            graph.replay()
            assert torch.equal(y, wanted)
            assert all(piece.isnan().all() for piece in litter)
    assert count == 4


@pytest.mark.parametrize(
    "look", [torch.Tensor.tolist, lambda x: x[0].item(), lambda x: bool(x[0]), lambda x: x[x[0]]]
)
def test_work_that_looks_at_values_is_not_replayable(look):
    graph = CPUGraph()
    graph.record(lambda: look(torch.arange(3)))
    assert not graph.replayable
