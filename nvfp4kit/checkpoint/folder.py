"""A model's folder: finding or downloading it, and reading and writing its JSON files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from nvfp4kit.arguments import StrPath
from nvfp4kit.checkpoint.hub import download, is_hub_id
from nvfp4kit.errors import CheckpointError, first_line

Json = dict[str, Any]
_Container = TypeVar("_Container", dict, list)
MOST_JSON_BYTES = 100 << 20
CONFIG = "config.json"
CARD, SOURCE_CARD = "README.md", "README.source.md"
MANIFEST = ".nvfp4kit.json"  # in an output: the files that we wrote
_NOT_DOWNLOADED = [
    "*/*", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.msgpack", "*.ot", "*.onnx",
    "*.onnx_data", "*.tflite", "*.gguf", "*.npz", "*.mlmodel", "*.nemo", "consolidated*",
]  # fmt: skip
# The subfolders that transformers reads.
TEMPLATES, MORE_TOKENIZERS = "additional_chat_templates", "*_tokenizer"


def locate(model: StrPath) -> Path:
    """The folder itself, or the downloaded copy of a hub repository."""
    if is_hub_id(model):
        return download(str(model), _more_files, _NOT_DOWNLOADED)
    folder = Path(model).expanduser()
    if not folder.exists():
        raise CheckpointError(f"the folder {model} does not exist")
    if not folder.is_dir():
        raise CheckpointError(f"{model} is a file. Give the folder that holds config.json.")
    return folder


def _more_files(folder: Path) -> list[str]:
    """What else a download needs, going by the files at the top."""
    rest = [f"{name}/*" for name in (TEMPLATES, MORE_TOKENIZERS, *module_folders(folder))]
    for weights, pickled in (("model", "pytorch_model"), ("adapter_model", "adapter_model")):
        if not any(folder.glob(f"{weights}*.safetensors")):
            rest.append(f"{pickled}*.bin")
    return [*rest, CONFIG, f"adapter_{CONFIG}"]  # The hub client warns if nothing matches.


def _any_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MOST_JSON_BYTES >> 20} MB")
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error


def read_json(path: Path) -> Json:
    content = _any_json(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def optional_json(path: Path, kind: type[_Container]) -> _Container:
    """Empty if it is unreadable or of another kind. Whatever needs the file says what is wrong."""
    try:
        content = _any_json(path)
    except CheckpointError:
        return kind()
    return content if isinstance(content, kind) else kind()


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def replace_text(path: Path, text: str) -> None:
    """Write it with a final newline. A kill leaves the old file or the new one, whole."""
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_text(text + "\n", encoding="utf-8")
    unfinished.replace(path)


def fingerprint(path: Path) -> str:
    """A SHA-256 of the file. Of large weights it takes only the size and 256 evenly spaced samples,
    since hashing them whole would take longer than converting them."""
    size = path.stat().st_size
    sample = 1 << 14
    with path.open("rb") as file:
        if path.suffix != ".safetensors" or size <= 256 * sample:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, size // 256):
            file.seek(offset)
            digest.update(file.read(sample))
    return digest.hexdigest()


def module_folders(folder: Path) -> list[str]:
    """The subfolders that sentence-transformers' modules.json names."""
    modules = optional_json(folder / "modules.json", list)
    paths = (str(module.get("path") or "") for module in modules if isinstance(module, dict))
    return [path for path in paths if re.fullmatch(r"(\w[\w.-]{0,99}(/|$)){1,8}", path)]
