"""Requests with images run in the engine, with the bits that `model(...)` gives each alone."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import nvfp4kit
import tiny_vision
from nvfp4kit import kernels
from nvfp4kit.generation import fallback, prefill
from nvfp4kit.generation.program import program_of
from tiny_vision import FAMILIES, IMAGE, VIDEO, by_token, chat, inputs_of, picture

LONG = "A preamble that fills more than a page of the cache. " * 3
PROMPTS = [
    chat(LONG, picture(0, 96, 64), "What is this?", LONG),
    chat(LONG, picture(1, 96, 64), "What is this?", LONG),  # the same tokens
    chat(LONG, "Text alone."),
    chat(LONG, picture(0, 96, 64), "And what else?"),
    chat("One", picture(1, 32, 80), "and two", picture(2, 64, 64)),
]
# A plain pass would want an image for a placeholder among the new tokens.
OPTIONS = {"max_new_tokens": 6, "stop_tokens": [IMAGE, VIDEO], "return_logits": True}


class Loaded:
    def __init__(self, folder, family, *args, **options):
        self.model = nvfp4kit.load(folder, *args, **options)
        self.processor = tiny_vision.processor(family, folder)

    def generate(self, prompts, **options):
        return nvfp4kit.generate(self.model, prompts, processor=self.processor, **OPTIONS | options)

    @torch.no_grad()
    def logits(self, prompt, tokens):
        """Of one plain pass over the prompt and all but the last of the tokens."""
        inputs = inputs_of(self.model, self.processor, prompt)
        ids = inputs["input_ids"]
        for name in filter(by_token, inputs):
            inputs[name] = F.pad(inputs[name], (0, len(tokens) - 1), value="type" not in name)
        inputs["input_ids"][0, ids.shape[1] :] = ids.new_tensor(tokens[:-1])
        return self.model(**inputs).logits[0]

    def assert_like_forward(self, prompts, completions):
        for index, (prompt, done) in enumerate(zip(prompts, completions, strict=True)):
            wanted = self.logits(prompt, done.tokens)[-len(done.tokens) :]
            assert torch.equal(done.logits.to(wanted.device), wanted), index


@pytest.fixture
def load(tmp_path_factory, device):
    def load(family, **options):
        folder = tiny_vision.packed(tmp_path_factory, family)
        return Loaded(folder, family, device, "bfloat16", **options)

    return load


@pytest.fixture
def reads():
    with mock.patch.object(prefill, "Prefill", wraps=prefill.Prefill) as spy:
        yield spy


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "run", lambda *_: pytest.fail("the engine did not run them"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_has_the_bits_of_plain_passes(family, load, no_fallback):
    loaded = load(family)
    found = loaded.generate(PROMPTS)
    loaded.assert_like_forward(PROMPTS, found)
    assert not torch.equal(found[0].logits, found[1].logits)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_preemption_drafts_and_running_ahead_change_nothing(family, load, no_fallback, monkeypatch):
    loaded, prompts = load(family), [chat(picture(seed), "x" * 85) for seed in range(3)]
    options = {"max_new_tokens": 24, "temperature": 1.0, "return_logits": False, "logprobs": True}
    options["stop_tokens"] = ()
    wanted = [loaded.generate(prompt, **options) for prompt in prompts]
    monkeypatch.setattr("nvfp4kit.generation.engine.RUNS_AHEAD", {"cpu", "cuda"})
    program = program_of(loaded.model)
    page, slot = sum(x.page_bytes for x in program.layers), sum(x.nbytes for x in program.states)
    write = prefill.Prefill.write
    with mock.patch.object(prefill.Prefill, "write", autospec=True, side_effect=write) as writes:
        assert loaded.generate(prompts, max_cache_bytes=4 * page + 3 * slot, **options) == wanted
    assert writes.call_count > len(prompts)
    assert loaded.generate(prompts, draft=load(family).model, **options) == wanted


def test_samples_and_other_questions_read_an_image_once(load, reads):
    loaded = load("qwen3_vl")
    found = loaded.generate(PROMPTS[:4], n=3, temperature=1.0, seed=1)
    assert reads.call_count == 2
    loaded.assert_like_forward(PROMPTS[:4], [samples[2] for samples in found])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_later_call_reuses_the_same_image_and_no_other(family, load, reads):
    loaded, prompts = load(family), [PROMPTS[index] for index in (0, 3, 1)]
    found = [loaded.generate(prompt, reuse_cache=True) for prompt in prompts]
    assert reads.call_count == 2
    loaded.assert_like_forward(prompts, found)


def test_the_prompt_is_scored_and_one_token_may_be_all(load):
    loaded, prompt = load("qwen2_5_vl"), PROMPTS[4]
    short, done = loaded.generate(
        [prompt] * 2, prompt_logprobs=[False, True], max_new_tokens=[1, 2]
    )
    ids = inputs_of(loaded.model, loaded.processor, prompt)["input_ids"][0, 1:, None]
    scores = kernels.log_softmax(loaded.logits(prompt, done.tokens)[: len(ids)].float())
    assert done.prompt_logprobs == scores.gather(1, ids)[:, 0].tolist()
    assert short.tokens == done.tokens[:1]


def test_a_quantized_cache_takes_the_images_keys(load, no_fallback):
    loaded = load("gemma4", kv_cache="nvfp4")
    loaded.assert_like_forward(PROMPTS[3:], loaded.generate(PROMPTS[3:]))


def test_a_model_that_the_steps_cannot_continue_takes_transformers_loop(load, monkeypatch):
    loaded = load("qwen3_vl")
    monkeypatch.setattr(prefill, "offsets_of", lambda _: None)
    with mock.patch.object(fallback, "run", wraps=fallback.run) as loop:
        loaded.assert_like_forward(PROMPTS[2:], loaded.generate(PROMPTS[2:]))
    assert [request.index for request in loop.call_args.args[1]] == [1, 2]
