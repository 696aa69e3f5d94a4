"""Times whole calls of `generate` under the loads that a server or an RL trainer brings."""

import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from nvfp4kit.bench.models import unread_bytes, weight_bytes
from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.results import Benchmark, Timing, measure_machine
from nvfp4kit.bench.shapes import config_of, is_shape
from nvfp4kit.bench.timing import seconds
from nvfp4kit.errors import InputError
from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.generation import engine
from nvfp4kit.generation.api import generate
from nvfp4kit.generation.requests import Request, Settings
from nvfp4kit.generation.runner import FEW_QUERIES
from nvfp4kit.generation.scheduler import Piece, Running
from nvfp4kit.generation.speculation import NGramDrafter
from nvfp4kit.loading.load import load
from nvfp4kit.reporting.progress import Progress, counter, silent
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear


class _Scripted(NGramDrafter):
    def __init__(self, device: torch.device, tokens: list[int]) -> None:
        super().__init__(device)
        self._tokens = tokens

    def guess(self, owner: Running, length: int) -> list[int]:
        return self._tokens[len(owner.request.completion.tokens) :][:length]


class _Stubborn(_Scripted):
    def judge(self, piece: Piece, accepted: int) -> None:
        super().judge(piece, FEW_QUERIES)


class Loads:
    """Prompts are random, so they share no prefix, and no call reuses another's."""

    def __init__(self, model: PreTrainedModel, bandwidth: float) -> None:
        self._model, self._bandwidth = model, bandwidth
        self._chance = random.Random(0)

    def _prompts(self, lengths: Sequence[int]) -> list[list[int]]:
        vocabulary = self._model.config.get_text_config().vocab_size
        return [torch.randint(vocabulary, (length,)).tolist() for length in lengths]

    def _seconds(self, prompts: list[list[int]], new: Any, runs: int = 3, **settings: Any) -> float:
        """The best of `runs` calls. The first of several compiles kernels and records graphs."""
        call = partial(
            generate, self._model, prompts, max_new_tokens=new, stop_tokens=(), **settings
        )
        return seconds(call, self._model.device, runs)

    def one(self) -> Iterator[Timing]:
        timing = _rate("1 x (128 in, 128 out)", 128 / self._seconds(self._prompts([128]), 128, 5))
        read = weight_bytes(self._model) - unread_bytes(self._model)
        timing.share_of_limit, timing.limit = (
            round(timing.ours * read / self._bandwidth, 3),
            "memory",
        )
        yield timing

    def many(self, count: int = 256, runs: int = 3) -> Iterator[Timing]:
        taken = self._seconds(self._prompts([128] * count), 128, runs)
        yield _rate(f"{count} x (128 in, 128 out)", count * 128 / taken)

    def offline(self) -> Iterator[Timing]:
        return self.many(4096, runs=2)

    def mixed(self, count: int = 256, runs: int = 2) -> Iterator[Timing]:
        lengths, new = ([self._chance.randint(100, 1024) for _ in range(count)] for _ in range(2))
        taken = self._seconds(self._prompts(lengths), new, runs, temperature=0.6)
        yield _rate(f"{count} x (100 to 1,024 in and out), temperature 0.6", sum(new) / taken)

    def queue(self) -> Iterator[Timing]:
        return self.mixed(4096, runs=1)

    def top_p(self) -> Iterator[Timing]:
        call = partial(self._seconds, self._prompts([128] * 64), 128, temperature=1.0)
        peers = {"without top_p": 64 * 128 / call()}
        yield _rate("64 x (128 in, 128 out), top_p 0.9", 64 * 128 / call(top_p=0.9), peers)

    def prefill(self) -> Iterator[Timing]:
        yield _rate(
            "prefill of 16 x 2,048", 16 * 2048 / self._seconds(self._prompts([2048] * 16), 1)
        )

    def samples(self) -> Iterator[Timing]:
        shared = self._seconds(self._prompts([2048] * 32), 128, 2, n=8, temperature=1.0)
        apart = self._seconds(self._prompts([2048] * 256), 128, 1, temperature=1.0)
        peers = {"without sharing": 256 * 128 / apart}
        yield _rate("32 x (2,048 in, 8 samples of 128 out)", 256 * 128 / shared, peers)

    def draft(self) -> Iterator[Timing]:
        """Random weights give nothing to guess, so two of the cases are told what will come."""
        (prompt,), model = self._prompts([128]), self._model
        tokens = generate(model, prompt, stop_tokens=()).tokens

        def rate(draft: Any) -> float:
            def call() -> None:
                request = Request(0, prompt, Settings(128), 0)
                engine.run(model, [request], engine.Options(draft=draft), lambda _: None)

            return 128 / seconds(call, model.device, 4)

        noisy = [token if self._chance.random() < 0.7 else token ^ 1 for token in tokens]
        cases = {
            "n-gram draft": "ngram",
            "7 wrong guesses at each step": _Stubborn(model.device, [x ^ 1 for x in tokens]),
            "free guesses, 70% right": _Scripted(model.device, noisy),
        }
        peers = {"without a draft": rate(None)}
        for case, draft in cases.items():
            yield _rate(f"1 x (128 in, 128 out), {case}", rate(draft), peers)

    def long(self) -> Iterator[Timing]:
        call = partial(self._seconds, self._prompts([32_000]), runs=2)
        yield _rate("decoding after 32,000", 512 / (call(513) - call(1)))


def _rate(case: str, rate: float, peers: dict[str, float] | None = None) -> Timing:
    peers = {name: round(value, 1) for name, value in (peers or {}).items()}
    return Timing(
        name="nvfp4kit.generate", case=case, unit="tokens/s", ours=round(rate, 1), peers=peers
    )


def with_lora(model: PreTrainedModel) -> PreTrainedModel:
    try:
        import peft
    except ImportError as error:
        raise InputError("the variant lora needs peft, which is not installed") from error
    config = peft.LoraConfig(
        r=16, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def with_fp8(model: PreTrainedModel) -> PreTrainedModel:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, NVFP4Linear) and ("self_attn" in name or name.endswith("down_proj")):
            dense = layer.weight.dequantize()
            scale = FP8Tensor.range_scale(dense, 0.0)
            weight = FP8Tensor((dense * scale).to(torch.float8_e4m3fn), 1 / scale)
            model.set_submodule(name, FP8Linear(weight, layer.bias).eval())
    return model


VARIANTS: dict[str, Callable[[PreTrainedModel], PreTrainedModel]] = {
    "lora": with_lora,
    "fp8": with_fp8,
}
_USUAL_LOADS = ("one", "many", "mixed", "top-p", "prefill", "samples", "draft", "long")
LOADS = (*_USUAL_LOADS, "offline", "queue")


def bench_loads(
    model: str, names: Sequence[str], variant: str | None, kv_cache: Literal["fp8", "nvfp4"] | None,
    device: torch.device, progress: Progress = silent, activations: Literal["int8"] | None = None,
) -> Benchmark:  # fmt: skip
    """`model` is a checkpoint or a named shape."""
    if unknown := set(names) - set(LOADS):
        raise InputError(f"{unknown.pop()!r} is not one of the loads {', '.join(LOADS)}")
    names = names or (["one"] if device.type == "cpu" else _USUAL_LOADS)
    machine, advance = measure_machine(device), counter(progress, "Timing", len(names))
    with tempfile.TemporaryDirectory() as scratch:
        if is_shape(model):
            write_random(config_of(model), Path(scratch), device, packed=True)
        loaded = load(
            scratch if is_shape(model) else model,
            device,
            torch.bfloat16,
            activations=activations,
            kv_cache=kv_cache,
        )
        loaded = VARIANTS[variant](loaded) if variant else loaded
        timings = list[Timing]()
        for name in names:
            timings += getattr(Loads(loaded, machine.bytes_per_second), name.replace("-", "_"))()
            advance(1)
    return Benchmark(machine=machine, timings=timings)
