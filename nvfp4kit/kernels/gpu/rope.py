"""QK-norm, RoPE and the KV cache write. Programs take tiles of q's heads, then k's, then v's."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu import norms
from nvfp4kit.kernels.gpu.kv_formats import store_heads
from nvfp4kit.kernels.gpu.launch import DTYPES, await_inputs, launch
from nvfp4kit.kernels.gpu.split_k import operand, read, summed, touch_scale
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.paged import KVCache
from nvfp4kit.kernels.sizes import ceil_div, power_of_two


@gluon.jit
def _heads(
    program: gl.tensor, job: gl.tuple, Cos: gl.tensor, Sin: gl.tensor, Slots: gl.tensor,
    tokens: gl.tensor, page: gl.tensor, SHAPE: gl.constexpr, ROTARY: gl.constexpr,
    APART: gl.constexpr, BITS: gl.constexpr, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    source, strides, norm, Target, scale = job
    HEADS: gl.constexpr = SHAPE[0]
    DEPTH: gl.constexpr = SHAPE[1]
    SIZE: gl.constexpr = SHAPE[2]  # of a head in the target
    PARTS: gl.constexpr = SHAPE[3]
    rows, across = norms.tile_indices(SHAPE[4], SHAPE[5], DTYPE)
    rows += program * SHAPE[4]
    token, head = (rows // HEADS).to(gl.int64), rows % HEADS
    columns, place = across[None, :], token * HEADS + head
    present = token < tokens
    at, live = token * strides[0] + head.to(gl.int64) * strides[1], present & (columns < DEPTH)
    x = read(source, at + columns, head * DEPTH + columns, live, PARTS, DTYPE)
    if Slots is not None:
        slot = gl.load(Slots + token, present, -1).to(gl.int32)
    if Cos is not None:
        leads = across % (2 * APART) < APART
        RUN: gl.constexpr = min(APART & -APART, 8)
        other = gl.where(leads, across + APART, across - APART)
        other = gl.max_contiguous(gl.multiple_of(other, RUN), RUN)[None, :]
        turns = present & (columns < ROTARY)
        partner = read(source, at + other, head * DEPTH + other, turns, PARTS, DTYPE)
        cos = gl.load(Cos + token * ROTARY + columns, turns, 0.0)
        sin = gl.load(Sin + token * ROTARY + columns, turns, 0.0)
    if norm[1] is not None:
        weight = norms.load_weight(norm, columns, columns < DEPTH)
        if Cos is not None:
            partner_weight = norms.load_weight(norm, other, columns < ROTARY)
        factor = norms.inverse_rms(x, gl.to_tensor(DEPTH), norm)
        x = (x.to(gl.float32) * factor * weight).to(DTYPE)
        if Cos is not None:
            partner = (partner.to(gl.float32) * factor * partner_weight).to(DTYPE)
    if Cos is not None:
        along, turned = x * cos, partner * sin
        x = gl.where(turns, gl.where(leads[None, :], along - turned, along + turned).to(DTYPE), x)
    if Slots is not None:
        place = ((slot // page).to(gl.int64) * HEADS + head) * page + slot % page
        present = slot >= 0
    if BITS < 16:
        store_heads(Target + place * SIZE, x.to(gl.float32), present, scale, DEPTH, BITS)
    else:
        gl.store(Target + place * SIZE + columns, x, present & (columns < DEPTH))


@gluon.jit(do_not_specialize=["tokens", "page"])
def _kernel(
    q: gl.tuple, k: gl.tuple, v: gl.tuple, Cos: gl.tensor, Sin: gl.tensor, Slots: gl.tensor,
    tokens: gl.tensor, page: gl.tensor, Q: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
    ROTARY: gl.constexpr, APART: gl.constexpr, BITS: gl.constexpr, DTYPE: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    program = gl.program_id(0)
    touch_scale(q[0][2] if K is None else k[0][2])
    await_inputs(ARCH)
    if K is None:
        _heads(program, q, Cos, Sin, None, tokens, page, Q, ROTARY, APART, 16, DTYPE)
    else:
        of_keys, of_values = gl.cdiv(tokens * K[0], K[4]), gl.cdiv(tokens * V[0], V[4])
        if program < of_keys:
            _heads(program, k, Cos, Sin, Slots, tokens, page, K, ROTARY, APART, BITS, DTYPE)
        elif program < of_keys + of_values:
            _heads(program - of_keys, v, None, None, Slots, tokens, page, V, 0, 0, BITS, DTYPE)
        elif Q is not None:
            program -= of_keys + of_values
            _heads(program, q, Cos, Sin, None, tokens, page, Q, ROTARY, APART, 16, DTYPE)


def _job(
    x: Tensor | SplitSum | None, norm: Norm | None, target: Tensor | None, scale: float
) -> tuple[Any, Any]:
    """The arguments and the constants of `_heads`."""
    if x is None or target is None:
        return None, None
    _, heads, depth = x.shape
    if norm and not norms.can_fuse(depth, x.dtype, norm):
        x, norm = norm(summed(x)), None
    if isinstance(x, Tensor) and x.stride(2) != 1:
        x = x.contiguous()
    source, parts = operand(x)
    block = power_of_two(depth)
    rows = max(4096 // x.dtype.itemsize // block, 1)
    job = source, source[0].stride()[-3:-1], norms.argument(norm), target, scale
    return job, (heads, depth, target.shape[-1], parts, rows, block)


def rope_and_cache(
    q: Tensor | SplitSum | None, k: Tensor | SplitSum | None, v: Tensor | SplitSum | None,
    cos: Tensor | None, sin: Tensor | None, cache: KVCache, slots: Tensor,
    by: tuple[Norm | None, ...], interleaved: bool = False,
) -> Tensor | None:  # fmt: skip
    tokens, rotary = len(slots), 0 if cos is None else cos.shape[1]
    dtype = next(x.dtype for x in (k, q) if x is not None)
    y = None if q is None else slots.new_empty(q.shape, dtype=dtype)
    q_job, q_shape = _job(q, by[0], y, 1.0)
    k_job, k_shape = _job(k, by[1], cache.keys, cache.key_scale)
    v_job, v_shape = _job(v, by[2], cache.values, cache.value_scale)
    programs = sum(ceil_div(tokens * s[0], s[4]) for s in (q_shape, k_shape, v_shape) if s)
    launch(
        _kernel, (programs,), slots.device,
        q_job, k_job, v_job, cos, sin, slots.contiguous(), tokens, cache.keys.shape[2],
        Q=q_shape, K=k_shape, V=v_shape, ROTARY=rotary, APART=1 if interleaved else rotary // 2,
        BITS=cache.bits, DTYPE=DTYPES[dtype],
    )  # fmt: skip
    return y
