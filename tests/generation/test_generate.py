import copy
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nvfp4kit
from nvfp4kit import NVFP4KitError, generate
from nvfp4kit.generation.engine import STEP_TOKENS
from nvfp4kit.generation.program import Program, program_of
from nvfp4kit.generation.text import TextStream
from tiny_models import build, byte_tokenizer, convert, edit_tensors, save

PROMPTS = [
    "a",
    "The quick brown fox jumps over the lazy dog, twice.",
    "Hello there",
    "Hello again!",
]
TOKENIZER = byte_tokenizer()


def assert_scored_like_generated(model, prompts, **options):
    completions = generate(model, prompts, return_logits=True, stop_tokens=(), **options)
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([TOKENIZER.encode(prompt) + completion.tokens[:-1]], device=model.device)
        with torch.no_grad():
            assert torch.equal(completion.logits, model(ids).logits[0, -len(completion.tokens) :])


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2", "qwen3_moe"]
)
def test_logits_have_the_bits_of_a_plain_forward_pass(family, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family, wide=True)[1], device, "bfloat16")
    assert program_of(model)
    assert_scored_like_generated(model, PROMPTS, max_new_tokens=8, temperature=1.0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("rounds_inputs", [False, True])
def test_cpu_steps_replay_also_for_later_prompts(family, rounds_inputs, checkpoints):
    model = nvfp4kit.load(checkpoints(family)[1], "cpu")
    for layer in model.modules():
        if isinstance(layer, nvfp4kit.NVFP4Linear):
            layer.rounds_inputs, layer.input_global_scale = rounds_inputs, torch.tensor([100.0])
    assert_scored_like_generated(model, PROMPTS[:2], max_new_tokens=8)
    with mock.patch.object(
        Program, "__call__", autospec=True, side_effect=Program.__call__
    ) as passes:
        assert_scored_like_generated(model, PROMPTS[2:], max_new_tokens=8)
    assert passes.call_count == 1  # the prefill


def test_long_prompts_in_pieces_keep_their_bits(checkpoints, device, dtype, monkeypatch):
    monkeypatch.setitem(STEP_TOKENS, device, 200)
    model = nvfp4kit.load(checkpoints()[1], device, dtype)
    assert_scored_like_generated(model, ["words " * 85, "ab"], max_new_tokens=8)


def test_siblings_with_unequal_scales_keep_their_own(packed, device):
    edit_tensors(packed, lambda t: t["model.layers.0.self_attn.k_proj.weight_global_scale"].mul_(3))
    assert_scored_like_generated(nvfp4kit.load(packed, device), PROMPTS[:2], max_new_tokens=3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_text_depends_only_on_the_prompt_and_its_seed(family, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family)[1], device)
    options = {"max_new_tokens": 12, "temperature": 0.9, "top_p": 0.95, "top_k": 200}
    together = generate(model, PROMPTS, seed=[5, 6, 7, 8], **options)
    assert together == [generate(model, p, seed=s, **options) for s, p in enumerate(PROMPTS, 5)]
    assert together[0] != generate(model, PROMPTS[0], seed=6, **options)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_tokens_stop_tokens_and_streaming(family, checkpoints, device):
    model, pieces = nvfp4kit.load(checkpoints(family)[1], device), {0: "", 1: ""}
    ids = torch.tensor([TOKENIZER.encode(PROMPTS[2])], device=device)
    theirs = model.generate(ids, max_new_tokens=9, do_sample=False, pad_token_id=0)[
        0, ids.shape[1] :
    ]
    assert generate(model, ids[0], max_new_tokens=9).tokens == theirs.tolist()
    options = {"max_new_tokens": 9, "temperature": 1.0, "seed": [1, 2]}
    free = generate(model, PROMPTS[:2], stop_tokens=(), **options)
    stopped = generate(
        model,
        PROMPTS[:2],
        stop_tokens=[free[0].tokens[3]],
        stream=lambda i, text: pieces.update({i: pieces[i] + text}),
        **options,
    )
    assert (stopped[0].tokens, stopped[0].finish_reason) == (free[0].tokens[:4], "stop")
    assert stopped[0].text == TOKENIZER.decode(free[0].tokens[:3])
    assert stopped[1] == free[1]
    assert list(pieces.values()) == [completion.text for completion in stopped]


def test_chat_goes_through_the_template(packed):
    model, options = nvfp4kit.load(packed, "cpu"), {"max_new_tokens": 4, "temperature": 1.0}
    wanted = generate(model, "<user>Hi<assistant>", **options)
    assert generate(model, "Hi", chat=True, **options) == wanted
    assert generate(model, [{"role": "user", "content": "Hi"}], **options) == wanted
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert generate(model, [{"role": "user", "content": parts}], **options) == wanted
    of_parts = byte_tokenizer()
    of_parts.chat_template = of_parts.chat_template.replace("m.content", "m.content[0].text")
    assert generate(model, "Hi", chat=True, tokenizer=of_parts, **options) == wanted


def test_each_prompt_stops_at_the_models_limit(tmp_path):
    source = save(build("gpt2", max_position_embeddings=16), tmp_path / "source")
    model = nvfp4kit.load(convert(source, tmp_path / "out"), "cpu")
    assert [len(c.tokens) for c in generate(model, PROMPTS[::2], max_new_tokens=9)] == [9, 5]
    with pytest.raises(NVFP4KitError, match="leaves no room"):
        generate(model, PROMPTS[1])


def test_threads_can_share_a_model(packed, device):
    model, found = nvfp4kit.load(packed, device), {}
    wanted = dict(zip(PROMPTS, generate(model, PROMPTS, max_new_tokens=20), strict=True))
    threads = [
        threading.Thread(
            target=lambda p=p: found.update({p: generate(model, p, max_new_tokens=20)})
        )
        for p in PROMPTS
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == wanted


def sentencepiece_like():
    """As Llama 2's: it spells rare characters as bytes, and strips a text's first space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer, kinds = tokenizers.normalizers.Replace(" ", "▁"), tokenizers.decoders
    steps = kinds.Replace("▁", " "), kinds.ByteFallback(), kinds.Fuse(), kinds.Strip(" ", 1)
    core.decoder = kinds.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def streamed(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, torch.tensor(tokenizer.encode(prompt, add_special_tokens=False)))
    return [*map(stream.add, tokens), stream.flush()]


@pytest.mark.parametrize(
    "tokenizer",
    [TOKENIZER, sentencepiece_like(), transformers.ByT5Tokenizer()],
    ids=["byte-level", "byte fallback", "no Rust backend"],
)
@given(st.sampled_from(["日本", "é€", "a a", "🙂"]), st.text(" aA語é🙂\n", max_size=12))
def test_streamed_text_is_the_continuation_in_whole_characters(tokenizer, prompt, text):
    *pieces, rest = streamed(tokenizer, prompt, tokenizer.encode(text, add_special_tokens=False))
    assert ("".join(pieces), rest) == (text, "")


@pytest.mark.parametrize("tokenizer", [TOKENIZER, sentencepiece_like()], ids=["level", "fallback"])
def test_a_broken_character_spoils_no_other(tokenizer):
    whole, cut = tokenizer.encode("語"), tokenizer.encode("語")[:1]
    assert "".join(streamed(tokenizer, "日本", whole + cut)) == "語\ufffd"
    tokens = whole + cut + tokenizer.encode(" a語</s>")
    assert "".join(streamed(tokenizer, "日本", tokens)) == "語\ufffd a語</s>"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"top_k": 3}], ids=str)
def test_one_nan_among_the_logits_is_an_error(family, options, checkpoints, device):
    model = nvfp4kit.load(checkpoints(family)[1], device)
    model.lm_head.weight.data[200] = torch.nan
    with pytest.raises(NVFP4KitError, match="logits are NaN"):
        generate(model, [1, 2], **options)


def test_top_p_or_top_k_alone_samples_and_arrays_serve_as_lists(packed):
    model = nvfp4kit.load(packed, "cpu")
    ids, options = [[1, 2], [3, 4]], {"max_new_tokens": np.int64(5), "stop_tokens": np.array([9])}
    for cut in ({"top_p": 0.9}, {"top_k": 50}):
        wanted = generate(model, ids, temperature=1, seed=[1, 2], **cut, **options)
        assert wanted != generate(model, ids, **options)
        for kind in (tuple, np.array, torch.tensor, lambda x: list(np.array(x))):
            assert generate(model, kind(ids), seed=kind([1, 2]), **cut, **options) == wanted


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [("", {}, "empty"), ([1, 999], {}, "from 0 to 274"), ("a", {"temperature": -1}, "temperature"),
     ("a", {"stop_tokens": ["two"]}, "must be one token"), ("a", {"seed": [1, 2]}, "seed"),
     ("a", {"seed": 1.5}, "seed must be"), ("a", {"stop_tokens": [None]}, "stop_tokens must be"),
     (None, {}, "prompts must be"), (["a", 3], {}, "prompts must be"), (b"a", {}, "not bytes"),
     ([1, "a"], {}, "token ids must"), ([0.5], {}, "token ids must"),
     ("a", {"top_k": "2"}, "top_k must be"),
     ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], {}, "holds 'image'"),
     ([{"role": "user", "content": "a", "images": ["a.png"]}], {}, "holds 'images'"),
     ([{"from": "human", "value": "a"}], {}, 'needs a "role"'),
     ("a", {"max_new_tokens": 0}, "max_new_tokens"), ("a\udcff", {}, "not valid Unicode")],
)  # fmt: skip
def test_bad_arguments_are_named(prompt, options, message, checkpoints):
    with pytest.raises(NVFP4KitError, match=message):
        generate(nvfp4kit.load(checkpoints()[1], "cpu"), prompt, **options)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str
)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_transformers_generate_gives_the_same_bits_with_fast_steps(
    options, family, checkpoints, device
):
    """Enough tokens that the static cache has to grow, with left padding in the batch."""
    fast = nvfp4kit.load(checkpoints(family)[1], device, "bfloat16")
    slow, fast = fast, copy.deepcopy(fast)
    del slow.forward
    ids = torch.randint(
        1, 256, (1 if "prompt_lookup_num_tokens" in options else 2, 90), device=device
    )
    ids[1:, :5] = 0
    options = options | {
        "min_new_tokens": 8 if options else 170,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    options |= {
        "max_new_tokens": options["min_new_tokens"],
        "attention_mask": ids > 0,
        "pad_token_id": 0,
    }
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as spy:
        wanted = slow.generate(ids, **options)
        assert not spy.called
        found = fast.generate(ids, **options)
    assert spy.called or "prompt_lookup_num_tokens" in options
    assert torch.equal(found.sequences, wanted.sequences)
    assert torch.equal(torch.stack(found.logits), torch.stack(wanted.logits))


def test_a_dropped_model_is_freed_at_once(packed):
    model = nvfp4kit.load(packed, "cpu")
    generate(model, "a", max_new_tokens=6, stop_tokens=())
    weights = weakref.ref(model.lm_head.weight)
    del model
    assert weights() is None
