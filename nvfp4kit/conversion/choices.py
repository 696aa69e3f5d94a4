"""The formats that a recipe's `skip` and `pin` ask for."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from nvfp4kit.conversion.reasons import why_not_fp8
from nvfp4kit.errors import RecipeError
from nvfp4kit.formats.spec import (
    DENSE,
    FORMATS,
    FP8,
    Format,
)
from nvfp4kit.models.layers import Layer
from nvfp4kit.recipe.schema import Recipe


def matches(pattern: str, layer: Layer) -> bool:
    """A pattern matches any run of whole parts of a layer's name, in any letter case."""
    wanted = f"*.{pattern.lower()}.*"
    return any(fnmatchcase(f".{name.lower()}.", wanted) for name in (layer.name, layer.module))


def widest(formats: Sequence[Format]) -> Format:
    return max(formats, key=lambda format: format.bits)


def pinned_formats(
    recipe: Recipe, layers: list[Layer], reasons: Mapping[str, str | None]
) -> dict[str, Format]:
    """For each layer that a pattern matches. `reasons` says why some cannot be quantized."""
    found = dict[str, Format]()
    wishes: list[tuple[str, Format]] = [(pattern, DENSE) for pattern in recipe.skip]
    for pattern, format in (*wishes, *((x, FORMATS[name]) for x, name in recipe.pin.items())):
        matched = [layer for layer in layers if matches(pattern, layer)]
        names = [layer.name for layer in matched]
        if not names:
            raise RecipeError(
                f"the pattern {pattern!r} matches no linear layer. They have names such as "
                f"{layers[len(layers) // 2].name}."
            )
        if format is not DENSE and all(reasons[name] for name in names):
            why = reasons[names[0]]
            raise RecipeError(
                f"{pattern!r} is pinned to {format.name}, but {names[0]} stays dense: {why}"
            )
        refused = (why_not_fp8(layer, recipe.activations) for layer in matched)
        if format is FP8 and (why := next(filter(None, refused), None)):
            raise RecipeError(f"{pattern!r} is pinned to fp8, but {why}")
        found |= {name: widest([format, found.get(name, format)]) for name in names}
    return found
