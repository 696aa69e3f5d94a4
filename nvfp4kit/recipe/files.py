"""Reads small YAML files of settings, built in or a user's, and names what is wrong with them."""

import difflib
import os
import reprlib
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from nvfp4kit.arguments import StrPath
from nvfp4kit.errors import RecipeError, first_line

MOST_BYTES, DEEPEST = 256 * 1024, 16
# Built-in files with this prefix state a comparison.
EVALUATION = "eval-"
_NOT_SPACES = {"no-break space": "\xa0", "tab": "\t"}
Model = TypeVar("Model", bound=BaseModel)


def built_in(evaluations: bool) -> dict[str, str]:
    """The text of each file of one kind that ships with the package, by name."""
    files = sorted(resources.files("nvfp4kit_recipes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8")
        for file in files
        if file.name.endswith(".yaml") and file.name.startswith(EVALUATION) == evaluations
    }


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def read_settings(given: StrPath, known: dict[str, str]) -> tuple[dict[str, Any], Path]:
    """The top-level mapping, with keys in lower case, and the folder that its paths start from."""
    if isinstance(given, str) and given.lower() in known:
        return _parse(known[given.lower()].encode(), given), Path()
    try:
        with Path(given).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise RecipeError(
            f"{given} is neither a recipe file nor one of {', '.join(known)}"
        ) from None
    except OSError as error:
        raise RecipeError(f"cannot read the recipe {given}: {error.strerror}") from error
    if len(content) > MOST_BYTES:
        raise RecipeError(f"the recipe {given} is over the limit of {MOST_BYTES // 1024} KB")
    return _parse(content, os.fspath(given)), Path(given).parent


def validated(kind: type[Model], settings: dict[str, Any], name: str) -> Model:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        key = str(problem["loc"][0])
        if problem["type"] == "missing":
            raise RecipeError(f"{name} lacks the key {key!r}") from None
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].partition(" ")[2].replace("tuple", "list")
            value = reprlib.repr(problem["input"])
            raise RecipeError(f"{name} sets {key} to {value}, but it {reason}") from None
        known = kind.model_fields
        near = difflib.get_close_matches(key, known, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(known)}."
        raise RecipeError(f"{name} has the unknown key {key!r}. {hint}") from None


def lower_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in mapping.items()}


def _parse(content: bytes, name: str) -> dict[str, Any]:
    try:
        settings = _PlainLoader(content, name).get_single_data()
    except RecipeError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        unseen = [what for what, code in _NOT_SPACES.items() if code.encode() in content]
        hint = f". It holds a {unseen[0]}, where YAML needs plain spaces." if unseen else ""
        raise RecipeError(f"{name}{line} is not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise RecipeError(f"{name} is not valid YAML: {first_line(error)}") from error
    if not isinstance(settings, dict):
        raise RecipeError(f"{name} must hold settings, such as 'method: search'")
    return lower_keys(settings)


class _PlainLoader(yaml.SafeLoader):
    """Refuses deep nesting, which overflows the stack; aliases, which can multiply a file's size;
    tags; and repeated keys, of which PyYAML would keep the last in silence."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self.name = name
        self._depth = 0

    def get_event(self) -> yaml.Event:
        event = super().get_event()
        self._depth += isinstance(event, yaml.CollectionStartEvent)
        self._depth -= isinstance(event, yaml.CollectionEndEvent)
        if self._depth > DEEPEST:
            raise RecipeError(f"{self.name} is nested more than {DEEPEST} levels deep")
        if isinstance(event, yaml.AliasEvent):
            raise RecipeError(
                f"{self.name} uses the YAML alias *{event.anchor}. Write the value out."
            )
        if tag := getattr(event, "tag", None):
            raise RecipeError(f"{self.name} uses a YAML tag, {tag}. Write plain values.")
        return event

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            lowered = str(key.value).lower()
            if lowered in seen:
                line = key.start_mark.line + 1
                raise RecipeError(f"{self.name}, line {line} sets {lowered} a second time")
            seen.add(lowered)
        return node
