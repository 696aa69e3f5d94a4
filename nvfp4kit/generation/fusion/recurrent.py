"""Scans and convolutions over the states in a cache's slots, with their gates and gated norms."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from nvfp4kit.generation import tracing
from nvfp4kit.generation.fusion.matmuls import straight_from_product
from nvfp4kit.generation.fusion.rewriter import (
    Rewriter,
    aten,
    before_cast,
    match,
    operands,
    ours,
    shape_of,
    source,
)
from nvfp4kit.generation.tracing import Untraceable
from nvfp4kit.kernels.convolution import causal_conv_in_place, window_of
from nvfp4kit.kernels.gated_norm import gated_norm_rows
from nvfp4kit.kernels.scan import Recurrence, Runs, scan_in_place


class StepStates(NamedTuple):
    """The recurrent states as one step sees them."""

    pools: Sequence[Tensor]  # [slots, ...] for each scan and convolution
    runs: Runs


def convolve(states: StepStates, index: int, *args: Any) -> Tensor:
    return causal_conv_in_place(*args, states.pools[index], states.runs)  # type: ignore[call-arg]


def scan(states: StepStates, index: int, *fields: Any) -> Tensor:
    return scan_in_place(Recurrence(*fields), states.pools[index], states.runs)


def in_slots(rewriter: Rewriter, node: Any, states: Node, kinds: list[Tensor]) -> Node | None:
    """Each gets a state of its own, and adds a meta tensor like one sequence's to `kinds`."""
    if node.target is ours.causal_conv.default:
        x, weight, bias, name, dilation, batch = node.args
        shape: Any = window_of(shape_of(weight)[0], dilation), shape_of(x)[1]
        x = rewriter.reshape(_untransposed(source(x)), shape_of(x))
        function: Any = convolve
        args: Any = x, _folded(rewriter, weight), bias, name, dilation
        dtype, initial = x.meta["dtype"], None
    elif node.target is operator.getitem and node.args[0].target is ours.scan.default:
        batch, initial, *fields = node.args[0].args
        if node.args[1]:
            return None
        r = _with_gates(rewriter, Recurrence(*fields))
        shape, dtype = (*shape_of(node)[1:], shape_of(fields[0])[2]), torch.float32
        function, args = scan, (*r[:5], *(_folded(rewriter, x) for x in r[5:8]), *r[8:])
    else:
        return None
    if batch != 1 or initial is not None:
        raise Untraceable("it gives a recurrent layer something other than its own sequence")
    kinds.append(torch.empty(shape, dtype=dtype, device="meta"))
    return rewriter.call(node, shape_of(node), function, states, len(kinds) - 1, *args)


def gated_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """In the rows in which the gate was computed, so that it need not be copied."""
    if not (args := match(node, ours.gated_norm.default)):
        return None
    x, gate, weight, *rest = args
    is_whole = shape_of(source(gate))[-1] % shape_of(weight)[0] == 0
    gate = rewriter.rows(source(gate) if is_whole else gate)
    x = rewriter.reshape(x, shape_of(gate))
    normed = rewriter.call(node, shape_of(x), gated_norm_rows, x, gate, weight, *rest)
    return rewriter.reshape(normed, shape_of(node))


def split_inputs(rewriter: Rewriter, node: Any) -> Node | None:
    """Take inputs straight from the matmuls that make them, whose split-K parts they can add."""
    for place in {convolve: (2,), scan: (5, 6), gated_norm_rows: (1,)}.get(node.target, ()):
        if (x := node.args[place]) and x.meta["dtype"] == node.meta["dtype"]:
            node.update_arg(place, straight_from_product(rewriter, x))
    return None


def _untransposed(node: Node) -> Node:
    """The input of two transposes that cancel."""
    outer = match(node, aten.transpose.int)
    inner = outer and match(outer[0], aten.transpose.int)
    axes = inner and [{axis % len(shape_of(node)) for axis in x[1:]} for x in (outer, inner)]
    return inner[0] if axes and axes[0] == axes[1] else node


def _sources(rewriter: Rewriter, node: Any) -> list[Tensor] | None:
    """The constants that a value follows from, if it follows from nothing else."""
    given = [x for x in tracing.ancestors(node) if x.op == "placeholder"]
    found = [rewriter.trace.constants.get(x) for x in given]
    return None if any(x is None for x in found) else found  # type: ignore[return-value]


def _folded(rewriter: Rewriter, node: Any) -> Node | None:
    """Constant folding, as of A = -exp(A_log)."""
    trace = rewriter.trace
    if node is None or node in trace.constants or not (sources := _sources(rewriter, node)):
        return node
    return trace.derive(sources, tracing.deferred(node, trace.constants))


def _unrepeated(rewriter: Rewriter, node: Node) -> Node:
    """[tokens, groups, K], from before `repeat_interleave` made a copy for each head."""
    copied = match(source(node), aten.clone.default)
    expanded = copied and match(copied[0], aten.expand.default)
    tokens, heads, depth = shape_of(node)
    if not expanded or len(shape := shape_of(expanded[0])) != 5:
        return node
    is_repeat = shape == (1, tokens, heads // shape_of(copied[0])[3], 1, depth)
    return rewriter.reshape(expanded[0], (tokens, shape[2], depth)) if is_repeat else node


def _with_gates(rewriter: Rewriter, r: Any) -> Recurrence:
    """Have the kernel compute the delta rule's sigmoid(b) and A * softplus(a + bias)."""
    if r.beta is None or shape_of(r.dt)[2] > 1:
        return r
    q, k = (_unrepeated(rewriter, x) for x in r[:2])
    if shape_of(q) == shape_of(k):
        r = r._replace(q=q, k=k)
    if (args := match(source(r.beta), ours.activation.default)) and args[1] == "sigmoid":
        r = r._replace(beta=rewriter.reshape(args[0], shape_of(r.beta)), beta_is_logit=True)
    heads = shape_of(r.dt)[1:2]
    for rates, step in operands(source(r.dt), aten.mul.Tensor):
        args = match(step, ours.activation.default)
        terms = args and args[1] == "softplus" and match(args[0], aten.add.Tensor)
        if not terms or args[0].kwargs or not isinstance(terms[1], Node):
            continue
        a, bias = terms
        if (
            shape_of(rates) == shape_of(bias) == shape_of(a)[-1:] == heads
            and a.meta["dtype"] == rates.meta["dtype"] == torch.float32
        ):
            return r._replace(
                dt=rewriter.reshape(before_cast(a), shape_of(r.dt)),
                A=rewriter.reshape(rates, (*heads, 1)),
                dt_bias=rewriter.call(rates, heads, Tensor.float, bias),
            )
    return r
