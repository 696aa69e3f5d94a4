"""The source model with its linear weights offloaded to disk, so that it fits whatever its size.

Each pass over the model supplies the function that its linear layers call, and reads a weight
only while it needs it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import pairwise
from typing import Any
from weakref import proxy

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from nvfp4kit.calibration.products import matmul
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.errors import CalibrationError, NVFP4KitError, first_line
from nvfp4kit.invariance.recurrent import recurrent_forward
from nvfp4kit.kernels.devices import free_bytes, release_cached
from nvfp4kit.loading.offload import FastOnCPU, Linear, load_offloaded, set_linear, zero_output
from nvfp4kit.models.head import Head, head_input
from nvfp4kit.models.layers import Group, Layer, ancestors, hidden_size, owner_of
from nvfp4kit.models.outputs import Batch, Outputs, on_device, outputs_of
from nvfp4kit.models.source import Source, is_causal
from nvfp4kit.runtime.moe import Experts, sparse_block

# Runs a block of MoE experts, given the tokens, their top-k experts and the routing weights.
MoE = Callable[[Experts, Tensor, Tensor, Tensor], Tensor]
# A backward pass uses gradient checkpointing if its activations would take more than this many
# bytes on a CPU, or this share of what is free on a GPU.
CPU_ACTIVATION_BYTES, GPU_ACTIVATION_SHARE = 1.5e9, 1 / 4
# `rescale` multiplies the rows or the columns of a layer by the tensor under `<layer>/<axis>`.
ROWS, COLUMNS = "rows", "columns"
# A causal language model's tokens, [rows, tokens], or the batches of any model.
Rows = Tensor | list[Batch]


class OffloadedModel:
    def __init__(
        self, source: Source, groups: list[Group], device: torch.device,
        dtype: torch.dtype = torch.float32, processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:  # fmt: skip
        self.source, self.device, self.dtype, self.processes = source, device, dtype, processes
        self._linear: Linear = zero_output  # what the offloaded layers call, for now
        self._rescaled = dict[str, Tensor]()
        self._kept = dict[Layer, Tensor]()
        self._keeps_on: torch.device | None = None
        self.targets = source.match.targets
        self.regroup(groups)
        layers = [layer for group in self.groups for layer in group.layers]
        release_cached(device)
        with self._failures_named():
            self.model = load_offloaded(source, layers, self._linear, dtype, device)
        for name in self.experts.values():
            block = owner_of(self.model, name)
            if forward := sparse_block(block):
                block.forward = partial(forward, proxy(block))
        # transformers' own scans hold a state for each token, or for each pair within a chunk.
        for module in self.model.modules():
            if forward := recurrent_forward(module):
                module.forward = partial(forward, proxy(module))

    def regroup(self, groups: list[Group]) -> None:
        """Take the same groups, with the formats that they have now."""
        head = self.source.match.head
        # The head stays a dense module, since every pass that makes logits needs the source's.
        self.head_group = next((x for x in groups if head in x.layers), None)
        self.groups = [group for group in groups if group is not self.head_group]
        self.group_of = {layer.name: group for group in groups for layer in group.layers}

    @torch.no_grad()
    def rescale(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Apply smoothing from now on. Returns the norms and biases that it replaces, by key."""
        self._rescaled = dict(changes)
        replaced = {key: x for key, x in changes.items() if key in self.targets}
        for key, tensor in replaced.items():
            self.model.get_parameter(self.targets[key]).copy_(tensor)
        return replaced

    def tensor(self, key: str) -> Tensor:
        """A norm's weight or a bias, in its stored type."""
        found = self._rescaled[key] if key in self._rescaled else self.source.shards.read(key)
        return found.to(self.device)

    def read(self, layer: Layer) -> Tensor:
        """A layer's weight, with no loss of precision."""
        if layer in self._kept:
            weight = self._kept[layer].to(self.device, non_blocking=True, copy=True)
        else:
            weight = layer.read(self.source.shards, self.device)
            if where := self._keeps_on:
                kept = torch.empty_like(weight, device=where, pin_memory=where == CPU)
                self._kept[layer] = kept.copy_(weight, non_blocking=True)
        for axis, name in enumerate((ROWS, COLUMNS)):
            if (factors := self._rescaled.get(f"{layer.name}/{name}")) is not None:
                weight = weight * factors.to(self.device).unsqueeze(1 - axis)
        return weight

    @contextmanager
    def weights_kept(self) -> Iterator[None]:
        """For passes that read each weight many times. A GPU multiplies faster than files can be
        read, so they stay on it, or else in pinned memory, if they take a third of what is free."""
        entries = self.source.shards.entries
        nbytes = sum(entries[x.key].nbytes for group in self.groups for x in group.layers)
        if self.device != CPU:
            rooms = {
                self.device: free_bytes(self.device),
                CPU: free_bytes(CPU) / self.processes.size,
            }
            self._keeps_on = next((x for x, room in rooms.items() if 3 * nbytes < room), None)
        try:
            yield
        finally:
            self._kept, self._keeps_on = {}, None

    def weight(self, layer: Layer) -> Tensor:
        return self.read(layer).to(self.dtype)

    def source_linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _RereadMatmul.apply(x, partial(self.read, layer))
        return y if bias is None else y + bias

    @cached_property
    def head(self) -> Head:
        with self.running(zero_output), self._failures_named():
            return Head(self.model)

    @cached_property
    def experts(self) -> dict[Experts, str]:
        """Each MoE block's experts, and their unit."""
        return {m: name for name, m in self.model.named_modules() if isinstance(m, Experts)}

    def hidden_states(self, inputs: Tensor | Batch) -> Tensor:
        """The input of the head, or the outputs of a model that has none."""
        if not isinstance(inputs, Tensor):
            if not isinstance(self.model.get_output_embeddings(), nn.Linear):
                return self.outputs(inputs).states
            inputs = on_device(inputs, self.device, self.dtype)
        with self._failures_named():
            return head_input(self.model, inputs)

    def outputs(self, batch: Batch) -> Outputs:
        with self._failures_named():
            return outputs_of(self.model, on_device(batch, self.device, self.dtype))

    def backward(self, hidden: Tensor, gradient: Tensor) -> None:
        with self._failures_named():
            hidden.backward(gradient.view_as(hidden))

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except (NVFP4KitError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each architecture can fail in a way of its own.
            kind = type(self.source.skeleton).__name__
            raise CalibrationError(f"{kind} fails on text: {first_line(error)}") from error

    @contextmanager
    def running(self, linear: Linear, moe: MoE = Experts.forward) -> Iterator[None]:
        before = self._linear
        self._linear = linear
        set_linear(self.model, linear)
        try:
            with _forwards_replaced({module: partial(moe, module) for module in self.experts}):
                yield
        finally:
            self._linear = before
            set_linear(self.model, before)

    @contextmanager
    def differentiable(self, tokens: int) -> Iterator[None]:
        """Gradients reach every layer, in passes of up to so many tokens."""
        width = sum(sum(layer.shape) for group in self.groups for layer in group.layers)
        room = CPU_ACTIVATION_BYTES
        if self.device.type != "cpu":
            room = GPU_ACTIVATION_SHARE * free_bytes(self.device)
        blocks = self._blocks() if tokens * width * self.dtype.itemsize > room else ()
        fast = FastOnCPU if self.device == CPU else nullcontext
        # A backward pass runs outside the mode, and must compute a block again in the same way.
        again = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), fast()))
        forwards = {x: partial(again, x.forward) for x in blocks}
        hidden = hidden_size(self.source.config, self.groups)
        checkpoints = len(forwards) * tokens * hidden * self.dtype.itemsize

        def start(_: nn.Module, __: Any, output: Any) -> Any:
            if isinstance(output, Tensor) and not output.requires_grad:
                return output.detach().requires_grad_().clone()
            return None

        with ExitStack() as hooks, _forwards_replaced(forwards), torch.enable_grad(), fast():
            if self.device != CPU and checkpoints > room:
                hooks.enter_context(save_on_cpu(pin_memory=True))
            for module in self._first_modules():
                hooks.enter_context(module.register_forward_hook(start))
            yield

    def _first_modules(self) -> list[nn.Module]:
        """Where gradients may end: the embeddings of tokens, or else of patches or frames."""
        if is_causal(self.model):
            return [self.model.get_input_embeddings()]
        kinds = nn.Embedding | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
        return [module for module in self.model.modules() if isinstance(module, kinds)]

    def _blocks(self) -> Iterator[nn.Module]:
        """For each group, the item of the outermost ModuleList that holds it."""
        for group in self.groups:
            for parent, child in pairwise(ancestors(self.model, group.unit)):
                if isinstance(parent, nn.ModuleList):
                    yield child
                    break

    def batches(self, rows: Tensor, cpu_tokens: int, gpu_tokens: int) -> tuple[Tensor, ...]:
        """This process's rows. The batch size shapes sums, so it never follows free memory."""
        tokens = cpu_tokens if self.device.type == "cpu" else gpu_tokens
        return self.processes.share(rows).to(self.device).split(max(tokens // rows.shape[1], 1))


class _RereadMatmul(torch.autograd.Function):
    """Reads the weight again for the backward pass. Autograd would keep the whole model's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, read: Callable[[], Tensor]) -> Tensor:
        ctx.read = read
        return matmul(x, read().T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return matmul(gradient, ctx.read()), None


@contextmanager
def _forwards_replaced(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in forwards.items():
            undo.callback(setattr, module, "forward", module.forward)
            module.forward = forward
        yield


def check_finite(name: str, x: Tensor) -> None:
    if not x.isfinite().all():
        raise CalibrationError(f"the source gives NaN or infinite values at {name}")
