"""A model's logits for a batch of windows, a slice at a time, so that memory stays bounded."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def logit_slices(model: Any, ids: Tensor, rows: int) -> Iterator[Tensor]:
    """Logits [at most `rows`, vocabulary] for all tokens but each window's last, in order.

    Models cap or scale their logits after the head, each in its own way. So every slice goes
    through the model's own forward pass, on one token, with the head's input swapped for it.
    """
    hidden: list[Tensor] = []
    start = 0

    def swap(_: Any, args: tuple[Tensor, ...]) -> Tensor:
        if not hidden:
            hidden.append(args[0][:, :-1].flatten(0, 1))
        return hidden[0][None, start : start + rows]

    for start in range(0, ids.numel() - len(ids), rows):
        with model.get_output_embeddings().register_forward_pre_hook(swap):
            logits = model(ids[:1, :1] if start else ids, use_cache=False).logits
        yield logits[0]
