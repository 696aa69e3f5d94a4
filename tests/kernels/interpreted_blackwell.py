"""test_blackwell.py runs these with TRITON_INTERPRET=1. NumPy stands in for `tl.dot_scaled`."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

import nvfp4kit
from nvfp4kit import generate, kernels
from nvfp4kit.formats.grids import unpack_e2m1
from nvfp4kit.generation.program import program_of
from nvfp4kit.kernels import gemm as op
from nvfp4kit.kernels.cpu import inputs as cpu_inputs
from nvfp4kit.kernels.cpu import matmul as cpu_matmul
from nvfp4kit.kernels.gpu import fp4_cores, gemm, gemm_blackwell, grids, inputs, launch
from support import assert_rounded, assert_rows_alone_match, random_weight
from tiny_models import build, convert, save

CPU = torch.device("cpu")
# The interpreter cannot read the fields of a constexpr.
grids._E2M1, grids._E4M3 = grids._E2M1.value, grids._E4M3.value


def widened(codes, scales):
    """As Triton documents it: the first element in the low nibble, and a scale for each 16."""
    steps = torch.tensor(scales).view(torch.float8_e4m3fn).double().repeat_interleave(16, 1)
    return (unpack_e2m1(torch.tensor(np.ascontiguousarray(codes))) * steps).numpy()


def dot_scaled(a, a_scales, b, b_scales):
    return (widened(a, a_scales) @ widened(b.T, b_scales).T).astype(np.float32)


@pytest.fixture(autouse=True)
def dot(monkeypatch):
    """Makes the CPU a Blackwell card for packed inputs. All other work takes the CPU's kernels."""
    plain, dot = cpu_matmul.quantized_matmul, mock.Mock(side_effect=dot_scaled)

    def multiply(x, weight, bias):
        if isinstance(x, torch.Tensor):
            return plain(x, weight, bias)
        return gemm.quantized_matmul(x, weight, bias, weight.shape[0])

    def stand_in(a, a_scales, a_format, b, b_scales, b_format, total):
        assert a_format == b_format == "e2m1"
        product = dot(*(x.handle.data for x in (a, a_scales, b, b_scales)))
        return total + tl.tensor(interpreter.TensorHandle(product, tl.float32), total.type)

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)  # Its own `__index__` fails from NumPy 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(tl, "dot_scaled", stand_in)
    monkeypatch.setattr(tl, "inline_asm_elementwise", mock.Mock())  # It only waits and prefetches.
    monkeypatch.setattr(launch, "card", lambda _: launch.Card(100, 132, 0))
    for module in (fp4_cores, gemm):
        monkeypatch.setattr(module, "card", launch.card)
    monkeypatch.setattr(launch, "_compile_and_run", lambda kernel, run: run())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cpu_matmul, "quantized_matmul", multiply)
    monkeypatch.setattr(cpu_inputs, "fp4_inputs", inputs.fp4_inputs)
    monkeypatch.setattr(inputs, "round_to_nvfp4", cpu_inputs.round_to_nvfp4)
    return dot


def test_packed_inputs_hold_the_values_of_the_twin():
    x = torch.randn(9, 1040) * torch.logspace(-5, 3, 9)[:, None]
    x[3], scale = 0, torch.tensor([32.0])
    packed = gemm_blackwell.pack(x, scale)
    values = torch.tensor(widened(packed.codes.numpy(), packed.scales.numpy()))
    values = values.view(9, -1, 8, 2).mT.flatten(1).float() / scale
    assert torch.equal(values[:, :1040], kernels.round_to_nvfp4_torch(x, scale))
    assert not values[:, 1040:].any()


@pytest.mark.parametrize(("m", "n", "k"), [(66, 130, 656), (33, 7, 16)])
def test_it_is_right_and_a_row_is_the_same_in_any_tile(m, n, k, dot):
    weight, scale, bias = random_weight(n, k), torch.tensor([37.3]), torch.randn(n)

    def multiply(x):
        return op.joined_matmul(gemm_blackwell.pack(x, scale), weight, bias, n)

    x = torch.randn(m, k)
    assert_rounded(multiply(x), kernels.nvfp4_matmul_torch(x, weight, bias, scale))
    assert_rows_alone_match(multiply, x, picks=[-20])
    assert dot.called


def test_the_check_passes_and_the_engine_keeps_the_bits(tmp_path, dot, monkeypatch, caplog):
    monkeypatch.setattr(fp4_cores, "SHAPES", [(40, 48)])
    monkeypatch.setattr(fp4_cores, "ROWS", (17, 1))
    state = torch.get_rng_state()
    assert fp4_cores.usable(CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    source = save(build(num_hidden_layers=1), tmp_path / "source")
    model = nvfp4kit.load(convert(source, tmp_path / "packed"), "cpu", "float32")
    for layer in model.modules():
        if isinstance(layer, nvfp4kit.NVFP4Linear):
            layer.rounds_inputs, layer.input_global_scale = True, torch.tensor([100.0])
    assert program_of(model)
    dot.reset_mock()
    [done] = generate(model, [[5, 6]], max_new_tokens=1, return_logits=True)
    assert dot.call_count == 4 + 1  # q/k/v are one matmul, and gate/up too.
    with torch.no_grad():
        assert torch.equal(done.logits, model(torch.tensor([[5, 6]])).logits[0, -1:])
    assert "portable" not in caplog.text


def swapped(a, a_scales, *rest):
    return dot_scaled(a, a_scales[:, ::-1].copy(), *rest)


def by_tile(*args):
    result = dot_scaled(*args)
    return result * np.float32(1 + 2e-7 * (result.shape[1] == 16))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (swapped, "results are wrong"),
        (by_tile, "bits differ"),
        (RuntimeError("no such instruction"), "it fails"),
        (None, "graph capture"),
    ],
)
def test_a_fault_leaves_the_portable_path_and_one_warning(fault, reason, dot, monkeypatch, caplog):
    fp4_cores._verdict.cache_clear()
    monkeypatch.setattr(fp4_cores, "SHAPES", [(16, 32)])
    monkeypatch.setattr(fp4_cores, "ROWS", (17, 1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: fault is None)
    dot.side_effect = fault
    x, weight, scale = torch.randn(3, 64), random_weight(16, 64), torch.ones(1)
    for _ in range(2):
        wanted = kernels.nvfp4_matmul(kernels.round_to_nvfp4(x, scale), weight)
        assert torch.equal(kernels.nvfp4_matmul(x, weight, None, scale), wanted)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert [reason in record.message for record in caplog.records] == [True]
    assert dot.called == (fault is not None)
