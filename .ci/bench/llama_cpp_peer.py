"""Time `nvfp4kit.generate` on the CPU beside llama.cpp at 4 bits, in one run.

usage: llama_cpp_peer.py OUTPUT.json [SHAPE]

SHAPE is a named Llama; the default is smollm2-360m. Both sides get random weights. Needs
`pip install gguf`, and llama.cpp's `llama-quantize` and `llama-bench` on the PATH.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

import nvfp4kit
from nvfp4kit.bench.models import TOKENS_IN, TOKENS_OUT
from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.results import Benchmark, Timing, measure_machine
from nvfp4kit.bench.shapes import config_of

CPU, RUNS = torch.device("cpu"), 3
# llama.cpp packs the head unless it is told not to. Ours stays in BF16 by default.
PEERS = {
    "llama.cpp Q4_0": [],
    "llama.cpp Q4_0, BF16 head": ["--token-embedding-type", "bf16", "--output-tensor-type", "bf16"],
}


def write_gguf(config: Any, source: Path, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for shard in source.glob("*.safetensors"):
        for key, x in load_file(shard).items():
            stored = x.float() if x.ndim == 1 else x.half()
            writer.add_tensor(names.get_name(key, [".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command: object) -> str:
    return subprocess.run(map(str, command), check=True, capture_output=True, text=True).stdout


def peer_seconds(dense: Path, options: list[str]) -> tuple[float, float]:
    """For the prompt alone, and for the prompt and the tokens after it."""
    packed = dense.with_name("packed.gguf")
    output_of("llama-quantize", *options, dense, packed, "Q4_0")
    sizes = ["-p", TOKENS_IN, "-n", 0, "-pg", f"{TOKENS_IN},{TOKENS_OUT}"]
    settings = ["-t", torch.get_num_threads(), "-ngl", 0, "-r", RUNS, "-o", "json"]
    prompt, whole = json.loads(output_of("llama-bench", "-m", packed, *sizes, *settings))
    return min(prompt["samples_ns"]) / 1e9, min(whole["samples_ns"]) / 1e9


def own_seconds(folder: Path) -> tuple[float, float]:
    model = nvfp4kit.load(folder, CPU, torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (1, TOKENS_IN))

    def seconds(tokens: int) -> float:
        def call() -> None:
            nvfp4kit.generate(model, ids, max_new_tokens=tokens, stop_tokens=())

        return min(timeit.repeat(call, number=1, repeat=RUNS + 1))

    return seconds(1), seconds(TOKENS_OUT + 1)


def main(output: str, shape: str = "smollm2-360m") -> None:
    config = config_of(shape)
    with tempfile.TemporaryDirectory() as scratch:
        source, packed, dense = (Path(scratch, name) for name in ("bf16", "nvfp4", "dense.gguf"))
        write_random(config, source, CPU, packed=False)
        write_random(config, packed, CPU, packed=True)
        write_gguf(config, source, dense)
        peers = {name: peer_seconds(dense, options) for name, options in PEERS.items()}
        ours = own_seconds(packed)
    rates = {
        f"prefill of {TOKENS_IN}": lambda prompt, _: round(TOKENS_IN / prompt, 1),
        f"decoding {TOKENS_OUT}": lambda prompt, whole: round(TOKENS_OUT / (whole - prompt), 1),
    }
    timings = [
        Timing(
            name=shape,
            case=case,
            unit="tokens/s",
            ours=rate(*ours),
            peers={name: rate(*times) for name, times in peers.items()},
        )
        for case, rate in rates.items()
    ]
    result = Benchmark(machine=measure_machine(CPU), timings=timings)
    Path(output).write_text(result.model_dump_json(indent=1))
    print(*timings, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
