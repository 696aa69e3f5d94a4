"""The CPU time of the commands that wrap `nvfp4kit.generate`, and of reading data files.

usage: interfaces.py CHAT_CHECKPOINT TEXT
"""

import gzip
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.parquet
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit.data.files import read_records
from nvfp4kit.data.requests import read_requests
from nvfp4kit.data.text import read_text
from nvfp4kit_cli.main import main


def seconds(work: Callable[..., Any], *args: Any, **options: Any) -> float:
    start = time.process_time()
    work(*args, **options)
    return time.process_time() - start


def command(*args: Any, typed: str = "") -> None:
    result = CliRunner().invoke(main, list(map(str, args)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def as_lines(records: list[dict[str, Any]]) -> bytes:
    return "\n".join(map(json.dumps, records)).encode()


def batch(checkpoint: str, texts: list[str], folder: Path) -> None:
    prompts, lengths = [text[:80] for text in texts[:96]], [8 + n % 41 for n in range(96)]
    records = [{"prompt": x, "max_new_tokens": n} for x, n in zip(prompts, lengths, strict=True)]
    (folder / "in.jsonl").write_bytes(as_lines(records))
    command("generate", checkpoint, "Warm up", "--max-new-tokens", 4)
    library = seconds(
        lambda: nvfp4kit.generate(nvfp4kit.load(checkpoint), prompts, max_new_tokens=lengths)
    )
    files = "--requests", folder / "in.jsonl", "-o", folder / "out.jsonl"
    ours = seconds(command, "generate", checkpoint, *files)
    print(f"96 requests, with loading: the library {library:.1f} s, the command {ours:.1f} s")


def chat(checkpoint: str, texts: list[str]) -> None:
    generate, typed = nvfp4kit.generate, "".join(text[:600] + "\n" for text in texts[:8])
    for reuse in (True, False):
        turns = []

        def timed(*args: Any, reuse: bool = reuse, turns: list = turns, **options: Any) -> Any:
            start = time.process_time()
            found = generate(*args, **options | {"reuse_cache": reuse})
            turns.append(f"{time.process_time() - start:.2f}")
            return found

        with patch("nvfp4kit.generate", timed):
            command("chat", checkpoint, "--max-new-tokens", 1, typed=typed)
        print(f"Seconds to each turn's first token, reuse_cache={reuse}:", *turns[1:])


def files(texts: list[str], folder: Path) -> None:
    records = [
        {"prompt": x[:300], "completion": x[300:500]} for x in random.choices(texts, k=100_000)
    ]
    (folder / "a.jsonl").write_bytes(content := as_lines(records))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(content, 1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    for name in ("a.jsonl", "a.jsonl.gz", "a.parquet"):
        text = seconds(read_text, folder / name)
        requests = seconds(read_requests, read_records(folder / name), name, folder)
        print(f"100,000 records of {name}: {text:.1f} s as text, {requests:.1f} s as requests")


if __name__ == "__main__":
    random.seed(0)
    paragraphs = [x.strip() for x in read_text(sys.argv[2]).content.splitlines() if len(x) > 600]
    with tempfile.TemporaryDirectory() as scratch:
        files(paragraphs, Path(scratch))
        batch(sys.argv[1], paragraphs, Path(scratch))
        chat(sys.argv[1], paragraphs)
