"""FlashAttention in plain Triton: for every card but sm_90, and for FP32 and odd heads on all."""

import triton
import triton.language as tl

from nvfp4kit.kernels.gpu import attention_steps as steps
from nvfp4kit.kernels.gpu.attention_steps import FLOOR, plain_column
from nvfp4kit.kernels.gpu.kv_formats import load_heads
from nvfp4kit.kernels.gpu.launch import await_inputs, drain_tensor_cores


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + FLOOR, zeros, tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _row_sums(weights: tl.tensor) -> tl.tensor:
    """By a product with ones. The order of `tl.sum` follows a layout that Triton picks, and it
    picks another when there is a mask to load."""
    ones = tl.full((weights.shape[1], 16), 1.0, tl.float32)
    return tl.max(tl.dot(weights, ones, input_precision="tf32x3"), 1)


@triton.jit
def _load_block(
    cache: tl.tuple, corner: tl.tuple, present: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    DTYPE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    X, strides, scale = cache
    rows = X + steps.offsets(strides, corner, corner[2] + tl.arange(0, C.KEYS)[:, None], corner[1])
    if C.BITS == 16:
        columns = tl.arange(0, WIDTH)[None, :]
        block = tl.load(rows + columns, present & (columns < DEPTH), 0.0)
    else:
        groups, inner = tl.arange(0, WIDTH // 16)[:, None], tl.arange(0, 2 * C.BITS)
        rows, present = rows[:, :, None], present[:, :, None]
        block = load_heads(
            rows, groups[None], inner[None, None], present, scale, DEPTH, C.BITS, DTYPE
        )
        # Triton reorders the terms of a product whose operand it can trace to 8-bit loads.
        FORM: tl.constexpr = "=r,0" if tl.float32 == DTYPE else "=h,0"
        block = tl.inline_asm_elementwise("", FORM, [block], DTYPE.value, False, 1)
    return block


@triton.jit(do_not_specialize=steps.SIZES)
def kernel(
    K: tl.tensor, V: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple, Q: tl.tensor,
    Mask: tl.tensor, Spans: tl.tensor, Origin: tl.tensor, Out: tl.tensor, q_strides: tl.tuple,
    mask_strides: tl.tuple, origin_stride: tl.tensor, q_length: tl.tensor, k_length: tl.tensor,
    window: tl.tensor, sequences: tl.tensor, segments: tl.tensor, band: tl.tensor,
    paging: tl.tuple, table_stride: tl.tensor, tokens: tl.tensor, factors: tl.tuple,
    sinks: tl.tuple, C: tl.constexpr, WK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    paging += (table_stride, tokens)
    sizes = (q_length, k_length, window, sequences, segments, band, paging)
    await_inputs(ARCH)
    if C.PAGED and not C.SPLIT:
        steps.zero_padding(Out, tl.arange(0, 1024), sizes, C)
    problem, first_row = steps.place(tl.program_id(0), sizes, C)
    rows = first_row + tl.arange(0, C.ROWS)
    query, head, _ = steps.identify(rows, problem, C.GROUP)
    wk, wv, along = tl.arange(0, WK)[None, :], tl.arange(0, C.WIDTH)[None, :], tl.arange(0, C.KEYS)
    ranges = steps.key_ranges(query, problem, Spans, C)
    blocks = steps.plan(ranges, problem, Origin, origin_stride, C)
    in_key = wk < C.KEY_DEPTH
    q = tl.load(Q + steps.offsets(q_strides, problem, query, head)[:, None] + wk, in_key, 0.0)
    mask_rows = None if Mask is None else Mask + steps.offsets(mask_strides, problem, query, head)

    done, start = no_keys(C.ROWS, C.WIDTH), blocks[0]
    while start < blocks[1]:
        end = steps.segment_end(start, blocks)
        top, total, values = no_keys(C.ROWS, C.WIDTH)
        for at in range(start, end, C.KEYS):
            keys = (at + along)[:, None]
            present = (keys >= 0) & (keys < end)
            corner = steps.locate(at, problem, sizes, C)
            k = _load_block(
                (K, k_strides, factors[3]), corner, present, C.KEY_DEPTH, WK, q.dtype, C
            )
            v = _load_block(
                (V, v_strides, factors[4]), corner, present, C.DEPTH, C.WIDTH, q.dtype, C
            )
            scores = tl.dot(q, k.T, input_precision="tf32x3")
            scores = steps.adjusted(scores, at, along, blocks, ranges, mask_rows, factors, C.CAPPED)
            top, total, values, weights = steps.absorb(
                (top, total, values), scores, factors[2], plain_column, _row_sums
            )
            values = tl.dot(weights.to(v.dtype), v, values, input_precision="tf32x3")
            drain_tensor_cores(ARCH)
        done, start = steps.merge(done, (top, total, values), plain_column), end

    out, live = steps.output_rows(Out, rows, problem, C, C.WIDTH + 4 if C.SPLIT else C.DEPTH)
    if C.SPLIT:
        tl.store(out[:, None] + wv, done[2], mask=live[:, None])
        tl.store(out + C.WIDTH, done[0], mask=live)
        tl.store(out + C.WIDTH + 1, done[1], mask=live)
    else:
        token = steps.token_and_head(rows, problem, C)[0]
        y = steps.normalized(done, sinks, token, head, plain_column)
        tl.store(out[:, None] + wv, y, mask=live[:, None] & (wv < C.DEPTH))
