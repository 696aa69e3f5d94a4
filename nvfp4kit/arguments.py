"""Checks the arguments of public functions against their annotations."""

import functools
import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from nvfp4kit.errors import InputError

StrPath = str | os.PathLike[str]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_NUMBERS = {int: numbers.Integral, float: numbers.Real}
_WORDS = {
    int: "an integer", float: "a number", bool: "True or False", str: "a string", NoneType: "None",
    os.PathLike: "a path", Callable: "a function",
}  # fmt: skip


def check_arguments(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a public function, so that an argument of the wrong type raises InputError.

    Types come from the annotations, of which quoted ones and `Any` admit everything. NumPy scalars
    are passed on as Python's own.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
                value = bound.arguments[name] = value.item()
            if not _is_instance(value, annotation):
                wanted = _in_words(annotation)
                raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
        return function(*bound.args, **bound.kwargs)

    return checked


def _is_instance(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    inner = get_args(annotation)
    if kind in (Union, UnionType):
        if os.PathLike[str] in inner and isinstance(value, str) and "\0" in value:
            return False  # No file has such a name, and the OS functions raise ValueError.
        return any(_is_instance(value, option) for option in inner)
    if kind is Literal:
        return any(type(value) is type(option) and value == option for option in inner)
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    if kind in _NUMBERS:
        return isinstance(value, _NUMBERS[kind]) and not isinstance(value, bool)
    accepted: Any = (list, tuple) if kind is list else kind
    if not isinstance(value, accepted):
        return False
    if kind is os.PathLike:
        return isinstance(os.fspath(value), str) and "\0" not in os.fspath(value)
    if inner and issubclass(kind, Mapping):
        return all(_is_instance(k, inner[0]) and _is_instance(value[k], inner[1]) for k in value)
    if len(inner) == 1 and isinstance(value, Collection):
        return not isinstance(value, str | bytes) and all(_is_instance(x, inner[0]) for x in value)
    return True


def _in_words(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    inner = get_args(annotation)
    if kind in (Union, UnionType, Literal):
        return " or ".join(dict.fromkeys(map(repr if kind is Literal else _in_words, inner)))
    if kind in _WORDS:
        return _WORDS[kind]
    name = f"torch.{kind.__name__}" if kind.__module__ == "torch" else kind.__name__
    return f"a list (each item {_in_words(inner[0])})" if len(inner) == 1 else f"a {name}"
