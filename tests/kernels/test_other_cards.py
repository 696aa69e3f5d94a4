"""Every GPU kernel compiles for every supported card, and fits its shared memory. Needs no GPU."""

import pkgutil
import re
from importlib import import_module
from types import ModuleType

import pytest
import torch

from nvfp4kit.kernels.routing import Routing
from support import random_weight

pytest.importorskip("triton", reason="Triton is only published for Linux")

import triton

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.grids import E2M1
from nvfp4kit.formats.spec import FP8, NVFP4
from nvfp4kit.kernels import gpu
from nvfp4kit.kernels.int8 import Int8Weight
from nvfp4kit.kernels.moe import Gate, Stack
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.paged import Sequences, new_cache
from nvfp4kit.kernels.scan import Recurrence, Runs
from offline_gpu import SHARED_KB, compiling_for

MODULES = [import_module(f"{gpu.__name__}.{m.name}") for m in pkgutil.iter_modules(gpu.__path__)]


def entry_points():
    """The JIT functions that no other one calls. Each is a kernel, or else dead code."""
    functions = {
        f for module in MODULES for f in vars(module).values() if isinstance(f, triton.JITFunction)
    }
    called = set()
    for function in functions:
        names = function.fn.__code__.co_names
        found = [function.fn.__globals__.get(name) for name in names]
        modules = [module for module in found if isinstance(module, ModuleType)]
        found += [vars(module).get(name) for module in modules for name in names]
        called |= {f.fn for f in found if isinstance(f, triton.JITFunction)}
    return {function.fn for function in functions} - called


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_packed_matmuls():
    weight = random_weight(4096, 1024)
    for dtype, rows in [(torch.bfloat16, 4096), (torch.float16, 1), (torch.float32, 1)]:
        gpu.gemm.quantized_matmul(torch.empty(rows, 1024, dtype=dtype), weight, None, 4096)
    gpu.gemm.quantized_matmul(halves(1, 16), random_weight(12288, 16), None, 12288, glu="silu")
    gpu.gemm.quantized_matmul(halves(4096, 16), random_weight(12288, 16), None, 12288)
    stack = Stack(weight.code_tiles, weight.scale_tiles, torch.ones(8, 2))
    fp8 = Stack(torch.empty(8, 64, 1024, dtype=torch.float8_e4m3fn), None, torch.ones(8, 64))
    swish, choices = Gate("silu", True, 7.0, 1.702, 1.0), torch.zeros(512, 2, dtype=torch.long)
    biased = stack._replace(bias=halves(8, 2, 256))
    gpu.moe.grouped_matmul(halves(1, 1024), biased, choices[:1], swish)
    gpu.moe.grouped_matmul(
        halves(2, 64), Stack(halves(8, 64, 64), bias=halves(8, 1, 64)), choices[:1]
    )
    gpu.moe.grouped_matmul(halves(512, 1024), fp8, choices, Gate("relu2"))
    gpu.moe.grouped_matmul(halves(2, 1024), stack, choices[:1], Gate(), halves(1, 2))


def launch_dense_matmuls():
    x = halves(1, 4096, 128)
    gpu.matmul.matmul(x, x.mT, None)
    fp8 = FP8Tensor(torch.empty(4096, 1024, dtype=torch.float8_e4m3fn), torch.empty(4096))
    for rows in (1, 4096):
        gpu.gemm.quantized_matmul(halves(rows, 1024), fp8, None, 4096)
    gpu.matmul.add_lora(x[0, :1], halves(1, 2048), torch.empty(16, 2048), torch.empty(128, 16), 2.0)


def launch_paged_attention():
    steps = (None, 1, 1), (None, 64, 512), (FP8, 64, 1), (NVFP4, 1, 1), (FP8, 1, 512)
    for format, count, tokens in steps:
        cache = new_cache(2, 8, 128, 128, torch.bfloat16, "cpu", format)
        table = torch.empty(count, 16, dtype=torch.int32)
        sequences = Sequences(table[0], table.flatten()[:count], table, tokens)
        q, extras = halves(tokens, 32, 128), () if format else (halves(32), True)
        gpu.attention.paged_attention(q, cache, sequences, 2048, 1.0, 0.0, *extras)


def launch_attention():
    x, mask = halves(1, 2, 4096, 128), torch.empty(1, 2, 1, 4096, dtype=torch.bool)
    spans = gpu.masks.mask_spans(mask)
    gpu.attention.attention(x[:, :, :1], x, x, mask, spans, spans[:, 0, 0], False, 0, 1.0, 30.0)
    for like in (x, x.float()):
        gpu.attention.attention(like, like, like, None, None, None, True, 0, 1.0, 0.0)


def launch_row_kernels():
    short = torch.empty(64, 64)
    for x in (short, halves(2, 50_000)):
        gpu.norms.normalize(x, x, x[0], x[0], 1e-5, 0.0, center=True)
        gpu.reduce.reduce_rows(x, product=True, divisor=1.0)
    for x in (short, halves(200, 50_000), halves(2, 32_000), halves(2, 32_000).half()):
        gpu.softmax.softmax(x, log=True)
    gpu.mixing.token_mixing(short[None], short[0], short[0], 1e-7)
    gpu.divergence.divergence(short, short, short)
    outputs = short, torch.empty(64, 2), torch.empty(64, 2, dtype=torch.long)
    for routing in (Routing(2), Routing(2, "sqrt_softplus", True, 2.5, 4, 2)):
        gpu.routing.route(short, short, short[0], short[0], routing, outputs)
    gpu.routing.top_k(short, *outputs[1:])
    gpu.moe.combine(halves(128, 64), outputs[1], halves(64, 64))


def launch_fused_ops():
    x, slots, norm = halves(4, 2, 64), torch.empty(4, dtype=torch.int32), Norm(halves(64), 1e-6)
    for name in ("silu", "gelu", "gelu_tanh"):
        gpu.activations.activation(x[0], x[1], name)
    split = gpu.gemm.quantized_matmul(halves(4, 1024), random_weight(128, 1024), None, 128, True)
    second = Norm(halves(128), 1e-6)
    gpu.norms.norm_add_norm(split, Norm(None, 1e-6), halves(4, 128), second, halves(1))
    for format, heads in [(None, split.heads(0, 2, 64)), (FP8, x), (NVFP4, x)]:
        cache, angles = new_cache(1, 2, 64, 64, x.dtype, "cpu", format), halves(4, 32)
        gpu.rope.rope_and_cache(
            heads, heads, heads, angles, angles, cache, slots, (norm, norm, None)
        )
    gpu.rope.rope_and_cache(x, None, None, angles, angles, cache, slots, (norm, None, None))
    gpu.sampling.sample(halves(2, 50_000), torch.empty(2, 4), torch.empty(2, dtype=torch.float64))


def launch_recurrences():
    x, gate, state = halves(64, 2, 128), halves(64, 2, 1), torch.empty(1, 2, 128, 128)
    runs = Runs(torch.empty(1, 5, dtype=torch.long), 64)
    gpu.scan.scan(Recurrence(x, x, x, gate, gate, torch.empty(2, 1)), x, state, state, runs)
    gpu.convolution.convolve(x, halves(4, 256), None, "silu", 1, 1, halves(1, 4, 256), runs)
    gpu.gated_norm.normalize(x[0], x[1], x[0, 0], 1e-6, 128, "silu", False)


def launch_rounding():
    w, packed = torch.empty(64, 64), torch.empty(64, 32, dtype=torch.uint8)
    gpu.quantize.quantize(w, packed, packed[:, :4], 1.0, (-3, 8), 0x7E)
    gpu.retile.retile(packed, packed[:, :4])
    gpu.dequantize.dequantize(w.int(), w.int(), torch.ones(1), halves(64, 32))
    gpu.inputs.round_to_nvfp4(w, torch.ones(1))
    gpu.inputs.round_to_fp8(w, None)
    gpu.gptq.round_panel(w, w, w, w, w[0], torch.empty(64, 1, 1), 0, 64, E2M1, True)
    gpu.descent.descend_panel(w, w, w, w, w, 0, 8)
    gpu.rmsprop.step_codes(w.short(), w, w, w, w, w, 0.1, 1.0)


def launch_eight_bit_matmuls():
    weight = random_weight(4096, 1024)
    tiles, steps, scale = (
        (weight.code_tiles, weight.scale_tiles),
        torch.ones(4096, 1),
        torch.ones(1),
    )
    fp8 = FP8Tensor(torch.empty(4096, 1024, dtype=torch.float8_e4m3fn), steps)
    for x in (halves(1, 1024), halves(16, 1024), halves(4096, 1024)):
        rounded = Int8Weight(*tiles, steps, scale, weight.shape)
        gpu.gemm.quantized_matmul(gpu.int8.quantize(x), rounded, None, 4096)
        gpu.gemm.quantized_matmul(gpu.inputs.fp8_inputs(x, None), fp8, None, 4096)
    gpu.gemm.quantized_matmul(gpu.int8.quantize(torch.empty(1, 1024)), rounded, None, 4096)
    stack = Stack(*tiles, torch.ones(8, 2), None, steps)
    for tokens in (2, 512):
        choices = torch.zeros(tokens, 1, dtype=torch.long)
        gpu.moe.grouped_matmul(halves(tokens, 1024), stack, choices, Gate("silu", True))
    gpu.norms.norm_add_norm(halves(1, 4096), None, halves(1, 4096), Norm(None, 1e-6), None, True)


def launch_w4a4():
    x, weight = gpu.gemm_blackwell.pack(halves(1, 1024), torch.ones(1)), random_weight(128, 1024)
    gpu.gemm.quantized_matmul(x, weight, None, 128)


def unused_barriers(kernel):
    """Triton lends their memory to other data, which the hardware may then overwrite."""
    ir = kernel.asm["ttgir"]
    if "warp_specialize" not in ir:  # On sm_100 Triton adds barriers of its own.
        return set()
    handed = " ".join(re.findall(r"warp_specialize\((.*?)\)", ir)).replace(",", "").split()
    views = re.findall(r"(%\S+) = ttg.memdesc_index (%[^\[]+)", ir)
    made = re.findall(r"(%\S+) = ttg.local_alloc .*1xi64", ir)
    return set(made) - set(handed) - {whole for view, whole in views if view in handed}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_every_kernel_compiles_and_fits(arch):
    with compiling_for(arch) as compiled:
        launch_packed_matmuls()
        assert "mma" in compiled[0].asm["ptx"]
        launch_dense_matmuls()
        launch_eight_bit_matmuls()
        launch_attention()
        launch_paged_attention()
        launch_row_kernels()
        launch_fused_ops()
        launch_recurrences()
        launch_rounding()
        if arch >= 100:
            launch_w4a4()
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KB[arch] * 1024, kernel.name
        assert not unused_barriers(kernel), kernel.src.fn.fn.__module__
        assert "f32x2" not in kernel.asm["ptx"], "ptxas would fuse multiplies with adds"
    absent = ["hopper"] * (arch != 90) + ["blackwell"] * (arch < 100)
    wanted = {f for f in entry_points() if not any(name in f.__module__ for name in absent)}
    missed = wanted - {kernel.src.fn.fn for kernel in compiled}
    assert not missed, f"launch these above: {[f'{f.__module__}.{f.__name__}' for f in missed]}"


def summed_layouts(kernel):
    """How threads hold the rows that the kernel sums."""
    ir = kernel.asm["ttgir"]
    names = set(re.findall(r"}\) : \(tensor<\d+x\d+xf32, (#\w+)>\)", ir))
    return {re.search(rf"^{name} = (.*)$", ir, re.MULTILINE)[1] for name in names}


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(80, torch.bfloat16), (256, torch.float32), (3840, torch.bfloat16), (5376, torch.float16)],
    ids=str,
)
def test_fused_norms_sum_in_the_layout_that_triton_picks(length, dtype):
    x = torch.empty(4, length, dtype=dtype)
    with compiling_for(80) as compiled:
        gpu.norms.normalize(x, None, x[0], None, 1e-6, 0.0, center=False)
        gpu.norms.normalize(x, x, x[0], None, 1e-6, 0.0, center=False)
        gpu.norms.norm_add_norm(x, None, x, Norm(x[0], 1e-6))
    plain, added, fused = map(summed_layouts, compiled)
    assert len(fused) == 1
    assert plain == added == fused
