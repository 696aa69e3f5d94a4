"""A model's forward pass as a function of a step's tokens and a KV cache.

The model's own code is the only definition of what it computes. It is traced once, with no cache;
`fusion` then turns its attention and its recurrent layers into ones over a cache. A model for which
that would not give its own results has no program, and the reason is logged.
"""

import inspect
import logging
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, PreTrainedModel

from nvfp4kit.errors import first_line
from nvfp4kit.generation import tracing
from nvfp4kit.generation.attention import PagedStep, StepCache, kind_of_mask
from nvfp4kit.generation.cache import PagedCache
from nvfp4kit.generation.fusion import fuse
from nvfp4kit.generation.fusion.recurrent import StepStates
from nvfp4kit.generation.fusion.rewriter import ours
from nvfp4kit.generation.snapshots import FRESH
from nvfp4kit.generation.static_states import Place
from nvfp4kit.generation.tracing import Trace, Untraceable
from nvfp4kit.invariance.forward import InvariantForward
from nvfp4kit.invariance.model import outside_guarantee
from nvfp4kit.kernels.ops import FAKES
from nvfp4kit.kernels.paged import PAGE, Sequences
from nvfp4kit.kernels.scan import Runs
from nvfp4kit.models.source import position_limit
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.collector import gc_paused
from nvfp4kit.runtime.fingerprint import (
    Fingerprint,
    has_global_hooks,
    has_own_forward,
    is_unpatched,
)
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.masks import without_masks

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers renamed it
LONGEST = 1 << 20
_PRIMES = (13, 17, 19, 23, 29, 31, 41, 43, 47, 53, 59, 61, 67, 71, 79, 83, 89, 97)


class _Uncached(DynamicCache):
    """Keeps nothing. What passes through it is noted."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(config=model.config)
        self.passed: list[Tensor] = []
        self.order: list[int] = []
        self.places: list[Place] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.passed += keys, values
        self.order.append(layer_idx)
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Any:
        self.places.append(Place(layer_idx, "conv_states", state_idx, True))
        return x

    def update_recurrent_state(self, x: Tensor, layer_idx: int, state_idx: int = 0) -> Any:
        self.places.append(Place(layer_idx, "recurrent_states", state_idx, x.stride(-1) != 1))
        return x


class Program:
    """Call it with int64 ids and positions [tokens], and the `rows` of those that need logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        _check_code(model)
        join_siblings(model)
        self.device = model.device
        self.reach = min(position_limit(model.config), LONGEST)  # the longest sequence it is for
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(base.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in parameters), "cache")
        self.selects_rows = "logits_to_keep" in parameters
        ids = torch.tensor([3, 1, 2], device=self.device)
        cache = _Uncached(model)
        plain = self._forward(model, ids[None], cache)
        self.output_type = type(plain)
        self._trace(model, cache)
        self._check_against(model, ids, plain.logits[0])

    def __call__(
        self, ids: Tensor, positions: Tensor, rows: Tensor, cache: StepCache,
        states: StepStates | None = None,
    ) -> Tensor:  # fmt: skip
        return self._function(len(ids), len(rows), ids, positions, rows, cache, states)

    def _forward(self, model: PreTrainedModel, ids: Tensor, cache: Any, **inputs: Any) -> Any:
        inputs[self.cache_name] = cache
        return model(input_ids=ids, use_cache=True, return_dict=True, **inputs)

    def _trace(self, model: PreTrainedModel, cache: _Uncached) -> None:
        tokens, wanted = _primes(model)
        ids, positions, rows, *stand_ins = (
            torch.zeros(size, dtype=torch.long, device=self.device)
            for size in (tokens, tokens, wanted, 0, 0)
        )
        cache.passed, cache.order, cache.places = [], [], []

        def work() -> list[Tensor]:
            inputs = {"logits_to_keep": rows} if self.selects_rows else {}
            inputs["position_ids"] = positions[None]
            with without_masks(partial(kind_of_mask, reach=self.reach, device=self.device)) as ends:
                logits = self._forward(model, ids[None], cache, **inputs).logits.flatten(0, 1)
            self.reach = min([self.reach, *ends])
            return [logits if self.selects_rows else logits[rows], *cache.passed]

        inputs = ids, positions, rows, *stand_ins
        trace, nodes = tracing.record(work, inputs, (tokens, wanted))
        output: Any = trace.graph.output_node()
        logits, *passed = output.args[0]
        output.args = (logits,)
        attentions = trace.graph.find_nodes(op="call_function", target=ours.attention.default)
        # Layers that share their keys and values count once.
        attentions = [*{node.args[1:3]: node for node in attentions}.values()]
        # Whether a transformers cache holds, in order, just what each attention reads.
        read = [arg for node in attentions for arg in node.args[1:3]]
        self.mirrors_cache = passed == read and cache.order == sorted(set(cache.order))
        self.cache_layers, self.places = cache.order, cache.places
        self._limit_reach(trace, nodes[1])
        self.windows = [min(node.args[7] or self.reach, self.reach) for node in attentions]
        self.layers, self.states = fuse(trace, nodes[3], nodes[4])
        if not (self.layers or self.states):
            raise Untraceable("it has no attention or recurrent layer that we know")
        tracing.check_replayable(trace, nodes[:2], self.device)
        kept = {id(x) for x in tree_leaves([vars(layer) for layer in cache.layers])}
        if not kept.isdisjoint(map(id, trace.constants.values())):
            raise Untraceable("its cache holds state of a kind that we do not know")
        self.copied = trace.compared, trace.derived
        # A graph may be replayed before a change to the model is noticed, and must find its memory.
        self._memory = [tensor.untyped_storage() for tensor in trace.constants.values()]
        self._function = tracing.to_function(trace)

    def _limit_reach(self, trace: Trace, positions: Node) -> None:
        """A model may branch on the highest position, as LongRoPE does, in Python or with `where`.
        The trace then holds for as long as those branches go the same way."""

        def value(node: Node, position: int) -> Any:
            given = torch.full(positions.meta["shape"], position, device=self.device)
            return tracing.evaluate(node, trace.constants | {positions: given})

        def differs(node: Node, position: int) -> bool:
            return bool(value(node, position) != value(node, 0))

        flags = [
            node
            for node in trace.graph.nodes
            if (node.meta.get("shape"), node.meta.get("dtype")) == ((), torch.bool)
            and any(user.target is torch.ops.aten.where.self for user in node.users)
        ]
        for node in (*trace.branches, *flags):
            sources = tracing.ancestors(node) - {positions, *trace.constants}
            if any(source.op == "placeholder" or source.target in FAKES for source in sources):
                raise Untraceable("it branches on an activation")
            self.reach = bisect_left(range(self.reach), True, key=partial(differs, node))
            if node in flags:
                node.replace_all_uses_with(trace.constant(value(node, 0)))

    def _check_against(self, model: PreTrainedModel, ids: Tensor, plain: Tensor) -> None:
        """Compute the last of three tokens in a later step than the others, after a stranger's.
        Anything else that mixes tokens, or counts them by itself, then shows."""
        cache = PagedCache(self.layers, self.states, self.device)
        cache.resize(2)
        cache.make_slots(2)

        def on_device(*values: Any, dtype: torch.dtype = torch.long) -> list[Tensor]:
            return [torch.tensor(value, dtype=dtype, device=self.device) for value in values]

        def step(tokens: Tensor, places: Any, starts: Any, lengths: Any, slot: int) -> Tensor:
            given = [0, starts[1], starts[1], FRESH, 0], [starts[1], 2, 2, slot, 1]
            slots, rows, runs = on_device(places, [0, 1], given)
            most = starts[2] - starts[1]
            starts, lengths, table = on_device(starts, lengths, [[0], [1]], dtype=torch.int32)
            view = PagedStep(cache.layers, slots, Sequences(starts, lengths, table, most))
            return self(
                tokens, slots % PAGE, rows, view, StepStates(cache.states, Runs(runs, most))
            )

        def last_logits(stranger: int) -> Tensor:
            step(ids[:2], [PAGE, PAGE + 1], [0, 0, 2], [0, 2], FRESH)
            return step(ids[[stranger, 2]], [0, PAGE + 2], [0, 1, 2], [1, 3], 1)[1]

        found = last_logits(0)
        if torch.equal(found, plain[-1]):
            return
        near = outside_guarantee(model) and is_near(found, plain[-1], model.dtype)
        if not (near and torch.equal(found, last_logits(1))):
            raise Untraceable("a replay's logits differ from its own")


def is_near(logits: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than layers outside the guarantee round in another batch."""
    error = (logits.float() - wanted.float()).std() / wanted.float().std()
    return bool(error < max(12 * torch.finfo(dtype).eps, 1e-4))


def _check_code(model: PreTrainedModel) -> None:
    config = model.config
    if config.is_encoder_decoder or config.get_text_config()._attn_implementation != attention.NAME:
        raise Untraceable("it has attention of its own")
    if has_global_hooks():
        raise Untraceable("every module is hooked")
    if (module := _patched_module(model)) is not None:
        raise Untraceable(f"a {type(module).__name__} is hooked or patched")


def _patched_module(model: nn.Module) -> nn.Module | None:
    """Code from outside the libraries may have side effects, or read what no fingerprint covers."""
    for module in model.modules():
        forward = vars(module).get("forward")
        added: list[Any] = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        added.append(forward.override if isinstance(forward, InvariantForward) else forward)
        foreign = any(not is_unpatched(code, "") for code in added if code is not None)
        if foreign or not has_own_forward(module):
            return module
    return None


def _primes(model: nn.Module) -> list[int]:
    sizes = {size for x in (*model.parameters(), *model.buffers()) for size in x.shape}
    sizes |= set(map(int, re.findall(r"(?<![.\w])\d+(?![.\w])", str(model.config))))
    return [prime for prime in _PRIMES if all(size % prime for size in sizes - {0})][:2]


_programs: WeakKeyDictionary[nn.Module, tuple[Fingerprint, Program | None]] = WeakKeyDictionary()
_tracing = threading.RLock()


# A program outlives the call, so its tensors must be usable outside inference mode.
@torch.inference_mode(False)
@torch.no_grad()
def program_of(model: PreTrainedModel) -> Program | None:
    """The model's program, which is traced anew after any change to the model."""
    if torch.is_autocast_enabled(model.device.type):
        return None
    with _tracing:
        known = _programs.get(model)
        if known and known[0].matches(model):
            return known[1]
        forget(model)
        program = attempt(model)
        # A fingerprint holds the model's hooks. One that holds the model would keep it for ever.
        if program or _patched_module(model) is None:
            _programs[model] = Fingerprint(model, *program.copied if program else ()), program
        return program


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """A layer may hold its state as an attribute, and a trace would leave garbage there."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for now, then in before:
            now.update({k: x for k, x in then.items() if isinstance(now.get(k), Tensor)})


@gc_paused()
def attempt(model: PreTrainedModel) -> Program | None:
    try:
        with _attributes_kept(model):
            return Program(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Its code may fail in any way on the stand-ins for mask and cache.
        message = "%s runs without replay: %s"
        logging.getLogger(__name__).info(message, type(model).__name__, first_line(error))
        return None


def forget(model: nn.Module) -> None:
    _programs.pop(model, None)
