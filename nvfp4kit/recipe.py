"""Recipes: small YAML files that say how to quantize."""

import difflib
import os
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from nvfp4kit.errors import RecipeError, first_line

MOST_BYTES, DEEPEST = 256 * 1024, 16


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["rtn", "search"] = "search"

    @field_validator("method", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


def built_in_recipes() -> dict[str, str]:
    """The text of each recipe that ships with the package, by name."""
    files = sorted(resources.files("nvfp4kit_recipes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8")
        for file in files
        if file.name.endswith(".yaml")
    }


def read_recipe(given: Recipe | str | os.PathLike[str]) -> Recipe:
    """A built-in recipe by name, or the one in a file."""
    if isinstance(given, Recipe):
        return given
    built_in = built_in_recipes()
    if isinstance(given, str) and given.lower() in built_in:
        return _parse(built_in[given.lower()].encode(), given)
    try:
        with Path(given).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        names = ", ".join(built_in)
        raise RecipeError(f"{given} is neither a recipe file nor one of {names}") from None
    except OSError as error:
        raise RecipeError(f"cannot read the recipe {given}: {error.strerror}") from error
    if len(content) > MOST_BYTES:
        raise RecipeError(f"the recipe {given} is over the limit of {MOST_BYTES // 1024} KB")
    return _parse(content, os.fspath(given))


def _parse(content: bytes, name: str) -> Recipe:
    try:
        settings = _settings(content, name)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{name}{line} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, RecipeError):
            raise
        raise RecipeError(f"{name} is not valid YAML: {first_line(error)}") from error
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].removeprefix("Input ")
            raise RecipeError(
                f"{name} sets {key} to {problem['input']!r}, but it {reason}"
            ) from None
        near = difflib.get_close_matches(key, Recipe.model_fields, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(Recipe.model_fields)}."
        raise RecipeError(f"{name} has the unknown key {key!r}. {hint}") from None


def _settings(content: bytes, name: str) -> dict[str, Any]:
    """The top-level mapping, with keys in lower case."""
    depth = 0
    for event in yaml.parse(content):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            raise RecipeError(f"{name} is nested more than {DEEPEST} levels deep")
        if isinstance(event, yaml.AliasEvent):
            raise RecipeError(f"{name} uses the YAML alias *{event.anchor}. Write the value out.")
        if tag := getattr(event, "tag", None):
            raise RecipeError(f"{name} uses a YAML tag, {tag}. Write plain values.")
    root = yaml.compose(content, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        raise RecipeError(f"{name} must hold settings, such as 'method: search'")
    seen = set()
    for key, _ in root.value:
        if (lowered := str(key.value).lower()) in seen:
            raise RecipeError(
                f"{name}, line {key.start_mark.line + 1} sets {lowered} a second time"
            )
        seen.add(lowered)
    return {str(key).lower(): value for key, value in yaml.safe_load(content).items()}
