import functools
import gc
import os
import shutil

import pytest
import torch
from hypothesis import settings

import tiny_models
from support import needs_gpu, real_model

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Each worker has one core, but the kernels must still be tested on several threads.
        torch.set_num_threads(2 if item.path.parent.name == "kernels" else 1)


def pytest_runtest_teardown(item):
    # Several workers share a card, and each would keep the memory of its largest test.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def logs(tmp_path_factory):
    os.environ["NVFP4KIT_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))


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
            monkeypatch.setattr(
                f"nvfp4kit.kernels.gpu.{module}.uses_hopper_route", lambda *_: False
            )
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Gives the source and the packed folder of a family, made once. Do not change them."""

    @functools.cache
    def make(family="llama", wide=False):
        root = tmp_path_factory.mktemp(family)
        model = tiny_models.build(family, tiny_models.WIDE if wide else tiny_models.SMALL)
        source = tiny_models.save(model, root / "source")
        return source, tiny_models.convert(source, root / "packed")

    return make


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    """Gives a family's source with rows of 64 tokens, which are quick to calibrate on. Some inputs
    of each layer are loud, as in trained models, or there would be little to gain."""

    @functools.cache
    def make(family="llama"):
        model = tiny_models.build(family, max_position_embeddings=64)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter *= torch.randn_like(parameter).exp()
        return tiny_models.save(model, tmp_path_factory.mktemp(family) / "source")

    return make


@pytest.fixture
def source(checkpoints, tmp_path):
    """A dense Llama that a test may change."""
    return shutil.copytree(checkpoints()[0], tmp_path / "source")


@pytest.fixture
def packed(checkpoints, tmp_path):
    """A packed Llama that a test may change."""
    return shutil.copytree(checkpoints()[1], tmp_path / "packed")


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """The real SmolLM2-135M, and its packed folder. SMOLLM2_135M may name a local copy."""
    model = os.environ.get("SMOLLM2_135M", "HuggingFaceTB/SmolLM2-135M")
    folder = real_model(model)
    return folder, tiny_models.convert(model, tmp_path_factory.mktemp("smollm") / "packed")
