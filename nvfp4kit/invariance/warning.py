"""The warning that names the layers outside the batch-invariance guarantee."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

is_silenced = ContextVar("is_silenced", default=False)


class InvarianceWarning(UserWarning):
    """Some layers of a loaded model may give results that depend on the batch."""


@contextmanager
def no_invariance_warning() -> Iterator[None]:
    """For loads whose caller never sees the model, and is promised nothing of it."""
    before = is_silenced.set(True)
    try:
        yield
    finally:
        is_silenced.reset(before)


def describe(name: str, module: nn.Module, reason: str) -> str:
    """With layer numbers as `*`."""
    return f"{re.sub(r'[.][0-9]+', '.*', name) or 'the model'} ({type(module).__name__}) {reason}"


def warn_outside(outside: list[str]) -> None:
    if outside and not is_silenced.get():
        message = f"these layers are outside the batch-invariance guarantee: {'; '.join(outside)}"
        warnings.warn(message, InvarianceWarning, stacklevel=2)
