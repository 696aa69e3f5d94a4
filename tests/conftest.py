import pytest
import torch
from hypothesis import settings

from support import needs_gpu

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["cpu", *(pytest.param(r, marks=needs_gpu) for r in ("cuda", "portable"))])
def device_by_route(request, monkeypatch):
    """As `device`, and then the GPU again with the kernels that cards other than sm_90 get."""
    if request.param == "portable":
        for module in ("gemm", "attention"):
            monkeypatch.setattr(f"nvfp4kit.kernels.gpu.{module}.uses_hopper_route", lambda *_: False)
    return "cpu" if request.param == "cpu" else "cuda"
