"""Recipes: small YAML files that say how to quantize."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from nvfp4kit.errors import RecipeError
from nvfp4kit.formats.spec import FORMATS
from nvfp4kit.recipe import files

MOST_PATTERNS, MOST_ROWS = 4096, 1 << 16
# Tokens in a row of calibration text, and the most rows that GPTQ takes before distillation.
ROW, GPTQ_ROWS = 512, 256
_DEFAULT_ROWS = {"rtn": 32, "search": 32, "gptq": 256, "distill": 2048}
HUB_PREFIX, WIKITEXT = "hub:", {"wikitext2": "test", "wikitext2-valid": "validation"}
_FormatName = Literal[tuple(FORMATS)]  # type: ignore[valid-type]
_Pattern = Annotated[str, Field(min_length=1, max_length=256)]


class Recipe(BaseModel):
    """docs/recipes.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    method: Literal["rtn", "search", "gptq", "distill"] = "search"
    activations: bool = False
    smooth: bool = True
    bits: float | None = Field(default=None, ge=4.5, le=16)
    skip: tuple[_Pattern, ...] = Field(default=(), max_length=MOST_PATTERNS)
    pin: dict[_Pattern, _FormatName] = Field(default={}, max_length=MOST_PATTERNS)
    pack_head: bool = False
    kv_cache_scales: bool = False
    calibration: str | None = None
    calibration_rows: int | None = Field(default=None, ge=1, le=MOST_ROWS)
    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    seed: int = Field(default=0, ge=0, lt=1 << 32)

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
        recipe = files.validated(Recipe, self.model_dump() | given, "the call")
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
        if self.calibration and is_file(self.calibration):
            keys["calibration"] = Path(self.calibration).name
        return keys


def is_file(text: str | os.PathLike[str]) -> bool:
    """Whether this names a file of text, and not a data set."""
    if not isinstance(text, str) or text.startswith(HUB_PREFIX):
        return not isinstance(text, str)
    return text.lower() not in WIKITEXT or Path(text).is_file()


def text_beside(folder: Path, text: str | None) -> str | None:
    """A file that a recipe names is found from the recipe's own folder."""
    return str(folder / Path(text).expanduser()) if text and is_file(text) else text


def built_in_recipes() -> dict[str, str]:
    return files.built_in(evaluations=False)


def read_recipe(given: Recipe | str | os.PathLike[str]) -> Recipe:
    """A built-in recipe by name, or the one in a file."""
    if isinstance(given, Recipe):
        return given
    keys, folder = files.read_settings(given, built_in_recipes())
    recipe = files.validated(Recipe, keys, os.fspath(given))
    return recipe.model_copy(update={"calibration": text_beside(folder, recipe.calibration)})
