"""Runs a recurrent layer's own code with our kernels for its scans and convolutions.

transformers' layers call those as functions of their Python module. A layer gets a copy of its
`forward` whose globals hold ours, so nothing changes for any other model. Each of ours must first
give what the function that it replaces gives on a probe.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache

from nvfp4kit.invariance.mode import call_outside_mode, set_batch_invariant_mode
from nvfp4kit.invariance.recurrent_functions import KERNELS, TWINS, Functions, call

_CONV = {"hidden_states": (2, 6, 5), "conv_state": (2, 6, 3), "weight": (6, 3), "bias": (6,)}
_DELTA = {
    "query": (2, 5, 3, 4), "key": (2, 5, 3, 4), "value": (2, 5, 3, 6), "g": (2, 5, 3),
    "beta": (2, 5, 3), "initial_state": (2, 3, 4, 6),
}  # fmt: skip
# For each function: ours, and the shapes of a probe's tensors.
_REPLACEMENTS: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "causal_conv1d_fn": (Functions.convolve, _CONV),
    "causal_conv1d_update": (Functions.convolve, _CONV),
    "torch_chunk_gated_delta_rule": (Functions.delta_rule, _DELTA),
    "torch_recurrent_gated_delta_rule": (Functions.delta_rule, _DELTA),
    "chunk_kimi_delta_attention": (Functions.delta_rule, _DELTA | {"g": (2, 5, 3, 4)}),
    "recurrent_kimi_delta_attention": (Functions.delta_rule, _DELTA | {"g": (2, 5, 3, 4)}),
    "mamba2_chunk_scan": (Functions.mamba2, {
        "hidden_states": (2, 5, 6, 3), "dt": (2, 5, 6), "A": (6,), "B": (2, 5, 2, 4),
        "C": (2, 5, 2, 4), "D": (6,), "dt_bias": (6,), "initial_states": (2, 6, 3, 4),
    }),
    "mamba2_selective_state_update": (Functions.mamba2_step, {
        "hidden_states": (2, 6, 3), "dt": (2, 6, 1), "A": (6, 1, 1), "B": (2, 2, 4), "C": (2, 2, 4),
        "D": (6, 1), "dt_bias": (6, 1), "z": (2, 6, 3), "state": (2, 6, 3, 4),
    }),
    "mamba_selective_scan": (Functions.mamba, {
        "hidden_states": (2, 6, 5), "dt": (2, 6, 5), "A": (6, 4), "B": (2, 4, 5), "C": (2, 4, 5),
        "D": (6,), "delta_bias": (6,), "z": (2, 6, 5),
    }),
    "mamba_selective_state_update": (Functions.mamba_step, {
        "hidden_states": (2, 6), "dt": (2, 6), "A": (6, 4), "B": (2, 4), "C": (2, 4), "D": (6,),
        "dt_bias": (6,), "z": (2, 6), "state": (2, 6, 4),
    }),
}  # fmt: skip
_PROBE_OPTIONS = {
    "activation": "silu", "chunk_size": 4, "dt_limit": (0.5, 1.0), "dt_softplus": True,
    "delta_softplus": True, "use_qk_l2norm_in_kernel": True, "output_final_state": True,
    "return_final_states": True, "return_last_state": True,
}  # fmt: skip
# Training tries these first. They would read the dense weights of packed layers.
_WHOLE_LAYERS = "mamba_inner_fn", "mamba2_split_conv1d_scan_combined"
_APPLY_MASK, _MAKE_MASK = "apply_mask_to_padding_states", "create_recurrent_attention_mask"
_PACKED = "seq_idx", "cu_seqlens"  # several sequences in one row


def recurrent_forward(module: nn.Module) -> Callable[..., Any] | None:
    """A batch-invariant `forward`, if the module has scans or convolutions or makes their mask."""
    return _invariant(type(module).forward)


def _probe(shapes: dict[str, Any]) -> dict[str, Any]:
    generator, given = torch.Generator().manual_seed(0), dict(_PROBE_OPTIONS)
    for name, shape in shapes.items():
        x = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        # Decays are negative, and keys short enough that their norm's eps matters.
        given[name] = -x.abs() if name in ("A", "g") else x / 1e3 if name == "key" else x
    return given


def _named(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def _agrees(name: str, theirs: Callable[..., Any]) -> bool:
    def outcome(function: Callable[..., Any]) -> list[Any]:
        """What it returns, and what it leaves in its arguments."""
        shapes = _REPLACEMENTS[name][1]
        given = {key: value for key, value in _probe(shapes).items() if key in _named(theirs)}
        return [x for x in tree_leaves([function(**given), given]) if not isinstance(x, str)]

    ours = partial(_REPLACEMENTS[name][0], TWINS)
    try:
        with set_batch_invariant_mode(False), torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(outcome(ours), outcome(theirs), rtol=1e-4, atol=1e-4)
    except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
        return False
    return set(_named(theirs)) <= set(_named(ours))


def _replacement(name: str, found: Callable[..., Any]) -> Callable[..., Any] | None:
    """transformers' function ignores keywords that it does not name, and so does this."""
    theirs = inspect.unwrap(_function(found))  # Its wrapper may send it to another package.
    names, ours = _named(theirs), _REPLACEMENTS[name][0]

    def replacement(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        given |= {key: value for key, value in kwargs.items() if key in names}
        is_packed = any(kwargs.get(key) is not None for key in _PACKED)
        y = NotImplemented if is_packed else call_outside_mode(ours, KERNELS, **given)
        return found(*args, **kwargs) if y is NotImplemented else y

    return replacement if _agrees(name, theirs) else None


def _function(value: Any) -> Any:
    """With the package `kernels` installed, a function is hidden inside a module."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


def _noting_mask(apply: Callable[..., Tensor], states: Tensor, mask: Tensor | None) -> Tensor:
    """Some models pass the mask of the cache's tokens too."""
    call.mask = mask if mask is None else mask[:, -states.shape[1] :]
    return apply(states, call.mask)


def _keeping_mask(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers takes a call with one token for each sequence to have no padding."""
    given = kwargs | dict(zip(("config", "inputs_embeds", "attention_mask"), args, strict=False))
    made, mask = make(*args, **kwargs), given["attention_mask"]
    if made is not None or getattr(mask, "ndim", 0) != 2 or given["inputs_embeds"].shape[1] != 1:
        return made
    is_recorded = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    if not (is_recorded or torch.compiler.is_compiling()) and mask[:, -1].all():
        return None
    return mask[:, -1:]


def _copy(function: Any, home: dict[str, Any], names: dict[str, Any]) -> FunctionType:
    """Of a function and its decorators, with `names` for globals in place of `home`."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner is not None:
        cells = tuple(
            CellType(_copy(inner, home, names)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    scope = names if function.__globals__ is home else function.__globals__
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _names_in(code: CodeType) -> set[str]:
    """With those of its lambdas and comprehensions."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _rebind(function: Any, home: dict[str, Any], names: dict[str, Any], seen: set[str]) -> set[str]:
    """Put in `names` our functions, and copies of the module's own that lead to them. Returns the
    names of those of ours that `function` reaches."""
    reached = set()
    for name in _names_in(inspect.unwrap(function).__code__):
        found = _function(home.get(name))
        if not isinstance(found, FunctionType) or name in seen:
            continue
        seen.add(name)
        if name in (*_REPLACEMENTS, *_WHOLE_LAYERS, _APPLY_MASK, _MAKE_MASK):
            reached.add(name)
        elif getattr(inspect.unwrap(found), "__globals__", None) is home:
            reached |= _rebind(found, home, names, seen)
            names[name] = _copy(found, home, names)
    return reached


@cache
def _invariant(forward: Any) -> Callable[..., Any] | None:
    home = getattr(inspect.unwrap(forward), "__globals__", {})
    if home.keys().isdisjoint(_REPLACEMENTS):
        return None
    # Given the name of a Python module, torch.compile would look for the globals there.
    names = {name: value for name, value in home.items() if name != "__name__"}
    reached = _rebind(forward, home, names, set())
    ours = {name: _replacement(name, home[name]) for name in reached & _REPLACEMENTS.keys()}
    if _MAKE_MASK in reached:
        names[_MAKE_MASK] = partial(_keeping_mask, home[_MAKE_MASK])
        return _copy(forward, home, names)
    if not ours or None in ours.values():
        return None
    names |= ours | dict.fromkeys(_WHOLE_LAYERS, lambda *_, **__: None)
    names[_APPLY_MASK] = partial(_noting_mask, home.get(_APPLY_MASK))  # type: ignore[arg-type]
    return partial(_run_layer, _copy(forward, home, names), "mamba_selective_scan" in ours)


def _run_layer(
    forward: Callable[..., Any], restarts: bool, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`restarts` says that its scan is not given the state in the cache."""
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
    outer = vars(call).copy()
    try:
        call.mask, call.earlier = None, ()
        call.cached = None if cache is None else cache.layers[module.layer_idx]
        call.dt_limit = getattr(module, "time_step_limit", type(call).dt_limit)
        if restarts and cache is not None and cache.has_previous_state(module.layer_idx):
            state = call.cached.recurrent_states[0]
            call.earlier = state.view(len(state), -1, *state.shape[-2:]).unbind(1)
        return forward(module, *args, **kwargs)
    finally:
        vars(call).clear()
        vars(call).update(outer)
