"""Which files beside a model's weights belong to it, and copying those into an output.

People upload outputs, so a side file is copied only if it is on the allowlist or a config names it.
"""

import atexit
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from nvfp4kit.checkpoint.folder import (
    CARD,
    CONFIG,
    MANIFEST,
    MORE_TOKENIZERS,
    TEMPLATES,
    Json,
    module_folders,
    optional_json,
)
from nvfp4kit.checkpoint.modelopt import SIDE_FILE

MOST_LISTED = 20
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


def without_private(settings: Json) -> Json:
    """A config without the local paths and access tokens that libraries save into it."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        return without_private(value) if isinstance(value, dict) else value

    return {key: cleaned(value) for key, value in settings.items() if not _is_private(key, value)}


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, list) and "token" not in key:
        return any(_is_private(key, item) for item in value)
    # An added token's `content` and a numbered label can be any text.
    if not isinstance(value, str) or key == "content" or key.isdigit():
        return False
    return bool(_PRIVATE_KEY.fullmatch(key) or _PRIVATE_VALUE.match(value))


def is_document(path: Path) -> bool:
    """A card, a licence or the like, which no result depends on."""
    return bool(_DOCUMENT.fullmatch(path.name))


def is_tokenizer_file(path: Path) -> bool:
    """Those of two tokenizers must not be mixed in one folder."""
    of_others = re.search(r"generation|processor|sentence_|modules|audio_", path.name)
    return path.name == TEMPLATES or bool(_MODEL_FILE.fullmatch(path.name) and not of_others)


def side_files(folder: Path) -> list[Path]:
    """All that belongs to the model besides its weights and config.json."""
    found = {*_named_by_configs(folder), *(folder / TEMPLATES).glob("[!.]*.jinja")}
    for path in (*folder.iterdir(), *folder.glob(f"{MORE_TOKENIZERS}/*")):
        if _MODEL_FILE.fullmatch(path.name) or is_document(path):
            found.add(path)
    for name in module_folders(folder):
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


def _named_by_configs(folder: Path) -> Iterator[Path]:
    """Vocabularies under other names, and the code in an `auto_map` with all that it imports. We
    never run that code, but a server that is told to trust it would miss it."""
    modules = []
    for path in folder.glob("*config.json"):
        if path.name == CONFIG or _MODEL_FILE.fullmatch(path.name):
            settings = optional_json(path, dict)
            modules += re.findall(r'"(\w{1,99})\.\w+"', json.dumps(settings.get("auto_map")))
            for key, value in settings.items():
                if re.fullmatch(r"\w*(vocab|merges|tokenizer|spm)_files?", key):
                    names = re.findall(r'"(\w[\w.-]{0,99})"', json.dumps(value))
                    yield from (folder / name for name in names if not _MODULE_FILE.match(name))
    for name in modules:  # The list grows as the loop goes.
        path = folder / f"{name}.py"
        if path.is_file():
            yield path
            code = path.read_text(encoding="utf-8", errors="replace")
            modules += set(re.findall(r"\bfrom \.(?: import )?(\w+)", code)) - set(modules)


def copy_side_files(source: Path, target: Path, card: str = CARD) -> None:
    """`card` is the name that the source's own card gets."""
    # The card comes last, so that it replaces a file that the source has under the name `card`.
    paths = sorted(side_files(source), key=lambda path: path.name.lower() == CARD.lower())
    _copy(paths, source, target, card)


def _copy(paths: list[Path], source: Path, target: Path, card: str) -> None:
    for path in paths:
        name = path.relative_to(source)
        copy = target / (card if str(name).lower() == CARD.lower() else name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        settings = optional_json(path, dict) if "config" in path.name.lower() else {}
        public = without_private(settings)
        if public != settings:
            copy.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")
        else:
            shutil.copyfile(path, copy)


def copy_tokenizer(source: Path, target: Path) -> None:
    """And a processor, without the card and licence."""
    _copy([path for path in side_files(source) if not is_document(path)], source, target, CARD)


def with_tokenizer(origin: Path | None, save: Callable[[Path], object]) -> Path:
    """A folder, which lasts as long as the process, with the side files of `origin`. What `save`
    writes into it takes the place of their tokenizer."""
    folder = Path(tempfile.mkdtemp(prefix="nvfp4kit-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if origin:
        copy_side_files(origin, folder)
        for path in filter(is_tokenizer_file, list(folder.iterdir())):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if (origin / SIDE_FILE).is_file():
            shutil.copyfile(origin / SIDE_FILE, folder / SIDE_FILE)
    save(folder)
    return folder


def left_behind(folder: Path, used: Collection[Path]) -> list[str]:
    """The names of what is in the folder besides the `used` files, for the user's eyes only."""
    entered = {parent for path in used for parent in path.parents if parent.is_relative_to(folder)}
    rest = {path for parent in entered for path in parent.iterdir()} - entered - set(used)
    names = sorted(
        path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        for path in rest
        if path.name not in (MANIFEST, ".gitattributes")
    )
    more = len(names) - MOST_LISTED
    names = [name.encode(errors="replace").decode() for name in names[:MOST_LISTED]]
    return [*names, f"and {more:,} more"] if more > 0 else names
