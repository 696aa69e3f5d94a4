"""Generation for a model that has no program. A hook is enough to make it one."""

import pytest
import torch
import transformers

from nvfp4kit import NVFP4KitError, generate
from nvfp4kit.invariance.model import make_invariant
from tiny_models import build

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
OPTIONS = {"temperature": 1.0, "stop_tokens": (), "return_logits": True}


def hooked(model):
    """The model, and the batch size of each of its calls."""
    make_invariant(model.requires_grad_(False))
    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda _, x, __: sizes.append(len(x[0])))
    return model, sizes


def assert_as_alone(model, prompts, together, counts):
    for prompt, done, count in zip(prompts, together, counts, strict=True):
        alone = generate(model, prompt, max_new_tokens=count, **OPTIONS)
        assert torch.equal(done.logits, alone.logits)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_prompts_near_the_limit_stay_batched_and_finished_rows_leave(family, device):
    model, sizes = hooked(build(family, max_position_embeddings=32).to(device))
    prompts = [list(range(length)) for length in (30, 27, 29)]
    together = generate(model, prompts, max_new_tokens=[2, 5, 3], **OPTIONS)
    assert sizes[-5:] == [3, 3, 2, 1, 1]
    assert_as_alone(model, prompts, together, [2, 5, 3])


def test_a_request_that_can_never_fit_is_refused_before_any_work():
    model, sizes = hooked(build("llama"))
    token_bytes = 2 * 2 * 2 * 16 * 4
    with pytest.raises(NVFP4KitError, match=f"prompt 1, .* needs {49 * token_bytes:,} bytes"):
        generate(model, [[1], [1] * 40], max_new_tokens=10, max_cache_bytes=48 * token_bytes)
    assert not sizes


def test_a_sliding_window_bounds_what_a_request_needs():
    model, _ = hooked(build("mistral"))
    done = generate(model, [1] * 40, max_new_tokens=2, max_cache_bytes=12 * 512, **OPTIONS)
    assert len(done.tokens) == 2


def test_an_encoder_counts_no_padding():
    config = transformers.BartConfig(
        vocab_size=64, d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.3,
    )  # fmt: skip
    model, _ = hooked(transformers.BartForConditionalGeneration(config).eval())
    together = generate(model, [[5] * 9, [6, 7]], max_new_tokens=3, **OPTIONS)
    alone = generate(model, [6, 7], max_new_tokens=3, **OPTIONS)
    torch.testing.assert_close(together[1].logits, alone.logits)


@pytest.mark.parametrize("lengths", [(5, 5, 5), (7, 3, 4)], ids=["alike", "unlike"])
@pytest.mark.parametrize("family", ["recurrent_gemma", "mamba"])
def test_recurrent_state_stays_with_its_row(family, lengths):
    changes = {"block_types": ["recurrent", "attention"]} if family == "recurrent_gemma" else {}
    model, _ = hooked(build(family, pad_token_id=258, **changes))
    prompts, counts = [[length + row] * length for row, length in enumerate(lengths)], [2, 5, 4]
    together = generate(model, prompts, max_new_tokens=counts, **OPTIONS)
    assert_as_alone(model, prompts, together, counts)
