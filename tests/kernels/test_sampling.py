import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process as processors

from nvfp4kit.kernels.sampling import penalize, sample, sample_torch

# temperature, top_k, top_p, min_p
SETTINGS = [
    (0, 5, 0.5, 0), (1, 0, 1, 0), (0.6, 50, 1, 0), (0.6, 0, 0.9, 0), (1.5, 0, 1, 0.1),
    (0.8, 40, 0.7, 0.02), (1e-35, 0, 0.9, 0), (1e6, 1, 1, 0), (1, 0, 1e-9, 0), (2, 10**6, 0.3, 0),
]  # fmt: skip


def inputs(settings, device="cpu"):
    draws = torch.rand(len(settings), dtype=torch.float64, device=device)
    return torch.tensor(settings, dtype=torch.float32, device=device), draws


@pytest.mark.parametrize("vocabulary", [77, 20_001, 32_768])
def test_it_matches_the_twin_and_a_row_is_the_same_alone(vocabulary, device, dtype):
    settings, draws = inputs(SETTINGS * 3, device)
    logits = (torch.randn(len(draws), vocabulary, device=device) * 3).to(dtype)
    logits[:10] = logits[:10].round()
    logits[10:20] -= 30
    logits[:, ::7] = -torch.inf
    together = sample(logits, settings, draws)
    assert torch.equal(together, sample_torch(logits, settings, draws))
    for row in zip(*(x.split(1) for x in (logits, settings, draws, together)), strict=True):
        assert torch.equal(sample(*row[:3]), row[3])


@pytest.mark.parametrize("setting", SETTINGS[1:6], ids=str)
def test_even_draws_give_the_distribution_of_transformers(setting, device):
    temperature, top_k, top_p, min_p = setting
    scores = logits = torch.randn(1, 77, device=device) * 2
    for processor in (
        processors.TemperatureLogitsWarper(float(temperature)),
        processors.TopKLogitsWarper(top_k or 77),
        processors.TopPLogitsWarper(top_p),
        processors.MinPLogitsWarper(min_p),
    ):
        scores = processor(None, scores)
    settings, _ = inputs([setting] * 4000, device)
    draws = (torch.arange(4000, device=device).double() + 0.5) / 4000
    counts = sample(logits.expand(4000, -1), settings, draws).bincount(minlength=77)
    assert (counts - 4000 * scores.softmax(1)[0]).abs().max() < 1.01
    assert not counts[scores[0].isinf()].any()


@given(
    st.lists(st.sampled_from([-torch.inf, -2.0, -0.0, 0.0, 1.0]), min_size=1, max_size=40),
    st.integers(0, 45),
    st.sampled_from([0.013, 0.477, 0.931, 1.0]),
    st.sampled_from([0.0, 0.3137, 0.7713, 1 - 2**-53]),
)
def test_ties_and_the_ends_of_the_draw(values, top_k, top_p, draw):
    logits, draws = torch.tensor([values]), torch.tensor([draw], dtype=torch.float64)
    settings = torch.tensor([[1.0, top_k, top_p, 0]])
    assert sample(logits, settings, draws) == sample_torch(logits, settings, draws)


def test_rows_that_are_no_distribution_are_flagged(device, dtype):
    logits = torch.zeros(4, 20_001, device=device, dtype=dtype)
    logits[0, -1], logits[1, 9], logits[2], logits[3, [5000, 9000]] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        99,
    )
    assert sample(logits).tolist() == [-1, -1, -1, 5000]
    assert sample(logits, *inputs([(1, 1, 0.9, 0)] * 4, device)).tolist() == [-1, -1, -1, 5000]


def test_the_repetition_penalty_is_that_of_transformers(device):
    logits = torch.randn(2, 9, device=device)
    history = torch.tensor([[0, 8, 8, 3], [2, 1, -1, -1]], device=device)
    found = penalize(logits, history, torch.tensor([1.3, 0.5], device=device))
    for row, penalty in enumerate([1.3, 0.5]):
        processor = processors.RepetitionPenaltyLogitsProcessor(penalty)
        wanted = processor(history[row][history[row] >= 0][None], logits[row][None])
        torch.testing.assert_close(found[row], wanted[0])


@pytest.mark.parametrize("length", [1, 1000, 1025, 150_001])
def test_greedy_is_torchs_argmax_with_ties(length, device, dtype):
    x = torch.randint(-3, 4, (5, length)).to(dtype)
    x[0], x[1], x[2] = -torch.rand(length) - 1, torch.randn(length), -0.0
    x[2, -1], x[3, -1] = 0.0, 9
    assert torch.equal(sample(x.to(device)).cpu(), x.argmax(1))
