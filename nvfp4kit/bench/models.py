"""Times whole models through the calls that users make, beside the same model in transformers."""

import copy
import gc
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.results import Benchmark, Timing, measure_machine
from nvfp4kit.bench.shapes import config_of, is_shape
from nvfp4kit.bench.timing import seconds
from nvfp4kit.conversion.pipeline import quantize
from nvfp4kit.errors import InputError
from nvfp4kit.generation.api import generate
from nvfp4kit.loading.building import quiet_transformers
from nvfp4kit.loading.load import load
from nvfp4kit.models.source import Source, position_limit
from nvfp4kit.reporting.progress import Progress, silent
from nvfp4kit.runtime.moe import Experts

TOKENS_IN = TOKENS_OUT = 128
PREFILL = {"cuda": 4096, "cpu": 512}
CONTEXT = {"cuda": 8000, "cpu": 1000}


def bench_model(
    model: str, device: torch.device, batches: Sequence[int] = (1, 16), compiled: bool = True,
    progress: Progress = silent,
) -> Benchmark:  # fmt: skip
    """`model` is a checkpoint or a named shape. The dense peer always has random weights.

    A named shape is saved in BF16 to a temporary folder, and converted from there. One with experts
    would fill the disk that way, so it is written packed.
    """
    named = is_shape(model)
    config = config_of(model) if named else Source.open(model).config
    if min(batches) < 1:
        raise InputError(f"a batch needs at least 1 sequence, not {min(batches)}")
    machine, suite = measure_machine(device), _Suite(config, device, batches)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), quiet_transformers():
        progress("Timing", 0, 3)
        source, packed = Path(scratch, "dense"), Path(scratch, "packed")
        converts = named and not getattr(config, "num_experts_per_tok", None)
        peers, dense_bytes = suite.dense(
            compiled and device.type == "cuda", source if converts else None
        )
        progress("Timing", 1, 3)
        timings = [_conversion(source, packed, device)] if converts else []
        if named and not converts:
            write_random(config, packed, device, packed=True)
        progress("Timing", 2, 3)
        timings += suite.packed(
            packed if named else model, peers, dense_bytes, machine.bytes_per_second
        )
    return Benchmark(machine=machine, timings=timings)


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def unread_bytes(model: Any) -> float:
    """A step of one sequence reads a row of an untied embedding, and only the experts it chose."""
    tied, mixtures = (
        model.config.tie_word_embeddings,
        (m for m in model.modules() if isinstance(m, Experts)),
    )
    idle = sum(
        weight_bytes(m) * (1 - model.config.num_experts_per_tok / m.num_experts) for m in mixtures
    )
    return idle + (0 if tied else model.get_input_embeddings().weight.nbytes)


def _conversion(source: Path, packed: Path, device: torch.device) -> Timing:
    def read_source() -> None:
        buffer = bytearray(64 << 20)
        for path in source.glob("*.safetensors"):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    convert = partial(quantize, source, packed, recipe="fast", device=device, evaluate=False)
    ours = seconds(convert, device)
    peers = {"reading the source": round(seconds(read_source, device), 2)}
    return Timing(name="quantize", case="fast", unit="s", ours=round(ours, 2), peers=peers)


class _Suite:
    def __init__(self, config: Any, device: torch.device, batches: Sequence[int]) -> None:
        self._config, self._device, self._batches = config, device, batches
        # On a GPU torch plans its attention anew for each length, so a warm-up has to see them all.
        self._warm_up = TOKENS_OUT if device.type == "cuda" else 4
        limit = position_limit(config)
        self._prefill = min(PREFILL[device.type], limit - 1)
        self._context = min(CONTEXT[device.type], limit - TOKENS_OUT - 1)

    def _ids(self, batch: int, tokens: int) -> Tensor:
        return torch.randint(self._config.vocab_size, (batch, tokens), device=self._device)

    def _rate(
        self, write: Callable[..., Any], batch: int, runs: int, warm_up: int = TOKENS_OUT
    ) -> float:
        ids = self._ids(batch, TOKENS_IN)
        write(ids, warm_up)
        return round(
            batch * TOKENS_OUT / seconds(partial(write, ids, TOKENS_OUT), self._device, runs), 1
        )

    def _prefill_ms(self, read: Callable[[Tensor], Any]) -> float:
        return round(1e3 * seconds(partial(read, self._ids(1, self._prefill)), self._device, 4), 1)

    def dense(
        self, compiled: bool, save_to: Path | None
    ) -> tuple[dict[Any, dict[str, float]], int]:
        """The peers' figures by batch size and for "prefill", and the bytes of the BF16 weights."""
        with torch.device(self._device):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self._config), dtype=torch.bfloat16
            ).eval()
        if save_to:
            model.save_pretrained(save_to, max_shard_size="5GB")
        peers: dict[Any, dict[str, float]] = {key: {} for key in (*self._batches, "prefill")}
        nbytes = weight_bytes(model)
        for name in ("BF16",) if self._device.type == "cuda" else ("BF16", "FP32"):
            model = model.float() if name == "FP32" else model
            peers["prefill"][name] = self._prefill_ms(partial(model, logits_to_keep=1))
            for batch in self._batches:
                peers[batch][name] = self._rate(partial(_plain, model), batch, 1, self._warm_up)
        for batch in self._batches if compiled else ():
            torch.compiler.reset()
            static = partial(_plain, model, cache_implementation="static")
            peers[batch]["BF16 compiled"] = self._rate(static, batch, 2)
        return peers, nbytes

    def packed(self, path: Any, peers: Any, dense_bytes: int, bandwidth: float) -> list[Timing]:
        on_gpu = self._device.type == "cuda"
        torch.compiler.reset()
        gc.collect()
        held = torch.cuda.memory_allocated(self._device) if on_gpu else 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        began = time.perf_counter()
        model = load(path, self._device, torch.bfloat16)
        peak = torch.cuda.max_memory_allocated(self._device) - held if on_gpu else 0
        fast = partial(_fast, model)
        fast(self._ids(1, TOKENS_IN), 1)
        first_token = time.perf_counter() - began
        nbytes, lengths = weight_bytes(model), f"{TOKENS_IN} in, {TOKENS_OUT} out"
        timings = [
            Timing(name="load", case="to the first token", unit="s", ours=round(first_token, 2)),
            Timing(
                name="memory",
                case="weights",
                unit="GB",
                ours=round(nbytes / 1e9, 3),
                peers={"BF16": round(dense_bytes / 1e9, 3)},
            ),
            *[
                Timing(
                    name="memory", case="peak while loading", unit="GB", ours=round(peak / 1e9, 3)
                )
            ]
            * on_gpu,
        ]
        read = nbytes - unread_bytes(model)
        runs = [("nvfp4kit.generate", fast, batch, TOKENS_OUT) for batch in self._batches]
        for name, write, batch, warm_up in (
            *runs,
            ("model.generate", partial(_plain, model), self._batches[0], self._warm_up),
        ):
            rate = self._rate(write, batch, 3 if write is fast else 1, warm_up)
            share = round(rate / batch * read / bandwidth, 3)
            timings.append(
                Timing(
                    name=name,
                    case=f"{batch} x ({lengths})",
                    unit="tokens/s",
                    ours=rate,
                    peers=peers[batch],
                    share_of_limit=share,
                    limit="memory",
                )
            )
        for name, reader in (
            ("nvfp4kit.generate", partial(fast, tokens=1)),
            ("model(...)", partial(model, logits_to_keep=1)),
        ):
            timings.append(
                Timing(
                    name=name,
                    case=f"prefill of {self._prefill}",
                    unit="ms",
                    ours=self._prefill_ms(reader),
                    peers=peers["prefill"],
                )
            )
        return [*timings, self._long_context(fast)]

    def _long_context(self, fast: Callable[..., Any]) -> Timing:
        ids = self._ids(1, self._context)
        whole, prefill = (
            seconds(partial(fast, ids, n), self._device, 2) for n in (TOKENS_OUT + 1, 1)
        )
        rate, case = round(TOKENS_OUT / (whole - prefill), 1), f"decoding after {self._context}"
        return Timing(name="nvfp4kit.generate", case=case, unit="tokens/s", ours=rate)


def _plain(model: Any, ids: Tensor, tokens: int, **options: Any) -> None:
    mask, lengths = torch.ones_like(ids), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **options)


def _fast(model: Any, ids: Tensor, tokens: int) -> None:
    generate(model, ids, max_new_tokens=tokens, stop_tokens=())
