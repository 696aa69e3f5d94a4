"""A vision-language model's logits keep their bits with images in the batch."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import nvfp4kit
import tiny_vision
from nvfp4kit.generation.steps import _Stepper
from support import real_model, relative_error
from tiny_models import convert
from tiny_vision import FAMILIES, by_token, chat, inputs_of, picture

pytestmark = pytest.mark.filterwarnings("error::nvfp4kit.invariance.model.InvarianceWarning")
PROMPTS = [
    chat(picture(0, 96, 64), "What is this?"),
    chat("Text alone, and of some length."),
    chat("One", picture(1, 32, 80), "and two", picture(2, 64, 64), "differ."),
]


@pytest.fixture
def folders(tmp_path_factory):
    return functools.partial(tiny_vision.packed, tmp_path_factory)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def batched(rows):
    """Tokens are padded on the left, and pixels on the right."""
    batch = {}
    for name in {name for row in rows for name in row}:
        if by_token(name):
            parts = [row.get(name, row["input_ids"] * 0) for row in rows]
        else:
            parts = [row[name] for row in rows if name in row]
        most = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        for index, part in enumerate(parts):
            gaps = [size - own for size, own in zip(most, part.shape[1:], strict=True)][::-1]
            sides = [(gap, 0) if by_token(name) else (0, gap) for gap in gaps]
            parts[index] = F.pad(part, sum(sides, ()))
        batch[name] = torch.cat(parts)
    return batch


def cache_of(output):
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}


def assert_invariant(model, rows):
    batch = batched(rows)
    together = model(**batch, use_cache=True)
    mask = F.pad(batch["attention_mask"], (0, 1), value=1)
    step = model(input_ids=mask[:, -1:], attention_mask=mask, **cache_of(together)).logits
    for index, row in enumerate(rows):
        longer = {
            name: F.pad(x, (0, 1), value="type" not in name) if by_token(name) else x
            for name, x in row.items()
        }
        alone = model(**longer).logits[0]
        assert torch.equal(together.logits[index, 1 - len(alone) :], alone[:-1]), index
        assert torch.equal(step[index], alone[-1:]), index


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_images_in_the_batch_change_no_bit(family, dtype, folders, device):
    model = nvfp4kit.load(folders(family), device, dtype)
    processor = tiny_vision.processor(family, folders(family))
    assert_invariant(model, [inputs_of(model, processor, prompt) for prompt in PROMPTS])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_transformers_own(family, folders, tmp_path):
    model = nvfp4kit.load(folders(family), "cpu")
    dense = nvfp4kit.convert(folders(family), tmp_path / "dense", layout="dense")
    twin = type(model).from_pretrained(dense, attn_implementation="eager")
    inputs = inputs_of(model, tiny_vision.processor(family, folders(family)), PROMPTS[2])
    assert relative_error(model(**inputs).logits, twin(**inputs).logits) < 1e-4


def test_the_real_model_is_invariant_with_images(device, tmp_path):
    source = real_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = nvfp4kit.load(convert(source, tmp_path / "out"), device)
    processor = tiny_vision.processor("idefics3", tmp_path / "out")
    # One small tile for each image, or the tower would take minutes on a CPU.
    processor.image_processor.do_image_splitting = False
    processor.image_processor.max_image_size, processor.image_seq_len = {"longest_edge": 128}, 4
    assert_invariant(model, [inputs_of(model, processor, PROMPTS[index]) for index in (0, 2)])


@pytest.fixture
def qwen(folders, device):
    model = nvfp4kit.load(folders("qwen3_vl"), device)
    processor = tiny_vision.processor("qwen3_vl", folders("qwen3_vl"))
    return model, [inputs_of(model, processor, prompt) for prompt in PROMPTS]


def test_rotary_offsets_stay_with_their_conversation(qwen):
    model, rows = qwen
    token = rows[0]["input_ids"][:, :1]
    wanted = [model(token, **cache_of(model(**row, use_cache=True))).logits for row in rows]
    caches = [cache_of(model(**row, use_cache=True)) for row in rows]
    for copied in (copy.deepcopy(model), model):
        for cache, logits in zip(copy.deepcopy(caches), wanted, strict=True):
            assert torch.equal(copied(token, **cache).logits, logits)


def test_transformers_generate_continues_with_its_caches_offsets(qwen):
    model, rows = qwen
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**rows[0], max_new_tokens=4, **options)
    first = model.generate(**rows[0], max_new_tokens=2, **options)
    model.generate(**rows[2], max_new_tokens=1, **options)
    rest = model.generate(first.sequences, **cache_of(first), max_new_tokens=2, **options)
    assert torch.equal(torch.stack(rest.logits), torch.stack(wanted.logits[2:]))


def test_an_image_may_come_in_a_later_chunk(qwen):
    model, (_, _, row) = qwen
    ids, types, (first, second) = row["input_ids"], row["mm_token_type_ids"], row["image_grid_thw"]
    cut = int(types[0].diff().nonzero()[1]) + 3
    pixels = row["pixel_values"].split([first.prod(), second.prod()])
    logits, cache = [], {}
    for own, patches, grid in zip(
        (slice(cut), slice(cut, None)), pixels, (first, second), strict=True
    ):
        output = model(
            ids[:, own], mm_token_type_ids=types[:, own], pixel_values=patches,
            image_grid_thw=grid[None], use_cache=True, **cache,
        )  # fmt: skip
        logits, cache = [*logits, output.logits], cache_of(output)
    assert torch.equal(torch.cat(logits, 1), model(**row).logits)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_transformers_generate_replays_its_steps_after_images(family, folders, device):
    model = nvfp4kit.load(folders(family), device)
    processor = tiny_vision.processor(family, folders(family))
    batch = batched([inputs_of(model, processor, prompt) for prompt in PROMPTS])
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(_Stepper, "step", autospec=True, side_effect=_Stepper.step) as steps:
        found = model.generate(**batch, max_new_tokens=5, **options).logits
    assert steps.call_count == 4
    model.lm_head.register_forward_hook(lambda *_: None)  # A hooked model is not replayed.
    wanted = model.generate(**batch, max_new_tokens=5, **options).logits
    assert torch.equal(torch.stack(found), torch.stack(wanted))
