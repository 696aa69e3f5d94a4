"""`generate --requests`: a file of requests to a file of results, in the same order.

Each result goes to a journal as it is finished, under a digest of all that it depends on. Batch
invariance keeps the other requests out of that, so a run that resumes gives the same bytes.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import click

import nvfp4kit
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.data.files import json_records, read_records
from nvfp4kit.data.requests import RESULT_KEYS, Request, read_requests
from nvfp4kit.errors import InputError, OutputError
from nvfp4kit_cli import display, session

Json = dict[str, Any]
_NO_OPTION = {"n": 1, "logprobs": False, "top_logprobs": 0, "prompt_logprobs": False}


def run_requests(
    loader: session.Loader, given: str, output: str | None, overwrite: bool,
    defaults: session.Settings,
) -> None:  # fmt: skip
    if given == "-":
        name = "standard input"
        records = json_records(session.standard_input(), name)
    else:
        name, records = given, read_records(given)
    requests = read_requests(records, name, Path(given).expanduser().parent)
    target = None if output is None or output == "-" else Path(output).expanduser().resolve()
    if target:
        if Path(given).expanduser().resolve() == target:
            raise OutputError(f"{output} is the file of requests. Choose another output.")
        _check_free(target, overwrite)
    defaults = _NO_OPTION | defaults
    with session.starting_up():
        model_facts = _model_facts(loader)
    keys = [_digest(request, defaults, model_facts) for request in requests]
    results: dict[str, list[Json]] = {}
    lines = (_line(request, results[key]) for request, key in zip(requests, keys, strict=True))
    if target is None:
        _finish(loader, dict(zip(keys, requests, strict=True)), defaults, results.__setitem__)
        for line in lines:
            click.echo(line, nl=False)
    else:
        with _journal(target, set(keys), results, overwrite) as (keep, scratch):
            left = {key: x for key, x in zip(keys, requests, strict=True) if key not in results}
            if len(left) < len(set(keys)):
                display.note(f"Resuming, with {len(left):,} of {len(keys):,} requests left.")
            _finish(loader, left, defaults, keep)
            _write(lines, scratch)
            _check_free(target, overwrite)
            scratch.replace(target)
    samples = [sample for key in keys for sample in results[key]]
    cut = sum(sample["finish_reason"] == "length" for sample in samples)
    empty = sum(not sample["text"].strip() for sample in samples)
    is_plain = not defaults["chat"] and any(isinstance(x.prompt, str) for x in requests)
    advice = " An instruction-tuned model needs --chat." if empty and is_plain else ""
    display.note(
        f"Wrote {len(keys):,} result(s){f' to {output}' if target else ''}: {cut:,} reached "
        f"max_new_tokens or the end of the context, and {empty:,} have no text.{advice}"
    )


def _check_free(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_file():
        raise OutputError(f"{target} is not a plain file. Choose another output.")
    if target.exists() and not overwrite:
        raise OutputError(f"{target} already exists. Pass --overwrite to replace it.")


def _model_facts(loader: session.Loader) -> str:
    from nvfp4kit.kernels.devices import choose_device
    from nvfp4kit.models.source import Source

    source = Source.open(at_revision(loader.checkpoint, loader.revision))
    how = choose_device(loader.device).type, loader.dtype, loader.kv_cache, loader.activations
    return hashlib.sha256(
        repr((source.stamp, how, loader.quantize_activations)).encode()
    ).hexdigest()


def _digest(request: Request, defaults: session.Settings, model_facts: str) -> str:
    images = [(x.stat().st_size, x.stat().st_mtime_ns) for x in request.images if os.path.isfile(x)]  # noqa: PTH113
    facts = model_facts, request.prompt, defaults | request.settings, images
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def _line(request: Request, samples: list[Json]) -> str:
    result = {"samples": samples} if "n" in request.settings else samples[0]
    return json.dumps(request.extras | result, default=str) + "\n"


def _write(lines: Iterable[str], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _journal(
    target: Path, keys: set[str], results: dict[str, list[Json]], overwrite: bool
) -> Iterator[tuple[Callable[[str, list[Json]], None], Path]]:
    """Fills `results` from an earlier run. Gives a function that adds one, and a scratch file."""
    from nvfp4kit.checkpoint.staging import locked

    work = target.with_name(f".{target.name}.partial")
    path = work / "journal.jsonl"

    def keep(key: str, samples: list[Json]) -> None:
        file.write(b"\n" + json.dumps({key: samples}).encode())
        file.flush()
        results[key] = samples

    with locked(work, target):
        try:
            with path.open("a+b") as file:
                file.seek(0)
                for line in file:
                    with suppress(ValueError, TypeError):  # A kill can cut the last line short.
                        results.update(json.loads(line))
                if (others := results.keys() - keys) and not overwrite:
                    raise OutputError(
                        f"{work} holds {len(others):,} result(s) for other requests, settings or "
                        "weights. Repeat that command, or pass --overwrite to discard them."
                    )
                yield keep, work / "results.jsonl"
        except BaseException:
            if kept := len(results.keys() & keys):
                display.note(f"{kept:,} result(s) are kept. The same command goes on from there.")
            if not results:
                _remove(path)
            raise
        _remove(path)


def _remove(journal: Path) -> None:
    with suppress(OSError):
        journal.unlink()
        journal.with_name("lock").unlink()
        journal.parent.rmdir()


def _finish(
    loader: session.Loader, requests: dict[str, Request], defaults: session.Settings,
    keep: Callable[[str, list[Json]], None],
) -> None:  # fmt: skip
    """In one call, so that the batch stays full and a bad request stops it before any work."""
    if not requests:
        return
    keys, given = list(requests), list(requests.values())
    each: Json = {
        name: [x.settings.get(name, value) for x in given] for name, value in defaults.items()
    }
    starts = [0, *accumulate(each["n"])]
    owners = [number for number, count in enumerate(each["n"]) for _ in range(count)]
    finished: dict[int, Json] = {}
    tokens, left = 0, list(each["n"])

    def on_finish(index: int, completion: Any) -> None:
        nonlocal tokens
        tokens += len(completion.tokens)
        values = ((key, getattr(completion, key, None)) for key in RESULT_KEYS)
        finished[index] = {key: value for key, value in values if value is not None}
        left[number := owners[index]] -= 1
        if not left[number]:
            keep(keys[number], [finished.pop(at) for at in range(*starts[number : number + 2])])

    model, draft = loader.load()
    start = time.perf_counter()
    try:
        with display.progress_bar() as progress:
            prompts = [request.prompt for request in given]
            nvfp4kit.generate(
                model, prompts, draft=draft, on_finish=on_finish, progress=progress, **each
            )
    except InputError as error:
        if error.prompt is None:
            raise
        raise InputError(f"{given[error.prompt].place}: {error}") from error
    seconds = time.perf_counter() - start
    display.note(
        f"Generated {tokens:,} tokens in {seconds:,.1f} s: {tokens / seconds:,.0f} a second."
    )
