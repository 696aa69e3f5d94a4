import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import nvfp4kit
from nvfp4kit.arguments import check_arguments
from nvfp4kit.errors import InputError


@check_arguments
def example(
    path: str | os.PathLike[str] = "",
    *,
    count: int | None = None,
    share: float = 0,
    flag: bool = False,
    names: Sequence[str] = (),
    limits: Mapping[int, str] | None = None,
    mode: Literal["a", "b"] = "a",
    call: Callable[[], None] = print,
):
    """Gives back what it got."""
    return count, share, flag


@pytest.mark.parametrize("wrong", [
    {"path": 123}, {"path": b"x"}, {"path": "a\0b"}, {"path": Path("a\0b")}, {"path": None},
    {"count": "8"}, {"count": 2.5}, {"count": True}, {"count": np.ones(2)}, {"share": "x"},
    {"flag": "no"}, {"flag": 1}, {"names": "abc"}, {"names": [1]}, {"limits": {"0": "1GB"}},
    {"mode": "c"}, {"call": None},
], ids=str)  # fmt: skip
def test_an_argument_of_the_wrong_type_is_refused_by_name(wrong):
    with pytest.raises(InputError, match=f"^{next(iter(wrong))} must be "):
        example(**wrong)


def test_the_message_says_what_is_wanted_and_what_came():
    with pytest.raises(InputError, match=r"^count must be an integer or None, not '8'$"):
        example(count="8")


def test_numpy_scalars_arrive_as_pythons_own():
    got = example(Path("x"), count=np.int64(3), share=np.float32(2), flag=np.True_, names=["a"])

    assert [(type(x), x) for x in got] == [(int, 3), (float, 2.0), (bool, True)]


def test_the_signature_and_the_docstring_are_kept():
    assert "count" in inspect.signature(example).parameters
    assert example.__doc__ == "Gives back what it got."


@pytest.mark.parametrize("name", ["compare", "convert", "evaluate", "load", "verify"])
def test_a_public_function_checks_each_of_its_arguments(name):
    function = getattr(nvfp4kit, name)
    parameters = inspect.signature(function).parameters
    required = {
        key: "x" for key, parameter in parameters.items() if parameter.default is parameter.empty
    }

    for key in parameters:
        with pytest.raises(InputError, match=f"^{key} must be "):
            function(**required | {key: object()})
