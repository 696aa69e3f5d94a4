"""Recipes: small YAML files that say how to quantize."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from nvfp4kit.arguments import StrPath
from nvfp4kit.errors import RecipeError
from nvfp4kit.formats.spec import FORMATS
from nvfp4kit.recipe import files

MOST_PATTERNS, MOST_ROWS = 4096, 1 << 16
ROW = 512  # tokens in a row of calibration text
GPTQ_ROWS = 768  # the most that GPTQ takes before distillation
# Distillation: the rows of a step, and by default so many passes, up to so many steps.
STEP_ROWS, EPOCHS, MOST_STEPS = 16, 8, 500
CONTINUATIONS = 3  # the most rows that the model writes for each row of a short text
HUB_PREFIX = "hub:"
WIKITEXT = {"wikitext2": "test", "wikitext2-valid": "validation"}  # the split that each name means
# The name of the calibration text in the package, and how many rows of it are read by default.
BUNDLED, BUNDLED_ROWS = "bundled", 5


def rows_of_length(count: int, length: int) -> int:
    """Rows are counted in ROW tokens, so fewer longer ones take the place of `count`."""
    return math.ceil(count * ROW / max(length, ROW))


class Method(NamedTuple):
    # "module:function". It takes a Group and its weights, and a GroupData if it `learns`, and
    # returns the group's stored tensors. It is named here so that reading a recipe needs no torch.
    quantizer: str
    learns: bool = False  # whether it fits the weights to text
    rows: int = 32  # of calibration text, by default


METHODS = {
    "rtn": Method("nvfp4kit.methods.rtn:round_to_nearest"),
    "search": Method("nvfp4kit.methods.rtn:search_scales"),
    "gptq": Method("nvfp4kit.methods.gptq:gptq", learns=True, rows=256),
    "distill": Method("nvfp4kit.methods.distill:initialize", learns=True, rows=4096),
}


def _lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


if TYPE_CHECKING:
    _MethodName = str
    _FormatName = str
else:
    _MethodName = Annotated[Literal[tuple(METHODS)], BeforeValidator(_lowercase)]
    _FormatName = Annotated[Literal[tuple(FORMATS)], BeforeValidator(_lowercase)]
_Pattern = Annotated[str, Field(min_length=1, max_length=256)]


class Recipe(BaseModel):
    """docs/recipes.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    method: _MethodName = "search"
    activations: bool = False
    smooth: bool = False
    yaqa: bool = False
    bits: float | None = Field(default=None, ge=4.5, le=16)
    skip: tuple[_Pattern, ...] = Field(default=(), max_length=MOST_PATTERNS)
    pin: dict[_Pattern, _FormatName] = Field(default={}, max_length=MOST_PATTERNS)
    pack_head: bool = False
    kv_cache_scales: bool = False
    calibration: str | None = None
    mix_bundled: bool = False
    calibration_rows: int | None = Field(default=None, ge=1, le=MOST_ROWS)
    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    seed: int = Field(default=0, ge=0, lt=1 << 32)

    @field_validator("calibration")
    @classmethod
    def _bundled_in_any_case(cls, value: str | None) -> str | None:
        return BUNDLED if _lowercase(value) == BUNDLED else value

    @field_validator("pin", mode="before")
    @classmethod
    def _none_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("skip", mode="before")
    @classmethod
    def _one_or_none(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        return () if value is None else value

    @property
    def quantizer(self) -> Callable[..., dict[str, Any]]:
        return resolve_name(METHODS[self.method].quantizer)

    @property
    def learns(self) -> bool:
        return METHODS[self.method].learns

    @property
    def distills(self) -> bool:
        return self.method == "distill"

    @property
    def rows(self) -> int:
        default = BUNDLED_ROWS if self.calibration == BUNDLED else METHODS[self.method].rows
        return self.calibration_rows or default

    def continued_rows(self, rows: int) -> int:
        """How many the model writes, to distil on a text that has only so many."""
        return max(min(self.rows - rows, CONTINUATIONS * rows), 0)

    def steps_for(self, rows: int) -> int:
        return self.steps or min(math.ceil(EPOCHS * rows / STEP_ROWS), MOST_STEPS)

    @property
    def is_layerwise(self) -> bool:
        """Whether each layer is quantized as the text reaches it."""
        return self.learns or self.activations

    @property
    def needs_text(self) -> bool:
        return self.is_layerwise or self.kv_cache_scales or self.bits is not None

    @property
    def may_skip_calibration(self) -> bool:
        """Whether the user asked for nothing that `without_text` would drop."""
        needed = self.activations or self.kv_cache_scales or (self.bits or 0) > 4.5
        return self.calibration == BUNDLED and not needed

    def without_text(self) -> "Recipe":
        """The recipe fast, with the same choice of layers."""
        return Recipe(skip=self.skip, pin=self.pin, pack_head=self.pack_head)

    def changed(self, **changes: Any) -> "Recipe":
        """With each of these keys that is not None, checked to make sense together."""
        given = {key: value for key, value in changes.items() if value is not None}
        recipe = files.validated(Recipe, self.model_dump() | given, "the call")
        for key in ("calibration", "calibration_rows"):
            if getattr(recipe, key) is not None and not recipe.needs_text:
                raise RecipeError(
                    f"{key} is set, but the method {recipe.method} reads no text. Use the recipe "
                    "auto, calibrated, best, w4a4 or best-w4a4."
                )
        if recipe.steps and not recipe.distills:
            raise RecipeError(f"steps is set, but the method is {recipe.method} and not distill")
        return recipe

    def for_record(self) -> dict[str, Any]:
        """The keys that matter, and of a local file only its name."""
        keys = {"method": self.method} | self.model_dump(mode="json", exclude_defaults=True)
        if self.learns:  # A record that lacks the key is from 0.2.0, where it was on by default.
            keys["smooth"] = self.smooth
        if self.calibration:
            keys["calibration"] = public_name(self.calibration)
        return keys


def is_file(text: StrPath) -> bool:
    """Whether this names a file of text, and not a data set or the bundled text."""
    if not isinstance(text, str):
        return True
    if text.startswith(HUB_PREFIX) or text == BUNDLED:
        return False
    return text.lower() not in WIKITEXT or Path(text).is_file()


def public_name(text: StrPath) -> str:
    """What a card or report calls a text. It leaves out local folders, also those of a data set."""
    if is_file(text):
        return Path(text).name
    data_set, colon, rest = str(text).removeprefix(HUB_PREFIX).partition(":")
    if str(text).startswith(HUB_PREFIX) and Path(data_set).expanduser().is_dir():
        return f"{HUB_PREFIX}{Path(data_set).name}{colon}{rest}"
    return str(text)


def text_beside(folder: Path, text: str | None) -> str | None:
    """A file that a recipe names is found from the recipe's own folder."""
    return str(folder / Path(text).expanduser()) if text and is_file(text) else text


def built_in_recipes() -> dict[str, str]:
    return files.built_in(evaluations=False)


def read_recipe(given: Recipe | StrPath) -> Recipe:
    """A built-in recipe by name, or the one in a file."""
    if isinstance(given, Recipe):
        return given
    keys, folder = files.read_settings(given, built_in_recipes())
    recipe = files.validated(Recipe, keys, os.fspath(given))
    return recipe.model_copy(update={"calibration": text_beside(folder, recipe.calibration)})
