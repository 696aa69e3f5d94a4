"""What to compare: from a call, or from an evaluation recipe that states all of it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from nvfp4kit.checkpoint.folder import is_hub_id
from nvfp4kit.errors import RecipeError
from nvfp4kit.evaluation.tasks import is_task_file, split_tasks
from nvfp4kit.recipe import files
from nvfp4kit.recipe.schema import Recipe, built_in_recipes, read_recipe, text_beside

MOST_ENTRIES = 64


class Request(BaseModel):
    """docs/evaluation.md explains each key."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    model: str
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


def read_request(given: str | os.PathLike[str], changes: dict[str, Any]) -> Request:
    """`given` is a model or an evaluation recipe. `changes` that are set replace its keys."""
    known, name = files.built_in(evaluations=True), os.fspath(given)
    keys: dict[str, Any] = {"model": name}
    if name.lower().endswith((".yaml", ".yml")) or (
        name.lower() in known and not Path(name).exists()
    ):
        keys, folder = files.read_settings(given, known)
        keys = _from_folder(files.validated(Request, keys, name), folder)
    return files.validated(
        Request, keys | {k: x for k, x in changes.items() if x not in (None, [])}, name
    )


def _from_folder(request: Request, folder: Path) -> dict[str, Any]:
    def model(name: str) -> str:
        found = folder / Path(name).expanduser()
        return name if is_hub_id(name) and not found.exists() else str(found)

    def recipe(item: Any) -> Any:
        if isinstance(item, dict):
            item = files.lower_keys(item)
            paths = {"recipe": recipe, "calibration": lambda text: text_beside(folder, text)}
            return item | {k: f(item[k]) for k, f in paths.items() if isinstance(item.get(k), str)}
        return item if str(item).lower() in built_in_recipes() else str(folder / str(item))

    return request.model_dump() | {
        "model": model(request.model),
        "recipes": [recipe(item) for item in request.recipes],
        "checkpoints": [model(name) for name in request.checkpoints],
        "calibration": text_beside(folder, request.calibration),
        "data": text_beside(folder, request.data),
        "tasks": [str(folder / x) if is_task_file(x) else x for x in split_tasks(request.tasks)],
    }


def candidates(request: Request) -> list[Candidate]:
    """Their names are distinct, also as names of folders."""
    found = [Candidate(*_named_recipe(item, request)) for item in request.recipes]
    found += [Candidate(Path(name).resolve().name, None, name) for name in request.checkpoints]
    if not found:
        raise RecipeError("there is nothing to compare. Give a recipe or a checkpoint.")
    taken = set[str]()
    for at, candidate in enumerate(found):
        name, number = candidate.name, 1
        while folder_name(name) in taken:
            name = f"{candidate.name} ({(number := number + 1)})"
        taken.add(folder_name(name))
        found[at] = candidate._replace(name=name)
    return found


def folder_name(name: str) -> str:
    words = re.findall(r"[^\W_]+(?:\.\d+)?", name.lower())
    return "-".join(words)[-80:] or "unnamed"


def _named_recipe(item: Any, request: Request) -> tuple[str, Recipe]:
    """An item is a recipe, or recipe keys with a `name` and the `recipe` to start from."""
    keys = files.lower_keys(item) if isinstance(item, dict) else {"recipe": item}
    base, name = keys.pop("recipe", "fast"), keys.pop("name", None)
    if not isinstance(base, Recipe | str | os.PathLike):
        raise RecipeError(f"a recipe is a name or a file, not {base!r}")
    name = str(name or (base.method if isinstance(base, Recipe) else Path(base).stem))
    recipe = files.validated(Recipe, read_recipe(base).model_dump() | keys, f"the recipe {name}")
    shared = {"calibration": request.calibration, "calibration_rows": request.calibration_rows}
    return name, recipe.changed(
        **{k: x for k, x in shared.items() if recipe.needs_text and k not in keys}
    )


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Sequence) and not isinstance(items, str) else [items]
