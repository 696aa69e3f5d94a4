"""A model's folder: finding or downloading it, its JSON files and its side files."""

import json
import os
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nvfp4kit.errors import CheckpointError, first_line

MOST_JSON_BYTES = 100 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Weights in any format, their indexes and training state. None of them describes our output.
_OTHER_WEIGHTS = [
    "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.msgpack", "*.ot", "*.onnx",
    "*.onnx_data", "*.tflite", "*.gguf", "*.npz", "*.mlmodel", "*.nemo", "*.bin.index.json",
    "*.h5.index.json", "*.msgpack.index.json", "consolidated*", "params.json",
]  # fmt: skip
_REWRITTEN = [
    "*.safetensors", "*.index.json", "config.json", "hf_quant_config.json", "quantize_config.json",
    "quant_config.json", "recipe.yaml",
]  # fmt: skip
CARD, SOURCE_CARD = "README.md", "README.source.md"
_TEMPLATES = "additional_chat_templates"


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    """Whether `model` can only mean a repository on the Hugging Face Hub."""
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not Path(model).exists()


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder itself, or the downloaded copy of a hub repository."""
    if is_hub_id(model):
        return _download(str(model))
    folder = Path(model).expanduser()
    if not folder.exists():
        raise CheckpointError(f"the folder {model} does not exist")
    if not folder.is_dir():
        raise CheckpointError(f"{model} is a file. Give the folder that holds config.json.")
    return folder


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class _Bar(tqdm):
        """Shown only on a terminal, and only if there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": None, "delay": 1, "leave": False})

    # Of what lies in subfolders, only chat templates belong to the model.
    nested = [f"{_TEMPLATES[:i]}[!{letter}]*/*" for i, letter in enumerate(_TEMPLATES[:3])]
    try:
        skipped = [*_OTHER_WEIGHTS, *nested]
        folder = Path(snapshot_download(repository, ignore_patterns=skipped, tqdm_class=_Bar))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(repository, allow_patterns="pytorch_model*.bin*", tqdm_class=_Bar)
        return folder
    except Exception as error:  # The hub client raises its own, its HTTP library's and OS errors.
        raise CheckpointError(
            f"{repository} is not a folder, and could not be downloaded from the Hugging Face "
            f"Hub: {first_line(error)}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MOST_JSON_BYTES >> 20} MB")
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def replace_text(path: Path, text: str) -> None:
    """Write it with a final newline. A kill leaves the old file or the new one, whole."""
    (unfinished := path.with_name(f".{path.name}")).write_text(text + "\n", encoding="utf-8")
    unfinished.replace(path)


def side_files(folder: Path) -> list[Path]:
    """Tokenizer, templates, licence and the like. Hidden files, which may hold secrets, are not."""
    found = [*folder.iterdir(), *(folder / _TEMPLATES).glob("*.jinja")]
    unwanted = [".*", *_OTHER_WEIGHTS, *_REWRITTEN]
    return sorted(
        path
        for path in found
        if path.is_file() and not any(fnmatch(path.name.lower(), pattern) for pattern in unwanted)
    )


def copy_side_files(source: Path, target: Path, card: str = CARD) -> None:
    """`card` is the name that the source's own card gets."""
    for path in sorted(side_files(source), key=lambda path: path.name.lower() == CARD.lower()):
        copy = target / (card if path.name.lower() == CARD.lower() else path.relative_to(source))
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
