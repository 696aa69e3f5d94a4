"""A request's result depends on that request alone, whatever the engine does with it."""

import random
import threading
from unittest import mock

import pytest
import torch

import nvfp4kit
from nvfp4kit import NVFP4KitError, generate
from nvfp4kit.generation import engine, scheduler, speculation
from nvfp4kit.generation.program import program_of
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.runner import Runner
from nvfp4kit.kernels.paged import PAGE
from support import SHARED, needs_shared, relative_error
from tiny_models import byte_tokenizer

PROMPTS = [list(range(3, 3 + length)) for length in (1, 40, 7, 23, 64)]
FREE = {"stop_tokens": ()}


@pytest.fixture(scope="module")
def model(checkpoints, device):
    return nvfp4kit.load(checkpoints()[1], device)


@pytest.fixture(params=["engine", "transformers"])
def either_loop(request, model):
    """A hook sends a model through transformers' loop."""
    hook = model.register_forward_hook(lambda *_: None)
    if request.param == "engine":
        hook.remove()
    yield model
    hook.remove()


@pytest.fixture
def steps(monkeypatch):
    """The pieces of each step that runs."""
    seen, logits = [], Runner.logits

    def spy(runner, pieces, pending):
        seen.append(pieces)
        return logits(runner, pieces, pending)

    monkeypatch.setattr(Runner, "logits", spy)
    return seen


@torch.no_grad()
def forward(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0]


def page_bytes(model):
    return sum(layer.page_bytes for layer in program_of(model).layers)


def tokens_computed(steps):
    return sum(len(piece.ids) for pieces in steps for piece in pieces)


@pytest.mark.parametrize("seed", range(8))
def test_random_schedules_keep_the_bits_of_a_request_alone(seed, checkpoints, device, monkeypatch):
    chance = random.Random(seed)
    family = ["llama", "gemma3_text", "qwen3_moe", "mistral"][seed % 4]
    model = nvfp4kit.load(checkpoints(family, wide=device == "cuda")[1], device, "bfloat16")
    monkeypatch.setattr(engine, "RUNS_AHEAD", {device} if seed % 3 else set())
    monkeypatch.setitem(engine.STEP_TOKENS, device, chance.choice([37, 150, 700]))
    monkeypatch.setattr(engine, "FIRST_TOKENS", 1)
    monkeypatch.setattr(scheduler, "MOST_ROWS", 50)
    stem = [chance.randrange(4) for _ in range(300)]
    prompts = [
        stem[: chance.choice([1, 120, PAGE, 250, 2 * PAGE])] + stem[: chance.choice([0, 0, 3])]
        for _ in range(7)
    ]
    options = {
        "max_new_tokens": [chance.randint(1, 30) for _ in prompts],
        "temperature": [chance.choice([0, 0.1, 1]) for _ in prompts],
        "prompt_logprobs": [chance.random() < 0.2 for _ in prompts],
        "seed": list(range(len(prompts))),
        "stop_tokens": range(0, 275, 30),
    }
    done = generate(
        model, prompts, return_logits=True, max_batch_size=chance.randint(2, 7), **options,
        max_cache_bytes=page_bytes(model) * chance.randint(3, 7),
        draft=[None, "ngram", model][seed // 3],
    )  # fmt: skip

    plain = generate(model, prompts, max_batch_size=1, **options)
    for prompt, completion, alone in zip(prompts, done, plain, strict=True):
        assert (completion.tokens, completion.prompt_logprobs) == (
            alone.tokens,
            alone.prompt_logprobs,
        )
        logits = forward(model, prompt + completion.tokens)[len(prompt) - 1 : -1]
        assert torch.equal(completion.logits, logits)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_preempted_request_is_computed_again(runs_ahead, model, steps, monkeypatch):
    monkeypatch.setattr(engine, "RUNS_AHEAD", {model.device.type} if runs_ahead else set())
    prompts = [[token] * (PAGE - 4) for token in (1, 2, 3)]
    options = {"max_new_tokens": 12, "temperature": 1.0, **FREE}
    wanted = generate(model, prompts, **options)
    roomy = tokens_computed(steps)

    assert generate(model, prompts, max_cache_bytes=4 * page_bytes(model), **options) == wanted
    assert tokens_computed(steps) > 2 * roomy
    assert engine._runners[model].cache.pages <= 4


def test_a_batch_past_the_limit_on_logits_still_reads_whole_prompts(model, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_ROWS", 2)
    generate(model, [[token] * 20 for token in range(8)], max_new_tokens=3, **FREE)
    assert len(steps) == 3


@pytest.mark.parametrize(("pages", "batch"), [(8, 6), (7, 3)])
def test_the_default_batch_is_larger_where_the_cache_has_room(
    pages, batch, model, steps, monkeypatch
):
    monkeypatch.setitem(engine.BATCH_SIZE, model.device.type, 3)
    monkeypatch.setitem(engine.ROOMY_BATCH_SIZE, model.device.type, 6)
    generate(model, [[1]] * 9, max_new_tokens=2, max_cache_bytes=pages * page_bytes(model), **FREE)
    assert max(map(len, steps)) == batch


def test_no_request_waits_while_there_is_room(model, steps, monkeypatch):
    monkeypatch.setitem(engine.STEP_TOKENS, model.device.type, 2 * PAGE)
    generate(model, [[token] * PAGE for token in range(12)], max_new_tokens=9, **FREE)
    assert max(map(len, steps)) == 12


@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_chat_reads_each_page_once(runs_ahead, draft, checkpoints, device, steps, monkeypatch):
    monkeypatch.setattr(engine, "RUNS_AHEAD", {device} if runs_ahead else set())
    model, history = nvfp4kit.load(checkpoints()[1], device), [1, 2] * 50
    options = {"max_new_tokens": 40, "return_logits": True, "draft": draft, **FREE}
    for turn in range(3):
        done = generate(model, history, reuse_cache=True, **options)
        assert steps[0][0].start == turn * PAGE
        assert torch.equal(
            done.logits, forward(model, history + done.tokens)[len(history) - 1 : -1]
        )
        history += done.tokens + [turn] * (PAGE - 40)
        steps.clear()


@pytest.mark.parametrize("between", ["step", "drop", "another call", "drafting"])
def test_a_stale_prefix_is_not_reused(between, checkpoints, device):
    model, other = (nvfp4kit.load(checkpoints()[1], device) for _ in range(2))
    prompt, norm = list(range(PAGE + 9)), model.model.layers[0].input_layernorm.weight
    options = {"max_new_tokens": 1, "return_logits": True, "reuse_cache": True}
    generate(model, prompt, **options)
    if between == "step":
        norm.detach().mul_(2)
    elif between == "drop":
        norm.data.mul_(2)
        engine.drop_prefixes(model)
    elif between == "drafting":
        generate(other, prompt[::-1], max_new_tokens=4, draft=model, **FREE)
    else:
        generate(model, prompt[::-1], max_new_tokens=1)
    assert torch.equal(generate(model, prompt, **options).logits[0], forward(model, prompt)[-1])


def test_samples_share_their_prompts_pages_but_calls_do_not(model, steps):
    for _ in range(2):
        generate(model, [5] * 2 * PAGE, n=4, max_new_tokens=1)
    assert tokens_computed(steps) == 2 * (2 * PAGE + 3)


def test_memory_follows_the_tokens_in_flight_and_is_given_back(model):
    nvfp4kit.free_cache(model)
    generate(model, PROMPTS * 8, max_new_tokens=1900, stop_tokens=range(275), max_batch_size=4)
    assert 0 < engine._runners[model].cache.pages <= 4 * 3
    nvfp4kit.free_cache(model)
    assert model not in engine._runners


def test_a_request_keeps_no_logits_but_its_own(model):
    with mock.patch.object(Request, "add", autospec=True, side_effect=Request.add) as add:
        generate(model, PROMPTS, max_new_tokens=2, return_logits=[True] + [False] * 4, **FREE)
    kept = [call.args[2] for call in add.call_args_list if call.args[2] is not None]
    assert [row.untyped_storage().nbytes() for row in kept] == [kept[0].nbytes] * 2


def test_a_request_that_can_never_fit_is_named(model):
    with pytest.raises(NVFP4KitError, match="prompt 1, with 40 tokens"):
        generate(model, PROMPTS[:2], max_new_tokens=100, max_cache_bytes=page_bytes(model))


def test_ctrl_c_leaves_the_model_usable(either_loop):
    wanted = generate(either_loop, PROMPTS, max_new_tokens=9)
    interrupt = mock.Mock(side_effect=[None] * 6 + [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        generate(either_loop, PROMPTS, max_new_tokens=9, progress=interrupt)
    assert generate(either_loop, PROMPTS, max_new_tokens=9) == wanted


def test_progress_ends_at_its_total_also_after_stops(either_loop):
    progress = mock.Mock()
    generate(
        either_loop,
        PROMPTS,
        max_new_tokens=9,
        temperature=1,
        stop_tokens=range(99),
        progress=progress,
    )
    assert progress.call_args.args == ("Generating", 45, 45)


def test_each_request_has_its_own_settings(either_loop):
    settings = {
        "max_new_tokens": [30, 2, 17, 9, 5], "temperature": [0, 1, 0.7, 1.2, 0],
        "top_p": [1, 0.9, 1, 0.5, 1], "top_k": [None, 5, None, 50, None], "seed": [1, 2, 3, 4, 5],
        "min_p": [0, 0, 0.5, 0, 0], "repetition_penalty": [1.5, 1, 1, 2, 1],
        "logprobs": [True, False, True, False, False], "top_logprobs": [0, 2, 3, 0, 0],
        "stop_tokens": [[], [], list(range(40)), [], None], "stop": [[], [], [], ["a", "b"], []],
    }  # fmt: skip
    together = generate(either_loop, PROMPTS, max_batch_size=3, **settings)
    for index, prompt in enumerate(PROMPTS):
        own = {name: values[index] for name, values in settings.items()}
        assert together[index] == generate(either_loop, prompt, **own)


def test_logprobs_are_the_trainers(either_loop):
    prompt = PROMPTS[2]
    asked = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True}
    done = generate(either_loop, prompt, max_new_tokens=12, temperature=0.7, **asked, **FREE)

    ids = prompt + done.tokens
    scores = nvfp4kit.kernels.log_softmax(forward(either_loop, ids)[:-1].float())
    assert done.prompt_logprobs + done.logprobs == scores[range(len(ids) - 1), ids[1:]].tolist()
    best = scores[-1].topk(3)
    assert list(done.top_logprobs[-1].items()) == list(
        zip(best.indices.tolist(), best.values.tolist(), strict=True)
    )


def test_repetition_penalty_is_transformers(model):
    ids = torch.tensor([PROMPTS[2]], device=model.device)
    theirs = model.generate(ids, max_new_tokens=20, repetition_penalty=1.3, eos_token_id=None)
    for draft in (None, model):
        done = generate(
            model, PROMPTS[2], max_new_tokens=20, repetition_penalty=1.3, draft=draft, **FREE
        )
        assert done.tokens == theirs[0, 7:].tolist()
    assert done.tokens != generate(model, PROMPTS[2], max_new_tokens=20, **FREE).tokens


def test_samples_differ_and_only_a_seed_repeats_them(model):
    def samples(**options):
        return generate(model, PROMPTS[2], temperature=1, max_new_tokens=12, **FREE, **options)

    first = samples(n=4)
    assert len({tuple(sample.tokens) for sample in first}) == 4
    assert first == samples(n=4)
    assert first[0] == samples()
    assert samples(seed=None) != samples(seed=None)
    assert [len(own) for own in generate(model, PROMPTS[:2], n=[1, 3], max_new_tokens=1)] == [1, 3]


def test_a_stop_string_ends_the_text_and_is_never_streamed(model):
    # These tokens are printable ASCII.
    letters = torch.zeros(275, device=model.device).index_fill_(
        0, torch.arange(90, device=model.device), 50
    )
    with mock.patch.object(model.lm_head, "bias", torch.nn.Parameter(letters)):
        options = {"max_new_tokens": 20, "temperature": 1, "tokenizer": byte_tokenizer()}
        text, pieces = generate(model, "Hi", **options).text, []
        stop = ["never", text[9:12], text[3:5] + "\0"]
        done = generate(
            model, "Hi", stop=stop, stream=lambda _, piece: pieces.append(piece), **options
        )
        assert generate(model, "Hi", stop=text[-2:] + "\0", **options).text == text
    assert (done.text, "".join(pieces)) == (text[:9], text[:9])
    assert (len(done.tokens), done.finish_reason) == (12, "stop")


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_draft_changes_no_token_and_a_good_one_saves_steps(
    temperature, model, checkpoints, steps
):
    options = {"max_new_tokens": 40, "temperature": temperature, "logprobs": True, **FREE}
    plain = generate(model, PROMPTS[:2], **options)
    other = nvfp4kit.load(checkpoints("qwen3")[1], model.device)
    for draft in ("ngram", other):
        assert generate(model, PROMPTS[:2], draft=draft, **options) == plain
    with mock.patch.object(
        engine._Loop, "_launch", autospec=True, side_effect=engine._Loop._launch
    ) as spy:
        assert generate(model, PROMPTS[:2], draft=model, **options) == plain
    assert spy.call_count < 12


def test_an_ngram_draft_copies_what_followed_before():
    owner = mock.Mock(computed=6)
    owner.request = mock.Mock(
        ids=scheduler.array("q", [1, 2, 3, 4, 9, 1, 2]), wanted=7, end=99, finished=False
    )
    assert speculation.NGramDrafter(torch.device("cpu")).drafts([owner]) == {owner: [3, 4]}


@pytest.mark.parametrize(("kv_cache", "share"), [("fp8", 1 / 2), ("nvfp4", 9 / 32)])
def test_a_quantized_cache_is_smaller_and_keeps_generation_equal_to_forward(
    kv_cache, share, checkpoints, device
):
    folder = checkpoints(wide=True)[1]
    plain, model = (nvfp4kit.load(folder, device, "bfloat16", kv_cache=x) for x in (None, kv_cache))

    done = generate(model, PROMPTS[:3], max_new_tokens=5, return_logits=True, **FREE)[1]

    ids = PROMPTS[1] + done.tokens
    assert torch.equal(done.logits, forward(model, ids)[39:-1])
    assert 0 < relative_error(done.logits, forward(plain, ids)[39:-1]) < 0.6
    assert page_bytes(model) == share * page_bytes(plain)


@needs_shared
def test_a_quantized_cache_takes_the_checkpoints_scales_also_in_verify_and_evaluate():
    folder = SHARED / "fixtures" / "llama-ct-mixed-fp8-kv"
    model = nvfp4kit.load(folder, "cpu", kv_cache="fp8")
    scale = model.model.layers[1].self_attn.v_scale.item()
    assert program_of(model).layers[1].value_scale == scale != 1
    assert nvfp4kit.verify(folder, device="cpu", tokens=8, kv_cache="fp8").passed
    plain, rounded = (
        nvfp4kit.evaluate(folder, window=32, windows=1, device="cpu", kv_cache=x)
        for x in (None, "fp8")
    )
    assert plain.perplexity != rounded.perplexity
    assert (rounded.kv_cache, rounded.kv_scales_ignored) == ("fp8", False)


def test_each_request_has_its_own_adapter(checkpoints, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    base = nvfp4kit.load(checkpoints()[1], device, "bfloat16")
    options = {"max_new_tokens": 5, "logprobs": True, **FREE}
    wanted = [generate(base, PROMPTS[2], **options)]
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", config)
    for name in ("other", "default"):
        model.eval().set_adapter(name)
        wanted.append(generate(model, PROMPTS[2], **options))

    found = generate(model, [PROMPTS[2]] * 3, adapter=["__base__", "other", None], **options)

    assert found == wanted
    beside = threading.Thread(target=lambda: found.append(generate(model, PROMPTS[2], **options)))

    def interject(_, done, __):
        if done == 1:
            beside.start()
            beside.join(0.5)

    generate(model, PROMPTS[2], adapter="other", progress=interject, **options)
    beside.join()
    assert found.pop() == wanted[2]
    assert len({tuple(done.logprobs) for done in found}) == 3
    assert model.active_adapter == "default"
    assert all(x.requires_grad == (".default." in name) for name, x in model.named_parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n": 0}, "n must"), ({"min_p": 2, "temperature": 1}, "min_p"), ({"stop": ""}, "not empty"),
     ({"repetition_penalty": 0}, "repetition_penalty"), ({"top_p": [1, 1]}, "2 values for 1"),
     ({"draft": "eagle"}, "draft must"), ({"max_batch_size": 0}, "max_batch_size"),
     ({"adapter": "mine"}, "no adapter named 'mine'"), ({"stop_tokens": [1.5]}, "ids or strings"),
     ({"stop_tokens": [[[1]]]}, "ids or strings"), ({"top_k": torch.ones(1, 1)}, "one number")],
)  # fmt: skip
def test_bad_settings_are_named(options, message, model):
    with pytest.raises(NVFP4KitError, match=message):
        generate(model, PROMPTS[2], **options)
