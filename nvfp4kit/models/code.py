"""What transformers' own source says of a module."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def source_of(function: Callable[..., Any]) -> str:
    return inspect.getsource(function)


@cache
def weights_read_by(owner: type) -> frozenset[str]:
    """The children whose `.weight` a module computes with, as Mamba's mixer does."""
    found: set[str] = set()
    for base in owner.__mro__:
        if base.__module__.startswith(("transformers.models", "torch.nn.modules.transformer")):
            for name, member in vars(base).items():
                if inspect.isfunction(member) and not re.search("init|resize|tie|embeddings", name):
                    source = source_of(member)
                    found.update(
                        re.findall(
                            r"self\.(\w+)\.weight\b(?!\.dtype|\.device|, torch\.Tensor)", source
                        )
                    )
    return frozenset(found)
