"""Models with recurrent layers keep their bits however tokens are padded, cut or scheduled."""

import copy
import functools
import inspect
import random
from collections import Counter
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import generate
from nvfp4kit.generation import engine, steps, tracing
from nvfp4kit.generation.cache import PagedCache
from nvfp4kit.generation.program import CACHE_NAMES, Program, program_of
from nvfp4kit.generation.runner import Runner
from nvfp4kit.invariance import recurrent
from nvfp4kit.invariance.model import InvarianceWarning, outside_guarantee
from nvfp4kit.kernels.cpu import scan as cpu_scan
from nvfp4kit.kernels.paged import PAGE
from support import relative_error
from tiny_models import SMALL, build, convert, save

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_text": HYBRID | {
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    # The limit on dt binds, and transformers leaves it out for a single token.
    "mamba2": {
        "num_heads": 8, "n_groups": 2, "state_size": 16, "time_step_limit": (0.05, 0.06),
        "chunk_size": 16,
    },
    # With a bias in `in_proj`, padding is not zero when it reaches the convolution.
    "mamba": {"use_bias": True},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}  # fmt: skip
# Falcon-H1 has attention beside each scan, and may give the scan its gate.
PARALLEL = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16}
FREE = {"stop_tokens": (), "return_logits": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def make(family, hidden=64):
        root, sizes = tmp_path_factory.mktemp(family), SMALL | {"hidden_size": hidden}
        settings = FAMILIES.get(family, PARALLEL) | (
            {"num_heads": hidden // 8} if family == "mamba2" else {}
        )
        source = save(build(family, sizes, pad_token_id=0, **settings), root / "source")
        return convert(source, root / "packed")

    return make


@pytest.fixture
def load(folders, device):
    """On a GPU they are wide enough for split-K."""
    hidden = 1024 if device == "cuda" else 64
    return lambda family, dtype="bfloat16": nvfp4kit.load(folders(family, hidden), device, dtype)


@pytest.fixture
def computed(monkeypatch):
    """The length of each piece that runs."""
    lengths, logits = [], Runner.logits

    def spy(runner, pieces, pending):
        lengths.extend(len(piece.ids) for piece in pieces)
        return logits(runner, pieces, pending)

    monkeypatch.setattr(Runner, "logits", spy)
    return lengths


@torch.no_grad()
def forward(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0]


def assert_like_forward(model, prompts, completions):
    for prompt, done in zip(prompts, completions, strict=True):
        assert torch.equal(
            done.logits, forward(model, prompt + done.tokens[:-1])[len(prompt) - 1 :]
        )


@torch.no_grad()
def in_pieces(model, ids, mask, cuts):
    cache, logits = transformers.DynamicCache(config=model.config), []
    name = next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)
    for start, end in pairwise([0, *cuts, ids.shape[1]]):
        inputs = {"attention_mask": mask[:, :end], name: cache}
        logits.append(model(ids[:, start:end], use_cache=True, **inputs).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_those_of_transformers(family, folders, tmp_path):
    dense = nvfp4kit.convert(folders(family), tmp_path / "dense", layout="dense")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    ours, ids, found = (
        nvfp4kit.load(folders(family), "cpu", "float32"),
        torch.randint(256, (2, 70)),
        [],
    )
    for model in (ours, theirs):
        embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
        output = model.train()(inputs_embeds=embedded, labels=ids, use_cache=False)
        found.append((output.logits, *torch.autograd.grad(output.loss, embedded)))
    assert max(map(relative_error, *found)) < 1e-4
    assert not outside_guarantee(ours)


@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1"])
def test_padding_and_pieces_change_no_bit(family, load, device):
    model, ids = (
        load(family, "float32" if device == "cpu" else "bfloat16"),
        torch.randint(256, (3, 21)),
    )
    mask = torch.ones(3, 27, dtype=torch.long)
    mask[0, :6] = mask[1, -6:] = mask[2, [3, 4, 11, 12, 14, 25]] = 0
    padded = torch.zeros_like(mask).masked_scatter(mask == 1, ids)
    alone = torch.cat([forward(model, row) for row in ids.tolist()])
    for cuts in ([], [1, 2, 5, 11, 12, 15], range(1, 27)):
        assert torch.equal(
            in_pieces(model, padded.to(device), mask.to(device), cuts)[mask == 1], alone
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_generate_is_replayed_with_the_bits_of_a_forward_pass(family, load, device):
    model, ids = load(family), torch.randint(1, 256, (2, 9), device=device)
    ids[0, :4] = 0
    done = model.generate(
        ids, attention_mask=(ids != 0).long(), max_new_tokens=8, min_new_tokens=8, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    cache = next(done[name] for name in CACHE_NAMES if name in done)
    assert steps._steppers[cache].steps == 7
    for row, logits, padding in zip(
        done.sequences, torch.stack(done.logits, 1), (4, 0), strict=True
    ):
        assert torch.equal(logits, forward(model, row[padding:-1].tolist())[-8:].float())


@torch.no_grad()
def test_a_replayed_step_leaves_the_state_alone_if_the_model_has_changed(load, device):
    model, ids = load("qwen3_5_text"), torch.randint(256, (1, 16), device=device)
    cache = transformers.DynamicCache(config=model.config)
    name = next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)
    logits = []
    for start, end in pairwise([0, *range(3, 13), 15, 16]):
        if start == 10:
            model.model.layers[0].linear_attn.note = "a change"
        logits.append(model(input_ids=ids[:, start:end], return_dict=True, **{name: cache}).logits)
        assert start != 9 or steps._steppers[cache].steps == 7
    assert torch.equal(torch.cat(logits, 1)[0], forward(model, ids[0].tolist()))


@pytest.mark.parametrize("family", FAMILIES)
def test_beam_search_finds_the_same_without_a_cache(family, load):
    model = load(family)
    ids = torch.tensor([[5, 6, 7, 5, 6]], device=model.device)
    beams = functools.partial(model.generate, ids, max_new_tokens=8, num_beams=2, do_sample=False)
    assert torch.equal(beams(), beams(use_cache=False))


@pytest.mark.parametrize("seed", range(12))
def test_random_schedules_keep_the_bits_of_a_request_alone(seed, load, device, monkeypatch):
    chance, model = random.Random(seed), load(list(FAMILIES)[seed % 4])
    monkeypatch.setattr(engine, "RUNS_AHEAD", {device} if seed % 3 else set())
    monkeypatch.setitem(engine.STEP_TOKENS, device, chance.choice([37, 150, 700]))
    monkeypatch.setattr(engine, "FIRST_TOKENS", 1)
    monkeypatch.setattr(engine, "MOST_SNAPSHOTS", chance.choice([1, 8]))
    stem = [chance.randrange(4) for _ in range(300)]
    prompts = [
        stem[: chance.choice([1, 120, PAGE, 250, 2 * PAGE])] + stem[: chance.choice([0, 1, 3])]
        for _ in range(7)
    ]
    program = program_of(model)
    cache, draft = (
        PagedCache(program.layers, program.states, "meta"),
        [None, "ngram", model][seed // 4],
    )
    budget = (
        (cache.page_bytes + cache.slot_bytes) * chance.randint(3, 7) * (3 if draft is model else 1)
    )
    for _ in range(2):
        done = generate(
            model, prompts, max_new_tokens=[chance.randint(1, 20) for _ in prompts],
            temperature=[chance.choice([0, 0, 1]) for _ in prompts], draft=draft, **FREE,
            prompt_logprobs=[chance.random() < 0.2 for _ in prompts], max_cache_bytes=budget,
            max_batch_size=chance.randint(2, 7), reuse_cache=seed % 2 == 0,
        )  # fmt: skip
        assert_like_forward(model, prompts, done)
        assert engine._runners[model].cache.nbytes <= budget


def test_a_preempted_request_starts_its_state_again(load, computed):
    model, prompts = load("qwen3_5_text"), [[token] * (PAGE - 4) for token in (1, 2, 3)]
    cache = PagedCache(program_of(model).layers, program_of(model).states, "meta")
    budget = 4 * cache.page_bytes + 3 * cache.slot_bytes
    done = generate(model, prompts, max_new_tokens=12, max_cache_bytes=budget, **FREE)
    assert sum(computed) > 4 * PAGE
    assert_like_forward(model, prompts, done)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_samples_and_later_calls_start_from_a_snapshot(family, load, computed):
    model, prompt = load(family), torch.randint(256, (2 * PAGE + 5,)).tolist()
    options = FREE | {"max_new_tokens": 3, "temperature": 1.0, "reuse_cache": True}
    assert_like_forward(model, [prompt] * 4, generate(model, prompt, n=4, **options))
    assert sum(computed) == 2 * PAGE + 4 * (5 + 2)
    computed.clear()
    assert_like_forward(model, [[*prompt, 7]], generate(model, [[*prompt, 7]], **options))
    assert sum(computed) == 6 + 2


def test_right_guesses_save_steps(load):
    model, prompt = load("qwen3_5_text"), [5, 6, 7]
    draft, launch = copy.deepcopy(model), engine._Loop._launch
    with mock.patch.object(engine._Loop, "_launch", autospec=True, side_effect=launch) as spy:
        done = generate(model, [prompt], max_new_tokens=40, draft=draft, **FREE)
    assert spy.call_count < 12
    assert_like_forward(model, [prompt], done)


def test_a_delta_net_takes_three_kernels_between_its_matmuls(load):
    with (
        torch.no_grad(),
        mock.patch.object(tracing, "to_function", wraps=tracing.to_function) as spy,
    ):
        Program(load("qwen3_5_text"))
    nodes = [node for node in spy.call_args.args[0].graph.nodes if node.op == "call_function"]
    names = [node.target.__name__.strip("_") for node in nodes]
    start, end = names.index("convolve"), names.index("gated_norm_rows")
    views = {"reshape", "slice.Tensor", "transpose.int", "getitem", "mul", "heads", "alias.default"}
    assert Counter(name for name in names[start:end] if name not in views) == {
        "convolve": 1,
        "scan": 1,
    }


def test_a_function_that_computes_something_else_is_left_in_place(folders, monkeypatch):
    from transformers.models.lfm2 import modeling_lfm2

    def doubling(hidden_states, weight, bias=None, activation=None, **kwargs):
        return hidden_states * 2

    before, ids = dict(vars(modeling_lfm2)), [1, 2, 3]
    usual = forward(nvfp4kit.load(folders("lfm2"), "cpu"), ids)
    assert vars(modeling_lfm2) == before
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", doubling)
    monkeypatch.setattr(recurrent, "_invariant", recurrent._invariant.__wrapped__)
    with pytest.warns(InvarianceWarning, match="Lfm2ShortConv"):
        assert not torch.equal(forward(nvfp4kit.load(folders("lfm2"), "cpu"), ids), usual)


@pytest.mark.filterwarnings("ignore:these layers are outside")
def test_a_trace_leaves_alone_a_state_that_a_layer_holds_itself(tmp_path):
    source = save(build("recurrent_gemma", num_hidden_layers=3, lru_width=64), tmp_path / "source")
    model = nvfp4kit.load(convert(source, tmp_path / "packed"), "cpu", "float32")
    done = model.generate(
        torch.tensor([[5, 6, 7, 8]]), max_new_tokens=4, min_new_tokens=4, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    wanted = forward(model, done.sequences[0, :-1].tolist())[-4:]
    assert relative_error(torch.cat(done.logits), wanted) < 1e-4


def test_calibration_scans_with_our_kernels(tmp_path):
    model = build("qwen3_5_text", max_position_embeddings=64, **FAMILIES["qwen3_5_text"])
    source, recipe = (
        save(model, tmp_path / "source"),
        nvfp4kit.Recipe(method="gptq", calibration_rows=2),
    )
    with mock.patch.object(cpu_scan, "scan", wraps=cpu_scan.scan) as spy:
        convert(source, tmp_path / "packed", recipe=recipe)
    assert any(call.args[0].v.shape[0] >= 64 for call in spy.call_args_list)
