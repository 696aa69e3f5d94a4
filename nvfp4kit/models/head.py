"""A language model cut at its head, so that logits can be made a slice at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.outputs import Batch, forward

SLICE_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 27}
COARSEST_LOGITS = 1 / 8  # Steps of this size add a KL of about 0.001.


class _Reached(Exception):
    """Ends a forward pass at the head."""


def head_input(model: PreTrainedModel, inputs: Tensor | Batch) -> Tensor:
    """What the head would be given for these tokens, or for this batch."""

    def stop(_: Any, args: tuple[Tensor, ...]) -> None:
        raise _Reached(args[0])

    with model.get_output_embeddings().register_forward_pre_hook(stop):
        try:
            if isinstance(inputs, Tensor):
                model(inputs, use_cache=False)
            else:
                forward(model, inputs)
        except _Reached as reached:
            return reached.args[0]
    raise CheckpointError(f"{type(model).__name__} does not make its logits by calling its head")


class Head:
    """The head, and what the model does after it: a factor, a soft cap, and tokens that it bars.

    It holds nothing else of the model.
    """

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        self.module = model.get_output_embeddings()
        self._device = model.get_input_embeddings().weight.device
        # Powers of two pass through a factor unchanged, and through a cap when they are small.
        self._barred, small, large, plain = self._after(model, [0.0, 2.0**-10, 2.0**40, 7.0])
        free = int((self._barred == 0).int().argmax())
        self._factor = small[free].item() * 2.0**10
        limit = large[free].item()
        self._cap = limit if limit < 2.0**30 * self._factor else None
        self._has_barred = bool(self._barred.any())
        if not self.finish(torch.full_like(plain, 7.0)).allclose(plain, 1e-4):
            raise CheckpointError(f"{type(model).__name__} changes its logits in an unknown way")
        # How many tokens' logits to hold at once.
        self.rows = max(SLICE_LOGITS[self._device.type] // len(plain), 1)

    def _after(self, model: PreTrainedModel, values: list[float]) -> Tensor:
        """What the model makes of a row of logits that is full of each of these."""

        def probe(_: Any, __: Any, logits: Tensor) -> Tensor:
            rows = torch.tensor(values, device=logits.device)[None, :, None]
            return rows.repeat(1, 1, logits.shape[-1])

        with self.module.register_forward_hook(probe):
            token = torch.zeros(1, 1, dtype=torch.long, device=self._device)
            return model(token, use_cache=False).logits[0].float()

    def finish(self, logits: Tensor) -> Tensor:
        """The model's logits, from the head's output."""
        logits = logits[..., : len(self._barred)]
        if self._cap:
            logits = torch.tanh(logits.float() * (self._factor / self._cap)) * self._cap
        elif self._factor != 1:
            logits = logits * self._factor
        return logits + self._barred if self._has_barred else logits

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """Through the head's own weight, or another."""
        if weight is None:
            return self.finish(self.module(hidden))
        return self.finish(F.linear(hidden, weight, self.module.bias))

    @torch.no_grad()
    def needs_centring(self, hidden: Tensor) -> bool:
        """Whether a token's logits share an offset that softmax ignores, and so large a one that
        their type rounds away their differences. GPT-2's is -100, where BF16 has steps of 0.5."""
        offset = self.logits(hidden).median(-1).values.abs().mean()
        return not self._cap and float(offset) * torch.finfo(hidden.dtype).eps > COARSEST_LOGITS
