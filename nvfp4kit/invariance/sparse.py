"""Keeps the padding out of which keys sparse attention selects, and which tokens it pools."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode

from nvfp4kit.invariance.method import Method
from nvfp4kit.runtime.routers import StableTopK

_NO_MASK = "hidden_states", "q_residual", "position_ids", "past_key_values", "layer_idx"
_GIVEN_KEYS = "query_states", "key_states", "attention_mask"


def select_own_keys(model: nn.Module) -> None:
    for module in model.modules():
        if _is_indexer(module):
            module.register_forward_pre_hook(_start_stable_topk)
            module.register_forward_hook(_end_stable_topk, always_call=True)
            if tuple(inspect.signature(module.forward).parameters)[:3] == _GIVEN_KEYS:
                module.forward = _PaddingFirst(module)
        compressor = getattr(module, "compressor", None)
        if compressor and tuple(inspect.signature(compressor.forward).parameters) == _NO_MASK:
            module.register_forward_pre_hook(_mark_padding, with_kwargs=True)
            compressor.forward = _RowByRow(compressor)


def _is_indexer(module: nn.Module) -> bool:
    return "Indexer" in type(module).__name__


def counts_padding(module: nn.Module) -> bool:
    """An indexer that scores blocks of the padded row, as MiniMax-M3's does. We cannot move those,
    and they show only in sequences past its budget."""
    return _is_indexer(module) and hasattr(module, "block_size")


def _start_stable_topk(*_: Any) -> None:
    """An indexer's ReLU ties many scores at zero, and torch's choice follows the row's length."""
    if not torch.compiler.is_compiling():
        StableTopK().__enter__()


def _end_stable_topk(*_: Any) -> None:
    mode = None if torch.compiler.is_compiling() else _get_current_function_mode()
    if isinstance(mode, StableTopK):
        mode.__exit__(None, None, None)


def _mark_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    rows, positions = kwargs.get("nvfp4kit_rows"), kwargs["position_ids"]
    if rows is None or rows.real is None:
        return None
    is_real = rows.real[:, -positions.shape[1] :] != 0
    return args, kwargs | {"position_ids": positions.where(is_real, -1)}


class _PaddingFirst(Method):
    """An indexer that is given all the keys, as Kolibri's, takes a row's last ones for its real
    ones. It is shown each row with the padding first, and what it selects is moved back."""

    def __call__(self, q: Tensor, k: Tensor, counts: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`counts` ends with the running count of each row's real tokens."""
        module, rows = self.module(), kwargs.get("nvfp4kit_rows")
        if rows is None or rows.real is None:
            return type(module).forward(module, q, k, counts, *args, **kwargs)
        real = (rows.real != 0).long()
        moved, keys = real.sort(stable=True)
        queries = real[:, -q.shape[2] :].argsort(stable=True)
        indices, *others = type(module).forward(
            module,
            q.take_along_dim(queries[:, None, :, None], 2),
            torch.cat([k.take_along_dim(keys[:, None, :, None], 2), k[:, :, keys.shape[1] :]], 2),
            torch.cat([counts[:, : -keys.shape[1]], moved.cumsum(1)], 1),
            *args, **kwargs,
        )  # fmt: skip
        indices = indices.long().take_along_dim(queries.argsort()[..., None], 1)
        found = keys[:, None].take_along_dim(indices.clamp(min=0), 2)
        return found.where(indices >= 0, -1), *others


class _RowByRow(Method):
    """A KV compressor that is given no mask, as DeepSeek-V4's in older transformers, pools tokens
    at fixed places in the padded row. It gets each row's real tokens, and a cache for that row."""

    def __call__(self, x: Tensor, q: Tensor, positions: Tensor, cache: Any, index: int) -> Any:
        module, found, caches = self.module(), list[Any](), [None] * len(x)
        if cache is not None:
            layer, config = cache.layers[index], module.rotary_emb.config
            if not hasattr(layer, "by_row"):
                layer.by_row = [SimpleNamespace(layers={index: type(layer)(config)}) for _ in x]
            caches = layer.by_row
        positions = positions.expand(x.shape[:2])
        for row, real in enumerate(positions >= 0):
            if real.any():
                own = (given[row, real][None] for given in (x, q, positions))
                found.append((row, real, *type(module).forward(module, *own, caches[row], index)))
        most = max((entries.shape[2] for _, _, entries, _ in found), default=0)
        pooled = x.new_zeros(len(x), 1, most, module.head_dim)
        added = x.new_full((len(x), 1, x.shape[1], most), -torch.inf)
        for row, real, entries, bias in found:
            pooled[row, :, : entries.shape[2]] = entries[0]
            added[row, 0, real, : entries.shape[2]] = 0 if bias is None else bias[0, 0].to(x.dtype)
        return pooled, added
