"""What to compare: from a call, or from an evaluation recipe that states all of it."""

import os
import re
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from nvfp4kit.arguments import StrPath
from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.hub import is_hub_id
from nvfp4kit.errors import RecipeError
from nvfp4kit.evaluation.tasks import split_tasks
from nvfp4kit.recipe import files
from nvfp4kit.recipe.schema import Recipe, built_in_recipes, read_recipe, text_beside

MOST_ENTRIES = 64


class Request(BaseModel):
    """docs/evaluation.md explains each key."""

    model_config = ConfigDict(extra="forbid")

    model: str
    revision: str | None = None
    recipes: list[Any] = Field([], max_length=MOST_ENTRIES)
    checkpoints: list[str] = Field([], max_length=MOST_ENTRIES)
    calibration: str | None = None
    calibration_rows: int | None = None
    data: str | None = None
    window: int | None = None
    windows: int | None = None
    stride: int | None = None
    tasks: list[str] = []


class Candidate(NamedTuple):
    name: str
    recipe: Recipe | None  # or else it is a checkpoint from elsewhere
    checkpoint: str = ""


def read_request(given: StrPath, changes: Json) -> Request:
    """`given` is a model or an evaluation recipe. `changes` that are set replace its keys."""
    name = os.fspath(given)
    known = files.built_in(evaluations=True)
    is_built_in = name.lower() in known and not Path(name).exists()
    keys: Json = {"model": name}
    if is_built_in or files.is_yaml(name):
        keys, folder = files.read_settings(given, known)
        keys = _from_folder(files.validated(Request, keys, name), folder)
    keys |= {key: value for key, value in changes.items() if value not in (None, [])}
    return files.validated(Request, keys, name)


def _from_folder(request: Request, folder: Path) -> Json:
    """Its keys, with paths that start from the folder of the file that it was read from."""

    def model(name: str) -> str:
        found = folder / Path(name).expanduser()
        return name if is_hub_id(name) and not found.exists() else str(found)

    def recipe(item: Any) -> Any:
        if not isinstance(item, dict):
            return item if str(item).lower() in built_in_recipes() else str(folder / str(item))
        keys = files.lower_keys(item)
        if isinstance(keys.get("recipe"), str):
            keys["recipe"] = recipe(keys["recipe"])
        if isinstance(keys.get("calibration"), str):
            keys["calibration"] = text_beside(folder, keys["calibration"])
        return keys

    return request.model_dump() | {
        "model": model(request.model),
        "recipes": [recipe(item) for item in request.recipes],
        "checkpoints": [model(name) for name in request.checkpoints],
        "calibration": text_beside(folder, request.calibration),
        "data": text_beside(folder, request.data),
        "tasks": [str(folder / x) if files.is_yaml(x) else x for x in split_tasks(request.tasks)],
    }


def candidates(request: Request) -> list[Candidate]:
    """Their names are distinct, also as names of folders."""
    found = [_recipe_candidate(item, request) for item in request.recipes]
    found += [Candidate(Path(name).resolve().name, None, name) for name in request.checkpoints]
    if not found:
        raise RecipeError("there is nothing to compare. Give a recipe or a checkpoint.")
    by_folder: dict[str, Candidate] = {}
    for candidate in found:
        numbered = (f"{candidate.name} ({number})" for number in count(2))
        name = candidate.name
        while folder_name(name) in by_folder:
            name = next(numbered)
        by_folder[folder_name(name)] = candidate._replace(name=name)
    return list(by_folder.values())


def folder_name(name: str) -> str:
    words = re.findall(r"[^\W_]+(?:\.\d+)?", name.lower())
    return "-".join(words)[-80:] or "unnamed"


def _recipe_candidate(item: Any, request: Request) -> Candidate:
    """An item is a recipe, or recipe keys with a `name` and the `recipe` to start from."""
    keys = files.lower_keys(item) if isinstance(item, dict) else {"recipe": item}
    base = keys.pop("recipe", "fast")
    if not isinstance(base, Recipe | str | os.PathLike):
        raise RecipeError(f"a recipe is a name or a file, not {base!r}")
    name = str(
        keys.pop("name", None) or (base.method if isinstance(base, Recipe) else Path(base).stem)
    )
    recipe = files.validated(Recipe, read_recipe(base).model_dump() | keys, f"the recipe {name}")
    shared = {"calibration", "calibration_rows"} - keys.keys() if recipe.needs_text else set()
    return Candidate(name, recipe.changed(**request.model_dump(include=shared)))
