"""Fisher information: how the KL to the source curves with each layer's output.

It is the second moment of gradients whose labels are sampled from the model's own predictions.
Two summaries of it are kept: a weight for each token, as in GuidedQuant (Kim et al., 2025), and
a matrix over the outputs of each attention head or each layer, as in YAQA (Tseng et al., 2025).
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.calibration.batches import size_of
from nvfp4kit.calibration.heap import Arena
from nvfp4kit.calibration.model import CPU_ACTIVATION_BYTES, MoE, OffloadedModel, Rows, check_finite
from nvfp4kit.calibration.products import LEAST_TOKENS, Multiplier
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.kernels.gptq import TALLEST_GROUP
from nvfp4kit.loading.offload import Linear
from nvfp4kit.models.head import Head
from nvfp4kit.models.layers import Group, Layer, hidden_size
from nvfp4kit.models.outputs import Outputs
from nvfp4kit.runtime.moe import Experts

SAMPLES = 8
LEAST_ROWS, PRIOR_TOKENS = 16, 2
BACKWARD_TOKENS = {"cpu": 512, "cuda": 16384}  # in one batch of rows
# A whole layer's matrix is cut into diagonal blocks, so that all take at most so many bytes.
WIDEST_BLOCK, BLOCK_BYTES = 2048, 4e9


def backpropagate(
    model: OffloadedModel, rows: Rows, seed: int, advance: Callable[[int], None], linear: Linear,
    moe: MoE = Experts.forward, at_head: Callable[[Tensor], None] | None = None,
) -> None:  # fmt: skip
    """One sampled gradient for each row. `linear` and `moe` run the source, and hook what they
    want the gradients of. `at_head` gets the head's input."""
    generator = torch.Generator(model.device).manual_seed(seed << 20 | model.processes.rank)

    def of_batch(batch: Any) -> None:
        found = model.outputs(batch)
        check_finite("its output", found.states)
        model.backward(found.states, _output_gradient(found, generator))

    def of_tokens(ids: Tensor) -> None:
        hidden = model.hidden_states(ids)
        flat = hidden.detach().flatten(0, -2)
        check_finite("its head", flat)
        gradient = sampler.gradient(flat, generator)
        if at_head:
            at_head(flat)
        model.backward(hidden, gradient)

    batches: Sequence[Any]
    run: Callable[[Any], None]
    if is_tokens := isinstance(rows, Tensor):
        sampler, batches = _LabelSampler(model.head), model.batches(rows, *BACKWARD_TOKENS.values())
        run, tokens = of_tokens, batches[0].numel()
    else:
        run, batches, tokens = of_batch, model.processes.share(rows), max(map(size_of, rows))
    arena = Arena(int(CPU_ACTIVATION_BYTES)) if model.device == CPU else None
    saving = arena or nullcontext()
    with model.running(linear, moe), model.weights_kept(), model.differentiable(tokens), saving:
        for batch in batches:
            run(batch)
            if arena:
                arena.clear()
            advance((len(batch) if is_tokens else 1) * model.processes.size)


def _output_gradient(found: Outputs, generator: torch.Generator) -> Tensor:
    """A random vector whose covariance is the Fisher matrix at the logits. For embeddings it is the
    Hessian of one less the cosine, for each token, so that it holds for any pooling."""
    x = found.states.detach()
    noise = torch.randn(x.shape, generator=generator, device=x.device)
    if found.kind == "embeddings":
        norms = x.norm(dim=1, keepdim=True)
        return (noise / norms).where(norms > 0, 0)  # A state of zeros has no direction to keep.
    probabilities = x.softmax(1)
    noise *= probabilities.sqrt()
    return noise - probabilities * noise.sum(1, keepdim=True)


class _LabelSampler:
    """At the logits, the Fisher matrix is the covariance of a sampled one-hot label. The difference
    of two samples has twice that covariance, and needs no product with the head."""

    def __init__(self, head: Head) -> None:
        self._head, self._times_head = head, Multiplier(head.module.weight.T)

    def gradient(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """At the head's input."""
        # A CPU passes over logits fastest while they fit its cache.
        step = max(self._head.rows // 8, LEAST_TOKENS) if hidden.is_cpu else self._head.rows
        draws = 1 - torch.rand(len(hidden), SAMPLES, generator=generator, device=hidden.device)
        parts = [x.tensor_split(max(len(x) // step, 1)) for x in (hidden, draws)]
        room = hidden.new_empty(len(parts[0][0]), len(self._head.module.weight))
        logits = (self._times_head(x, room[: len(x)]) for x in parts[0])
        return torch.cat(list(map(self._of_slice, logits, parts[1])))

    def _of_slice(self, logits: Tensor, draws: Tensor) -> Tensor:
        weight, bias = self._head.module.weight, self._head.module.bias
        logits = self._head.finish(logits if bias is None else logits.add_(bias)).float()
        # In place, since `multinomial` would hold several copies of the pass's largest tensor.
        totals = logits.sub_(logits.amax(1, keepdim=True)).exp_().cumsum_(1).contiguous()
        labels = torch.searchsorted(totals, draws * totals[:, -1:])
        rows = weight[labels.clamp_(max=totals.shape[1] - 1)]
        return (rows[:, ::2] - rows[:, 1::2]).sum(1) * SAMPLES**-0.5


def measure_fisher(
    model: OffloadedModel, rows: Rows, seed: int, advance: Callable[[int], None],
    whole_layers: bool = False,
) -> Tensors:  # fmt: skip
    """By key:

    tokens/<unit>    [rows, tokens]: the norm of each token's gradient. Its square would be the
                     true Fisher weight, but then a few tokens would decide everything.
                     For a model's own batches: tokens/<batch>/<unit>/<count>, and [count].
    outputs/<layer>  [2, heads, width, width]: the gradients' second moments within each attention
                     head, estimated on two halves of the tokens. With `whole_layers`, the other
                     layers have them too, within wider blocks of outputs.
    inputs/<unit>    [K]: the mean square of each input channel, for smoothing.
    """
    tokens, filled = Tensors(), Counter[str]()
    sums = Tensors()
    in_batch = Tensors()
    part = model.processes.part(len(rows))
    numbers, own_rows = count(part.start), part.stop - part.start
    width = rows.shape[1] if isinstance(rows, Tensor) else 0

    widths = _output_widths(model, whole_layers)

    # Results grow in place. Small tensors that outlive their batch would fragment a CPU's heap.
    def add(key: str, x: Tensor) -> None:
        sums[key] = sums[key].add_(x) if key in sums else x

    def note_tokens(unit: str, gradient: Tensor) -> None:
        norms = _norms(gradient)
        unit = unit if width else f"{unit}/{len(norms)}"
        known = in_batch.get(unit)
        in_batch[unit] = norms if known is None or known.shape != norms.shape else norms + known

    def note_layer(layer: Layer, gradient: Tensor) -> None:
        group = model.group_of[layer.name]
        note_tokens(group.unit, gradient)
        if width != 1 and (size := widths[group.name]):
            scaled = gradient.flatten(0, -2) * _norms(gradient).clamp(min=1e-30)[:, None] ** -0.5
            halves = scaled[: len(scaled) // 2 * 2].view(2, -1, layer.shape[0] // size, size)
            key = f"outputs/{layer.name}"
            halves = halves.transpose(1, 2)
            add(key, (halves.mT @ halves).float())

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        y = model.source_linear(layer, x, bias)
        group = model.group_of[layer.name]
        if layer is group.layers[0] and not layer.expert:
            # Normalize per token: attention sinks have massive activations and would dominate.
            key = f"inputs/{group.unit}"
            squares = x.detach().flatten(0, -2)[::3].to(torch.float32, copy=True).square_()
            add(key, squares.sum(1).clamp(min=1e-30) ** -1 @ squares)
        if y.requires_grad and not layer.expert:
            y.register_hook(partial(note_layer, layer))
        return y

    def moe(module: Experts, *inputs: Tensor) -> Tensor:
        y = Experts.forward(module, *inputs)
        y.register_hook(partial(note_tokens, model.experts[module]))
        return y

    def end_batch(done: int) -> None:
        number = next(numbers)
        for unit, weights in in_batch.items():
            if not width:
                tokens[f"{number}/{unit}"] = weights
            elif len(weights) * model.processes.size == done * width:
                if unit not in tokens:
                    tokens[unit] = weights.new_empty(own_rows * width)
                tokens[unit][filled[unit] :][: len(weights)] = weights
                filled[unit] += len(weights)
        in_batch.clear()
        advance(done)

    backpropagate(model, rows, seed, end_batch, linear, moe)
    tokens |= {unit: tokens[unit][:end].view(-1, width) for unit, end in filled.items()}
    own = {f"tokens/{unit}": x for unit, x in tokens.items()} | sums
    of_processes = model.processes.gather({key: x.cpu() for key, x in own.items()})
    found = {}
    for key in dict.fromkeys(key for tensors in of_processes for key in tensors):
        parts = [tensors[key] for tensors in of_processes if key in tensors]
        if not key.startswith("tokens/"):
            found[key] = torch.stack(parts).sum(0)
        elif not width or sum(map(len, parts)) == len(rows):
            found[key] = torch.cat(parts)
    return found


def weighed_rows(count: int, device: torch.device) -> int:
    """How many rows of tokens get a backward pass. On a CPU all of them would take nearly as long
    as the rest of calibration, for about 2% less KL."""
    return count if device != CPU else min(max(count // 4, LEAST_ROWS), count)


def extended(fisher: Tensors, rows: Tensor) -> Tensors:
    """With weights for all these rows, given those of the first few. A token of the others gets the
    mean of its id's, which is shrunk towards the mean of all. Position 0 gets its own mean."""
    _, ids = rows.unique(return_inverse=True)
    more = {}
    for key, known in fisher.items():
        if key.startswith("tokens/"):
            seen, later = ids[: len(known), 1:].flatten(), known[:, 1:].flatten()
            sums, counts = (seen.bincount(x, int(ids.max()) + 1) for x in (later, None))
            others = ((sums + PRIOR_TOKENS * later.mean()) / (counts + PRIOR_TOKENS))[
                ids[len(known) :]
            ]
            others[:, 0] = known[:, 0].mean()
            more[key] = torch.cat([known, others])
    return fisher | more


def _norms(gradient: Tensor) -> Tensor:
    return gradient.flatten(0, -2).norm(dim=1, dtype=torch.float32)


def _output_widths(model: OffloadedModel, whole_layers: bool) -> dict[str, int]:
    """For each group, how many outputs to round together, or 0."""
    groups = [group for group in model.groups if not group.layers[0].expert]
    widths = {group.name: _head_width(model, group) for group in groups}
    if whole_layers:
        hidden = hidden_size(model.source.config, model.groups)
        outputs = sum(layer.shape[0] for group in groups for layer in group.layers)
        most = max(min(WIDEST_BLOCK, int(BLOCK_BYTES / 8 / max(outputs, 1))), 1)
        for group in groups:
            sizes = [layer.shape[0] for layer in group.layers]
            if not widths[group.name] or sizes == [hidden]:  # Attention's output has no heads.
                widths[group.name] = _largest_divisor(math.gcd(*sizes), most)
    return widths


def _largest_divisor(number: int, most: int) -> int:
    return max(part for part in range(1, most + 1) if number % part == 0)


def _head_width(model: OffloadedModel, group: Group) -> int:
    """Or 0 outside attention, where so few outputs are hardly correlated."""
    config = model.source.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not (isinstance(heads, int) and re.search("attn|attention", group.unit.lower())):
        return 0
    # Ask the module first, since the width differs by layer in some models, such as Gemma 4.
    attention = model.model.get_submodule(group.unit.rpartition(".")[0])
    width = getattr(attention, "head_dim", None) or getattr(config, "head_dim", None)
    width = width or getattr(attention, "key_value_proj_dim", None)
    width = width or hidden_size(config, model.groups) // heads
    width = math.gcd(width, *(layer.shape[0] for layer in group.layers))
    return _largest_divisor(width, TALLEST_GROUP)
