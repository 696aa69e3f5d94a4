"""`register`: sends transformers' `from_pretrained` through our loader for NVFP4 checkpoints.

It wraps the method. A quantizer in transformers' table would not do: the table lacks ModelOpt's
layout, needs the compressed-tensors package for the other, and is asked only after the dense
model's loader has been chosen.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from nvfp4kit.invariance.pooling import follow_packed_model
from nvfp4kit.loading.pretrained import load_if_packed

_lock = threading.Lock()
_users: list[object] = []
_undo = ExitStack()


class Registration(AbstractContextManager["Registration"]):
    """Lasts until `remove` is called or its `with` block ends, and while any other lasts."""

    def __init__(self) -> None:
        with _lock:
            if not _users:
                _install()
            _users.append(self)

    def remove(self) -> None:
        with _lock:
            if self in _users:
                _users.remove(self)
            if not _users:
                _undo.close()

    def __exit__(self, *_: object) -> None:
        self.remove()


def register() -> Registration:
    """Make `from_pretrained`, and all that is built on it, load NVFP4 checkpoints as `load` does:
    packed and batch-invariant. Other models load as before. A `with` block undoes it at its end."""
    return Registration()


def _install() -> None:
    method = vars(PreTrainedModel)["from_pretrained"]
    own: Callable[..., Any] = method.__func__

    @functools.wraps(own)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kw: Any) -> Any:
        name = pretrained_model_name_or_path
        loaded = None if name is None else load_if_packed(cls, name, args, dict(kw))
        return own(cls, name, *args, **kw) if loaded is None else loaded

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    _undo.callback(setattr, PreTrainedModel, "from_pretrained", method)
    _undo.callback(register_module_module_registration_hook(follow_packed_model).remove)
