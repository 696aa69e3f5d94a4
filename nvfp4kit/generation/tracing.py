"""Records the ops of one call as a torch.fx graph that holds for any number of tokens.

The call runs on real tensors under a dispatch mode, which is many times quicker than symbolic
tracing. Its token count is a prime that divides none of the model's sizes, so any multiple of that
prime among an op's arguments stands for the same multiple of the token count.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from nvfp4kit.kernels.ops import FAKES, IMPLEMENTATIONS
from nvfp4kit.runtime.fingerprint import Derived

aten = torch.ops.aten
# These read a tensor's memory without an op that the dispatcher would show.
_DIRECT_READS = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__}


class Untraceable(Exception):
    """The call does something that a replay of its ops would not reproduce."""


@dataclass
class Trace:
    """A graph whose nodes carry their `shape` and `dtype`, and the `base` whose memory they share.

    Weights stay out of the graph, whose reference cycles would keep them alive.
    """

    graph: Graph = field(default_factory=Graph)
    constants: dict[Node, Tensor] = field(default_factory=dict)
    sizes: dict[int, Node] = field(default_factory=dict)  # by the prime that stands for each
    branches: list[Node] = field(default_factory=list)  # values that Python has read
    compared: list[Tensor] = field(
        default_factory=list
    )  # constants whose values a rewrite has used
    derived: list[Derived] = field(default_factory=list)  # constants made from other constants

    def placeholder(self, like: Tensor | None = None) -> Node:
        with self.graph.inserting_before(None):  # at the start
            node = self.graph.placeholder("given")
        return describe(node, like)

    def constant(self, tensor: Tensor) -> Node:
        self.constants[node := self.placeholder(tensor)] = tensor
        return node

    def derive(self, sources: list[Tensor], compute: Callable[[], Tensor]) -> Node:
        """A constant that `compute` makes from the values of `sources`."""
        self.derived.append(Derived(compute(), sources, compute))
        return self.constant(self.derived[-1].tensor)

    def value(self, node: Node) -> Any:
        """What stands for a scale when two are compared: its values, if it is a constant."""
        if node not in self.constants:
            return node
        self.compared.append(self.constants[node])
        return tuple(self.constants[node].flatten().tolist())

    def symbolic(self, size: int) -> Node | int:
        for prime, node in self.sizes.items():
            if size and size % prime == 0:
                rest = self.symbolic(size // prime)
                return node if rest == 1 else self.call(operator.mul, node, rest)
        return size

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.create_node("call_function", function, args, kwargs, name="value")
        return describe(node, None)


def describe(node: Node, value: Any) -> Node:
    node.meta["base"] = node
    if isinstance(value, Tensor):
        node.meta.update(shape=tuple(value.shape), dtype=value.dtype, device=value.device)
    return node


def is_mutated(node: Node) -> bool:
    """Whether an in-place op writes its memory, so that it matters when it is read."""
    return "mutated" in node.meta["base"].meta


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.nodes = WeakIdKeyDictionary()

    def node_of(self, value: Any, symbolic: bool = False) -> Any:
        if isinstance(value, Tensor):
            if (node := self.nodes.get(value)) is None:
                node = self.nodes[value] = self.trace.constant(value)
            return node
        if isinstance(value, list | tuple):
            return [self.node_of(item, symbolic) for item in value]
        return self.trace.symbolic(value) if symbolic and type(value) is int else value

    def is_computed(self, tensor: Tensor) -> bool:
        node = self.nodes.get(tensor)
        return node is not None and node.meta["base"] not in self.trace.constants

    def _is_scratch(self, target: Tensor, source: Tensor) -> bool:
        """Whether a buffer is overwritten before it is read, so that it carries no state."""
        alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        return alike and target not in self.nodes and target._base is None

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, ours = kwargs or {}, op in FAKES
        if op is aten.copy_.default and self._is_scratch(*args[:2]):
            self.nodes[args[0]] = self.node_of(args[1])
            return op(*args, **kwargs)
        named = {name: self.node_of(value, not ours) for name, value in kwargs.items()}
        node = self.trace.call(op, *self.node_of(args, not ours), **named)
        # No value matters to a trace, so our kernels, which do nearly all the work, are not run.
        result = FAKES[op](*args, **kwargs) if ours else op(*args, **kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            base = node.args[0].meta["base"]  # type: ignore[union-attr]
        else:
            base = self._note_writes(node) if op._schema.is_mutable else None
        if isinstance(result, Tensor):
            outputs = [(node, result)]
        elif isinstance(result, list | tuple):
            outputs = [
                (self.trace.call(operator.getitem, node, i), x) for i, x in enumerate(result)
            ]
        else:
            outputs = []
            self.trace.branches += [] if result is None else [node]
        for output, tensor in outputs:
            self.nodes[tensor] = describe(output, tensor)
            output.meta["base"] = base or output
            if ours and not tensor.is_floating_point():
                tensor.zero_()  # It may serve as an index.
        return result

    def _note_writes(self, node: Node) -> Node:
        schema = node.target._schema  # type: ignore[union-attr]
        written = [
            node.args[index] if index < len(node.args) else node.kwargs[argument.name]
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        if len(written) != 1 or not isinstance(written[0], Node):
            raise Untraceable(f"{schema.name} writes several tensors")
        node.meta["writes"] = base = written[0].meta["base"]
        base.meta["mutated"] = True
        return base


class _NoDirectReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIRECT_READS and self._recorder.is_computed(args[0]):
            raise Untraceable(f"it calls {func.__name__} on an activation")
        return func(*args, **kwargs or {})


class FilledLookups(TorchFunctionMode):
    """Within a recording, lets a table that `torch.full` made be read at any index. A mask function
    may look up each token's image block in one, which is only as long as the traced call."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes = getattr(_get_current_dispatch_mode(), "nodes", {})

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        node = self._nodes.get(args[0]) if func is Tensor.__getitem__ else None
        if node and node.target is aten.full.default and not is_mutated(node):
            return args[0][tuple(index * 0 for index in args[1])]
        return func(*args, **kwargs or {})


def record(
    work: Callable[[], Any], inputs: Iterable[Tensor], primes: Iterable[int]
) -> tuple[Trace, list[Node]]:
    """The trace of `work`, and the nodes of its `inputs`. Other tensors are constants."""
    trace = Trace()
    trace.sizes = {prime: trace.placeholder() for prime in primes}
    recorder, nodes = _Recorder(trace), []
    for tensor in inputs:
        nodes.append(trace.placeholder(tensor))
        recorder.nodes[tensor] = nodes[-1]
    with _NoDirectReads(recorder), recorder:
        result = work()
    trace.graph.output(recorder.node_of(result))
    return trace, nodes


def ancestors(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found


def evaluate(node: Node, known: Mapping[Node, Any]) -> Any:
    """One value of a graph, from those of the placeholders that it depends on."""
    return deferred(node, known)()


def deferred(node: Node, known: Mapping[Node, Any]) -> Callable[[], Any]:
    """`evaluate`, for later, when the graph has changed."""
    if node in known:
        return lambda value=known[node]: value  # type: ignore[misc]
    target: Any = node.target
    inputs = {each: deferred(each, known) for each in node.all_input_nodes}
    given = node.args, node.kwargs

    def compute() -> Any:
        args, kwargs = torch.fx.map_arg(given, lambda each: inputs[each]())
        return target(*args, **kwargs)

    return compute


def prune(trace: Trace) -> None:
    """Drop what the result does not depend on."""
    read = set[Node]()
    for node in reversed(trace.graph.nodes):
        if node.op == "output" or node.users or node.meta.get("writes") in read:
            read.update(source.meta["base"] for source in node.all_input_nodes)
        elif node.op != "placeholder" or trace.constants.pop(node, None) is not None:
            trace.graph.erase_node(node)


def _counts_tokens(node: Node) -> bool:
    """A range over the step's tokens, or one that starts at the length of the trace's empty cache.
    What depends on it may be constant for thousands of tokens, so no short check would show it."""
    if getattr(node.target, "overloadpacket", None) is not aten.arange:
        return False
    offsets = [user.args[1] for user in node.users if user.target is aten.add.Tensor]
    return bool(node.all_input_nodes) or 0 in offsets


def check_replayable(trace: Trace, inputs: Iterable[Node], device: torch.device) -> None:
    by_token = set(inputs)
    for node in trace.graph.nodes:
        if not by_token.isdisjoint(node.all_input_nodes):
            by_token.add(node)
            sizes = node.meta.get("shape", [0])
            if all(size % prime for size in sizes for prime in trace.sizes):
                raise Untraceable(f"{node.target} mixes tokens")
        op: Any = node.target
        tags, place = getattr(op, "tags", ()), node.meta.get("device", device)
        if op is aten.index.Tensor:
            waits = any(index and index.meta["dtype"] == torch.bool for index in node.args[1])
            if node.args[0] in trace.constants and len(node.args[0].meta["shape"]) > 2:
                raise Untraceable("it gathers experts' weights, which suits only a few tokens")
        else:
            waits = torch.Tag.dynamic_output_shape in tags
        if waits or torch.Tag.nondeterministic_seeded in tags or op is aten.as_strided.default:
            raise Untraceable(f"it calls {op}")
        if _counts_tokens(node):
            raise Untraceable("it numbers its tokens by itself, and not by their positions")
        if node.meta.get("writes") in trace.constants:
            raise Untraceable("it keeps state of its own")
        if place != device and (
            node.meta["shape"] or any(user.target is aten._to_copy.default for user in node.users)
        ):
            raise Untraceable(f"it works on {place} too")


def to_function(trace: Trace) -> Callable[..., Any]:
    """Python code for the graph, which calls kernels without the dispatcher. It takes the sizes
    and then the inputs, in the order in which `record` was given them."""
    for node in trace.graph.nodes:
        is_given = node.op == "placeholder"
        node.target = node.name if is_given else IMPLEMENTATIONS.get(node.target, node.target)
    code = trace.graph.python_code("self")
    names = dict(code.globals)
    exec(code.src, names)
    # Each placeholder went to the front of the graph, so they stand in reverse order.
    forward, constants = names.pop("forward"), list(trace.constants.values())[::-1]
    return lambda *values: forward(None, *constants, *values[::-1])
