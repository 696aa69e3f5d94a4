"""The source model with its linear weights left on disk, so that it fits whatever its size.

Each pass over the model says what a layer does, and reads the weights that it needs for that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.errors import CheckpointError
from nvfp4kit.loading.offload import Linear, load_offloaded, zero_output
from nvfp4kit.models.head import Head
from nvfp4kit.models.layers import Group, Layer, match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.moe import Experts

# Takes the module, the tokens, their choices of expert and the weights of those.
Mixture = Callable[[Experts, Tensor, Tensor, Tensor], Tensor]
# Up to this many weights, a backward pass keeps every block's activations instead of redoing them.
SMALL = 400_000_000
# A fold scales the rows or the columns of a layer by the tensor under `<layer>/<axis>`.
ROWS, COLUMNS = "rows", "columns"


class OffloadedModel:
    def __init__(
        self,
        source: Source,
        groups: list[Group],
        device: torch.device,
        processes: ProcessGroup = SINGLE_PROCESS,
        exact: bool = False,
    ) -> None:
        """It runs in BF16 on a GPU, unless it has to be `exact`."""
        self.source, self.device, self._run = source, device, list[Any]([None])
        self.dtype = torch.float32 if exact or device.type == "cpu" else torch.bfloat16
        self._folds = dict[str, Tensor]()
        skeleton = source.skeleton
        heads = [n for n, m in skeleton.named_modules() if m is skeleton.get_output_embeddings()]
        # The head stays a dense module, since logits need the source's in any case.
        self.head_group = next((group for group in groups if group.unit in heads), None)
        self.groups = [group for group in groups if group is not self.head_group]
        self.group_of = {layer.name: group for group in groups for layer in group.layers}
        layers = [layer for group in self.groups for layer in group.layers]
        match = match_layers(skeleton, source.shards.entries)
        self.targets, self.processes = match.targets, processes
        self.model = load_offloaded(source, match, layers, self._run, self.dtype, device)

    @torch.no_grad()
    def fold(self, folds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From now on the source is changed so. Returns the stored tensors that this replaces."""
        self._folds = dict(folds)
        replaced = {key: x for key, x in folds.items() if key in self.targets}
        for key, tensor in replaced.items():
            self.model.get_parameter(self.targets[key]).copy_(tensor)
        return replaced

    def tensor(self, key: str) -> Tensor:
        """A norm's weight or a bias, in its stored type."""
        return (self._folds[key] if key in self._folds else self.source.shards.read(key)).to(
            self.device
        )

    def read(self, layer: Layer) -> Tensor:
        """A layer's weight, with no loss of precision."""
        weight = layer.read(self.source.shards, self.device)
        for axis, name in enumerate((ROWS, COLUMNS)):
            if (factors := self._folds.get(f"{layer.name}/{name}")) is not None:
                weight = weight * factors.to(self.device).unsqueeze(1 - axis)
        return weight

    def weight(self, layer: Layer) -> Tensor:
        return self.read(layer).to(self.dtype)

    def as_source(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.weight(layer), bias)

    @cached_property
    def head(self) -> Head:
        with self.running(zero_output):
            return Head(self.model)

    @cached_property
    def mixtures(self) -> dict[Experts, str]:
        return {m: name for name, m in self.model.named_modules() if isinstance(m, Experts)}

    @contextmanager
    def running(self, linear: Linear, mixture: Mixture = Experts.forward) -> Iterator[None]:
        before, self._run[0] = self._run[0], linear
        try:
            with _wrapped({module: partial(mixture, module) for module in self.mixtures}):
                yield
        finally:
            self._run[0] = before

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Gradients reach every layer. A large model keeps only each block's input until then."""
        large = sum(group.numel for group in self.groups) > SMALL
        redone = {b: partial(_redone, b.forward) for b in (self._blocks() if large else ())}
        embedding = self.model.get_input_embeddings()
        hook = embedding.register_forward_hook(lambda *a: a[2].detach().requires_grad_().clone())
        with hook, _wrapped(redone), torch.enable_grad():
            yield

    def _blocks(self) -> list[nn.Module]:
        found = dict[nn.Module, None]()
        for group in self.groups:
            parts = group.unit.split(".")
            owners = [self.model.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
            lists = [n for n, owner in enumerate(owners[:-1]) if isinstance(owner, nn.ModuleList)]
            found[owners[lists[0] + 1]] = None
        return list(found)

    def chunks(self, rows: Tensor, on_cpu: int, on_gpu: int) -> tuple[Tensor, ...]:
        """This process's rows, so many at a time. That shapes sums, so free memory has no say."""
        return (
            self.processes.share(rows)
            .to(self.device)
            .split(on_cpu if self.device.type == "cpu" else on_gpu)
        )


def _redone(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


@contextmanager
def _wrapped(forwards: dict[Any, Any]) -> Iterator[None]:
    before = {module: module.forward for module in forwards}
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, forward in before.items():
            module.forward = forward


def check_finite(name: str, x: Tensor) -> None:
    if not x.isfinite().all():
        raise CheckpointError(f"the source gives NaN or infinite values at {name}")
