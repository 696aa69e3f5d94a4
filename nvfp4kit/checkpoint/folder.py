"""A model's folder: finding or downloading it, its JSON files, and which side files are its own.

People upload outputs, so a side file is copied only if it is on the allowlist or a config names it.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from nvfp4kit.errors import CheckpointError, first_line

MOST_JSON_BYTES, MOST_LISTED = 100 << 20, 20
CONFIG, CARD, SOURCE_CARD = "config.json", "README.md", "README.source.md"
MANIFEST = ".nvfp4kit.json"  # in an output: the files that we wrote
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_NOT_DOWNLOADED = [
    "*/*", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.msgpack", "*.ot", "*.onnx",
    "*.onnx_data", "*.tflite", "*.gguf", "*.npz", "*.mlmodel", "*.nemo", "consolidated*",
]  # fmt: skip
_TEMPLATES, _MORE_TOKENIZERS = "additional_chat_templates", "*_tokenizer"
# What the tokenizers, processors and generation of transformers and sentence-transformers read.
_MODEL_FILE = re.compile(
    r"""(tokenizer|special_tokens_map|added_tokens|tekken|chat_template|modules|normalizer|emoji
        |byte_maps|word_shape|word_pronunciation|(entity_|target_)?vocab(-src|-tgt)?
        |config_sentence_transformers|(tokenizer|generation|processor|(video_)?preprocessor
        |audio_tokenizer|sentence_\w+)_config)\.json
    |(vocab|merges|dict)\.txt|bpe\.codes|chat_template\.jinja|prophetnet\.tokenizer|\w.*\.tiktoken
    |(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\w+)?
    |(source|target)\.spm""",
    re.IGNORECASE | re.VERBOSE,
)
_MODULE_FILE = re.compile(r"(\w+_)?config\.json|model\.safetensors|pytorch_model\.bin")
_TERMS = r"LICEN[CS]E|COPYING|NOTICES?|(ACCEPTABLE.)?US(AG)?E.POLICY|TERMS.OF.USE"
# Only in capitals may such a word be part of a longer name, as in LICENSE-MODEL.
_DOCUMENT = re.compile(
    rf"(?i:README(\.source)?\.md|({_TERMS})(\.(txt|md|rst|pdf))?)|(?!.*(?i:key|token|secret))"
    rf"([\w -]+[_ -])?({_TERMS})([_ -][\w -]+(\.\d+)*)?(?i:\.(txt|md|rst|pdf))?"
)
_PRIVATE_KEY = re.compile(r"_?name_or_path|cache_dir|(hf_|access_|(use_)?auth_)?token|\w*api_key")
_PRIVATE_VALUE = re.compile(r"(~|\.\.?|[A-Za-z]:|[/\\][\w.-]+)[/\\]\S|hf_[A-Za-z0-9]{30}")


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

    try:
        folder = Path(
            snapshot_download(repository, ignore_patterns=_NOT_DOWNLOADED, tqdm_class=_Bar)
        )
        # The files at the top say what else is needed.
        rest = [f"{name}/*" for name in (_TEMPLATES, _MORE_TOKENIZERS, *_module_folders(folder))]
        for weights, pickled in (("model", "pytorch_model"), ("adapter_model", "adapter_model")):
            if not any(folder.glob(f"{weights}*.safetensors")):
                rest.append(f"{pickled}*.bin")
        rest.append(CONFIG)  # The hub client warns if nothing matches.
        snapshot_download(repository, revision=folder.name, allow_patterns=rest, tqdm_class=_Bar)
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
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_text(text + "\n", encoding="utf-8")
    unfinished.replace(path)


def fingerprint(path: Path) -> str:
    """A SHA-256 of the file. Of large weights it takes only the size and 256 evenly spaced samples,
    since hashing them whole would take longer than converting them."""
    size, sample = path.stat().st_size, 1 << 14
    with path.open("rb") as file:
        if path.suffix != ".safetensors" or size <= 256 * sample:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, size // 256):
            file.seek(offset)
            digest.update(file.read(sample))
    return digest.hexdigest()


def without_private(settings: dict[str, Any]) -> dict[str, Any]:
    """A config without the local paths and access tokens that libraries save into it."""

    def is_private(key: str, value: Any) -> bool:
        if isinstance(value, list) and "token" not in key:
            return any(is_private(key, item) for item in value)
        # An added token's `content` and a numbered label can be any text.
        if not isinstance(value, str) or key == "content" or key.isdigit():
            return False
        return bool(_PRIVATE_KEY.fullmatch(key) or _PRIVATE_VALUE.match(value))

    return {
        key: without_private(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not is_private(key, value)
    }


def is_document(path: Path) -> bool:
    """A card, a licence or the like, which no result depends on."""
    return bool(_DOCUMENT.fullmatch(path.name))


def side_files(folder: Path) -> list[Path]:
    """All that belongs to the model besides its weights and config.json."""
    found = {*_named_by_configs(folder), *(folder / _TEMPLATES).glob("[!.]*.jinja")}
    for path in (*folder.iterdir(), *folder.glob(f"{_MORE_TOKENIZERS}/*")):
        if _MODEL_FILE.fullmatch(path.name) or is_document(path):
            found.add(path)
    for name in _module_folders(folder):
        for path in (folder / name).rglob("*"):
            if _MODEL_FILE.fullmatch(path.name) or _MODULE_FILE.fullmatch(path.name):
                found.add(path)
    return sorted(path for path in found if path.is_file() and _is_own_file(folder, path))


def _is_own_file(folder: Path, path: Path) -> bool:
    """A link could lead to any file of the user's. It may lead to a file of its own name or to
    another document, outside hidden folders, or into a cache that names files by their hash."""
    root, target = folder.resolve(), path.resolve()
    if not path.parent.resolve().is_relative_to(root):
        return False
    if re.search(r"[0-9a-f]{30}", target.name):
        return True
    hidden = any(part.startswith(".") for part in set(target.parts) - set(root.parts))
    return not hidden and (target.name == path.name or (is_document(target) and is_document(path)))


def _optional_json(path: Path) -> Any:
    """None if it cannot be read. Whatever needs the file says what is wrong with it."""
    try:
        return json.loads(path.read_bytes()) if path.stat().st_size <= MOST_JSON_BYTES else None
    except (OSError, ValueError, RecursionError):
        return None


def _module_folders(folder: Path) -> list[str]:
    """The subfolders that sentence-transformers' modules.json names."""
    modules = _optional_json(folder / "modules.json")
    modules = modules if isinstance(modules, list) else []
    paths = (str(module.get("path") or "") for module in modules if isinstance(module, dict))
    return [path for path in paths if re.fullmatch(r"(\w[\w.-]{0,99}(/|$)){1,8}", path)]


def _named_by_configs(folder: Path) -> Iterator[Path]:
    """Vocabularies under other names, and the code in an `auto_map` with all that it imports. We
    never run that code, but a server that is told to trust it would miss it."""
    modules = []
    for path in folder.glob("*config.json"):
        settings = _optional_json(path)
        if isinstance(settings, dict) and (path.name == CONFIG or _MODEL_FILE.fullmatch(path.name)):
            modules += re.findall(r'"(\w{1,99})\.\w+"', json.dumps(settings.get("auto_map")))
            for key, value in settings.items():
                if re.fullmatch(r"\w*(vocab|merges|tokenizer|spm)_files?", key):
                    names = re.findall(r'"(\w[\w.-]{0,99})"', json.dumps(value))
                    yield from (folder / name for name in names if not _MODULE_FILE.match(name))
    for name in modules:  # The list grows as the loop goes.
        if (path := folder / f"{name}.py").is_file():
            yield path
            code = path.read_text(encoding="utf-8", errors="replace")
            modules += set(re.findall(r"\bfrom \.(?: import )?(\w+)", code)) - set(modules)


def copy_side_files(source: Path, target: Path, card: str = CARD) -> None:
    """`card` is the name that the source's own card gets."""
    for path in sorted(side_files(source), key=lambda path: path.name.lower() == CARD.lower()):
        name = path.relative_to(source)
        copy = target / (card if str(name).lower() == CARD.lower() else name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        settings = _optional_json(path) if "config" in path.name.lower() else None
        if isinstance(settings, dict) and (public := without_private(settings)) != settings:
            copy.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")
        else:
            shutil.copyfile(path, copy)


def left_behind(folder: Path, used: Collection[Path]) -> list[str]:
    """The names of what is in the folder besides the `used` files, for the user's eyes only."""
    entered = {parent for path in used for parent in path.parents if parent.is_relative_to(folder)}
    rest = {path for parent in entered for path in parent.iterdir()} - entered - set(used)
    names = sorted(
        path.relative_to(folder).as_posix() + "/" * path.is_dir()
        for path in rest
        if path.name not in (MANIFEST, ".gitattributes")
    )
    more = len(names) - MOST_LISTED
    names = [name.encode(errors="replace").decode() for name in names[:MOST_LISTED]]
    return [*names, f"and {more:,} more"] if more > 0 else names
