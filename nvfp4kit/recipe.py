"""Recipes: small YAML files that say how to quantize."""

import difflib
import os
import reprlib
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from nvfp4kit.errors import RecipeError, first_line

MOST_BYTES, DEEPEST, MOST_PATTERNS, MOST_ROWS = 256 * 1024, 16, 4096, 1 << 16
# Tokens in a row of calibration text, and the most rows that GPTQ takes before distillation.
ROW, GPTQ_ROWS = 512, 256
_DEFAULT_ROWS = {"rtn": 32, "search": 32, "gptq": 256, "distill": 2048}
HUB_PREFIX = "hub:"
Format = Literal["nvfp4", "fp8", "dense"]
_Pattern = Annotated[str, Field(min_length=1, max_length=256)]


class Recipe(BaseModel):
    """docs/recipes.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    method: Literal["rtn", "search", "gptq", "distill"] = "search"
    activations: bool = False
    smooth: bool = True
    bits: float | None = Field(None, ge=4.5, le=16)
    skip: tuple[_Pattern, ...] = Field((), max_length=MOST_PATTERNS)
    pin: dict[_Pattern, Format] = Field({}, max_length=MOST_PATTERNS)
    pack_head: bool = False
    kv_cache_scales: bool = False
    calibration: str | None = None
    calibration_rows: int | None = Field(None, ge=1, le=MOST_ROWS)
    steps: int | None = Field(None, ge=1, le=1_000_000)
    seed: int = Field(0, ge=0, lt=1 << 32)

    @field_validator("method", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("pin", mode="before")
    @classmethod
    def _formats_in_any_case(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        return {pattern: cls._any_case(format) for pattern, format in value.items()}

    @field_validator("skip", mode="before")
    @classmethod
    def _one_or_none(cls, value: Any) -> Any:
        return () if value is None else [value] if isinstance(value, str) else value

    @property
    def learns(self) -> bool:
        """Whether the weights are fitted to text."""
        return self.method in ("gptq", "distill")

    @property
    def rows(self) -> int:
        return self.calibration_rows or _DEFAULT_ROWS[self.method]

    @property
    def in_sequence(self) -> bool:
        """Whether each layer is quantized as the text reaches it."""
        return self.learns or self.activations

    @property
    def needs_text(self) -> bool:
        return self.in_sequence or self.kv_cache_scales or self.bits is not None

    def changed(self, **changes: Any) -> "Recipe":
        """With each of these keys that is not None, checked to make sense together."""
        given = {key: value for key, value in changes.items() if value is not None}
        recipe = _validated(self.model_dump() | given, "the call")
        for key in ("calibration", "calibration_rows"):
            if getattr(recipe, key) is not None and not recipe.needs_text:
                raise RecipeError(
                    f"{key} is set, but the method {recipe.method} reads no text. Use the recipe "
                    "calibrated, best or w4a4."
                )
        if recipe.steps and recipe.method != "distill":
            raise RecipeError(f"steps is set, but the method is {recipe.method} and not distill")
        return recipe

    def for_record(self) -> dict[str, Any]:
        """The keys that matter, and of a local file only its name."""
        keys = {"method": self.method} | self.model_dump(mode="json", exclude_defaults=True)
        if self.calibration and not self.calibration.startswith(HUB_PREFIX):
            keys["calibration"] = Path(self.calibration).name
        return keys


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
    recipe = _parse(content, os.fspath(given))
    if recipe.calibration and not recipe.calibration.startswith(HUB_PREFIX):
        beside = Path(given).parent / Path(recipe.calibration).expanduser()
        return recipe.model_copy(update={"calibration": str(beside)})
    return recipe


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
    return _validated(settings, name)


def _validated(settings: dict[str, Any], name: str) -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].partition(" ")[2].replace("tuple", "list")
            value = reprlib.repr(problem["input"])
            raise RecipeError(f"{name} sets {key} to {value}, but it {reason}") from None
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
    nested = [value for _, value in root.value if isinstance(value, yaml.MappingNode)]
    for mapping in (root, *nested):
        seen = set()
        for key, _ in mapping.value:
            if (lowered := str(key.value).lower()) in seen:
                line = key.start_mark.line + 1
                raise RecipeError(f"{name}, line {line} sets {lowered} a second time")
            seen.add(lowered)
    return {str(key).lower(): value for key, value in yaml.safe_load(content).items()}
