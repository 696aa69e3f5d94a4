"""A language model cut at its head, so that logits can be made a slice at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.errors import CheckpointError


class _Reached(Exception):
    """Ends a forward pass at the head."""


def head_input(model: Any, ids: Tensor) -> Tensor:
    """What the head would be given for these tokens."""

    def stop(_: Any, args: tuple[Tensor, ...]) -> None:
        raise _Reached(args[0])

    with model.get_output_embeddings().register_forward_pre_hook(stop):
        try:
            model(ids, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
    raise CheckpointError(f"{type(model).__name__} does not make its logits by calling its head")


class Head:
    """The head, with the factor and the soft cap that the model applies after it."""

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        self.weight, self.bias = head.weight, head.bias

        def probe(_: Any, __: Any, logits: Tensor) -> Tensor:
            made = torch.zeros_like(logits, dtype=torch.float32)
            made[..., 0], made[..., 1] = 2.0**-10, 2.0**40
            return made

        with head.register_forward_hook(probe), torch.no_grad():
            token = torch.zeros(1, 1, dtype=torch.long, device=self.weight.device)
            small, large = model(token, use_cache=False).logits[0, 0, :2].tolist()
        self._factor = small * 2.0**10
        self._cap = large if large < 2.0**30 * self._factor else None
        # How many tokens' logits to hold at once.
        self.rows = max((1 << 27 if self.weight.is_cuda else 1 << 24) // len(self.weight), 1)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """Through the head's own weight, or another."""
        logits = F.linear(hidden, self.weight if weight is None else weight, self.bias)
        if self._cap:
            return torch.tanh(logits.float() * (self._factor / self._cap)) * self._cap
        return logits if self._factor == 1 else logits * self._factor
