"""Score our recipes beside llm-compressor's GPTQ on prose, code and chat.

usage: accuracy_peers.py MODEL CALIBRATION_TEXT PROSE OUTPUT.json [--peer COMMAND]

COMMAND starts an interpreter that has llmcompressor. Every checkpoint has 4.5 bits a weight, and
the peer gets the very rows that our recipe reads. Those that distil read the whole text, and have
no peer. The conversions run side by side, so their times are not reported. Prose and code are
scored in 16 windows of 1,024 tokens. For chat, a source with a template answers
chat_requests.txt, and the tokens of its answers are scored. `w4a4` is also scored with no weight
rounded, which shows what its activations cost alone.
"""

import argparse
import inspect
import json
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from nvfp4kit.calibration.self_generated import generate_rows
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.conversion.calibration_text import read_calibration_text
from nvfp4kit.conversion.pipeline import recipe_with
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.data.text import read_text
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.tokens import mean_and_error, score_tokens
from nvfp4kit.evaluation.windows import Window, token_windows
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.loading.load import load_source
from nvfp4kit.models.source import Source, load_tokenizer
from nvfp4kit.models.views import open_dense
from nvfp4kit.runtime.linear import QuantizedLinear

HERE = Path(__file__).parent
ROWS, WINDOWS, WINDOW, ANSWER = 256, 16, 1024, 320
PEER = "llm-compressor-as-"
WITH_PEER = "auto", "calibrated-own-text", "calibrated", "w4a4-own-text", "w4a4"
BEGAN = time.monotonic()


def say(message: object) -> None:
    print(f"{time.monotonic() - BEGAN:4.0f} s  {message}", flush=True)


def our_commands(model: str, text: str) -> dict[str, list[str]]:
    """Each lacks only its output folder."""
    start = [sys.executable, "-m", "nvfp4kit_cli", "quantize", model, "--bits", "4.5", "--no-eval"]
    whole = ["--calibration", text]
    given = [*whole, "--calibration-rows", str(ROWS)]
    return {
        "fast": [*start, "--recipe", "fast", "-o"],
        "auto": [*start, "--recipe", "auto", "-o"],
        "calibrated-own-text": [*start, "--recipe", "calibrated", "-o"],
        "calibrated": [*start, "--recipe", "calibrated", *given, "-o"],
        "w4a4-own-text": [*start, "--recipe", "w4a4", "-o"],
        "w4a4": [*start, "--recipe", "w4a4", *given, "-o"],
        "best-own-text": [*start, "--recipe", "best", "-o"],
        "best": [*start, "--recipe", "best", *whole, "-o"],
        "best-w4a4": [*start, "--recipe", "best-w4a4", *whole, "-o"],
    }


def peer_command(name: str, args: argparse.Namespace, source: Source, scratch: Path) -> list[str]:
    """With the rows that our checkpoint of that name reads. A model always writes the same ones."""
    recipe = name.removesuffix("-own-text")
    given = (args.calibration, ROWS) if name in ("calibrated", "w4a4") else (None, None)
    plan = make_plan(source, recipe_with(recipe, *given, 4.5), DEFAULT_LAYOUT)
    text = read_calibration_text(plan, ProcessGroup())
    if (rows := text.rows) is None:
        rows = generate_rows(
            source, plan.groups, text.tokenizer, text.shape, plan.recipe.seed, choose_device(None),
            ProcessGroup(), lambda _: None,
        )  # fmt: skip
    (file := scratch / f"{name}.json").write_text(json.dumps(rows.tolist()))
    script = [*shlex.split(args.peer), str(HERE / "peer_gptq.py")]
    return [*script, source.name, str(file), "NVFP4" if plan.recipe.activations else "NVFP4A16"]


def convert(name: str, command: list[str], scratch: Path) -> str | None:
    """It is tried twice, since the others may have filled the device for a while."""
    for _ in range(2):
        shutil.rmtree(output := scratch / name, ignore_errors=True)
        done = subprocess.run([*command, output], capture_output=True, text=True, check=False)
        if not done.returncode and "using the recipe fast" not in done.stderr:
            say(f"{name} is converted")
            return name
        say(f"{name} failed:\n{done.stderr[-3000:]}")
    return None


def chat_windows(
    source: Source, tokenizer: PreTrainedTokenizerBase, device: torch.device
) -> list[Window]:
    requests = (HERE / "chat_requests.txt").read_text(encoding="utf-8").splitlines()
    prompts = tokenizer.apply_chat_template(
        [[{"role": "user", "content": request}] for request in requests],
        add_generation_prompt=True,
        tokenize=False,
    )
    tokenizer.pad_token = end = tokenizer.eos_token
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
    batch = tokenizer(prompts, return_tensors="pt", **options).to(device)
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=source.dtype).to(device)
    torch.manual_seed(0)
    rows = model.generate(**batch, max_new_tokens=ANSWER, do_sample=True, temperature=0.7).cpu()
    windows, width = [], batch.input_ids.shape[1]
    for row, length in zip(rows, batch.attention_mask.sum(1).tolist(), strict=True):
        answer = [*row[width:].tolist(), stop := tokenizer.convert_tokens_to_ids(end)]
        scored = min(answer.index(stop) + 1, len(answer) - 1)
        windows.append(Window(row[width - length : width + scored], scored))
    return sorted(windows, key=lambda window: len(window.ids))


def texts_to_score(source: Source, prose: str, device: torch.device) -> dict[str, list[Window]]:
    tokenizer = load_tokenizer(source.folder, source.config)
    files = {"prose": prose, "code": inspect.__file__}
    texts = {k: token_windows(read_text(x), tokenizer, WINDOW, WINDOWS) for k, x in files.items()}
    if tokenizer.chat_template:
        texts["chat"] = chat_windows(source, tokenizer, device)
    return texts


def smoothing_of(smoothed: Tensor, weight: Tensor) -> Tensor:
    """The factor of each column, by alternating least squares with those of the rows."""
    products, squares, rows = smoothed * weight, weight.square(), torch.ones_like(weight[:, 0])
    for _ in range(4):
        columns = rows @ products / (rows.square() @ squares)
        rows = products @ columns / (squares @ columns.square())
    return columns


def rounded_inputs(layer: QuantizedLinear, factors: Tensor, _: nn.Module, inputs: tuple) -> Tensor:
    """The first token stays exact, since the recipe fits weights to its massive activations."""
    (x,) = inputs
    return torch.cat([x[:, :1], layer.rounded(x[:, 1:] / factors) * factors], 1)


@torch.no_grad()
def activations_alone(checkpoint: nn.Module, source: Source, device: torch.device) -> nn.Module:
    """The source, with each layer's input rounded as the checkpoint rounds it."""
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32).to(device)
    for name, layer in checkpoint.named_modules():
        if isinstance(layer, QuantizedLinear):
            dense = model.get_submodule(name)
            factors = smoothing_of(layer.packed_weight().dequantize(), dense.weight)
            dense.register_forward_pre_hook(partial(rounded_inputs, layer, factors))
    return model


def score(model: nn.Module, texts: dict, reference: Reference, store: Store) -> dict:
    windows = [window for text in texts.values() for window in text]
    tokens = score_tokens(model, windows, reference, store, lambda _: None)
    found, first = {}, 0
    for name, text in texts.items():
        counts = [window.scored for window in text]
        part = slice(first, first := first + sum(counts))
        kl, error = mean_and_error(tokens.kl[part], counts)
        found[name] = {
            "kl": kl,
            "kl_error": error,
            "top1_agreement": tokens.top1_agrees[part].mean().item(),
            "perplexity": tokens.loss[part].mean().exp().item(),
            "reference_perplexity": tokens.reference_loss[part].mean().exp().item(),
            "tokens": sum(counts),
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "prose", "output"):
        parser.add_argument(name)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--only", nargs="+", help="the names of the checkpoints to make")
    parser.add_argument("--jobs", type=int, default=7, help="how many conversions run at once")
    parser.add_argument("--name", help="what to call the model in the output")
    args = parser.parse_args()
    source, device = open_dense(args.model), choose_device(None)
    results = {
        "model": args.name or args.model,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("torch", "transformers")},
        "calibration": {"text": Path(args.calibration).name, "rows": ROWS},
        "scores": {},
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        scratch = Path(folder)
        commands, jobs = our_commands(args.model, args.calibration), []
        for name in args.only or [*(PEER + x for x in WITH_PEER), *commands]:
            if name.startswith(PEER):
                commands[name] = peer_command(name.removeprefix(PEER), args, source, scratch)
            jobs.append(pool.submit(convert, name, commands[name], scratch))
        texts = texts_to_score(source, args.prose, device)
        reference, store = Reference(source, device), Store(scratch, durable=False)
        reference.run([x for text in texts.values() for x in text], store, lambda _: None)
        torch.cuda.empty_cache()
        say("the reference is ready")
        for name in filter(None, (job.result() for job in as_completed(jobs))):
            with no_invariance_warning():
                models = {
                    name: load_source(Source.open(scratch / name), device, torch.float32, True)
                }
            if name.startswith("w4a4"):
                models[f"{name}-activations"] = activations_alone(models[name], source, device)
            for title in list(models):
                found = results["scores"][title] = score(models.pop(title), texts, reference, store)
                torch.cuda.empty_cache()
                say(f"{title}: KL " + ", ".join(f"{x['kl']:.4f} on {k}" for k, x in found.items()))
                Path(args.output).write_text(json.dumps(results, indent=1) + "\n")
    if not all(job.result() for job in jobs):
        sys.exit("a conversion failed")


if __name__ == "__main__":
    main()
