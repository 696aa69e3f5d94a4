"""Runs the GPU launch code on CPU tensors, compiling each kernel for a card but not running it."""

from contextlib import contextmanager
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from nvfp4kit.kernels.gpu import launch

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


@contextmanager
def compiling_for(arch):
    """Yields the list that the compiled kernels are added to."""
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        compiled.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    stand_in = mock.Mock(
        get_current_device=lambda: f"sm_{arch}",
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    facts = mock.Mock(
        major=arch // 10,
        minor=arch % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_KB[arch] * 1024,
    )
    launch.card.cache_clear()
    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("torch.cuda.get_device_properties", return_value=facts),
    ):
        try:
            yield compiled
        finally:
            launch.card.cache_clear()
