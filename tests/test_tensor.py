import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError, NVFP4Tensor, quantize_tensor
from support import random_weight


def test_every_code_and_scale_byte_reads_as_in_compressed_tensors():
    nvfp4 = pytest.importorskip("compressed_tensors.compressors.nvfp4.base")
    from compressed_tensors.quantization import preset_name_to_scheme

    stored = {
        "weight_packed": torch.arange(256, dtype=torch.uint8).repeat(127, 1),
        "weight_scale": torch.arange(127, dtype=torch.uint8)[:, None]
        .repeat(1, 32)
        .view(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([2.0**7]),
    }
    ours = NVFP4Tensor.from_packed(*stored.values()).dequantize()
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    theirs = nvfp4.NVFP4PackedCompressor.decompress(stored, scheme)["weight"]
    assert torch.equal(ours, theirs.float())
    assert ours[0x38, :4].tolist() == [0, 0, 0.5 / 128, 0]


def test_sixteen_weights_take_nine_bytes():
    assert quantize_tensor(torch.randn(256, 512)).nbytes == 256 * 512 // 16 * 9 + 4


@given(st.integers(0, 50), st.integers(0, 9))
def test_tiling_loses_no_bit(n, blocks):
    packed = torch.randint(256, (n, blocks * 8), dtype=torch.uint8)
    scales = torch.randint(0x7F, (n, blocks), dtype=torch.uint8)
    weight = NVFP4Tensor.from_packed(packed, scales.view(torch.float8_e4m3fn), torch.ones(1))
    assert torch.equal(weight.packed, packed)
    assert torch.equal(weight.scales.view(torch.uint8), scales)
    assert weight.dequantize().shape == (n, blocks * 16)


@pytest.mark.parametrize(("byte", "scale"), [(0x7F, 1.0), (0x88, 1.0), (8, 0.0), (8, torch.nan)])
def test_scales_that_cannot_be_right_are_refused(byte, scale):
    scales = torch.full((4, 2), byte, dtype=torch.uint8).view(torch.float8_e4m3fn)
    with pytest.raises(NVFP4KitError, match="scale"):
        NVFP4Tensor.from_packed(random_weight(4, 32).packed, scales, torch.tensor([scale]))
