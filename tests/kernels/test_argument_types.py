import inspect

import numpy as np
import pytest
import torch

from nvfp4kit import NVFP4KitError, kernels
from nvfp4kit.formats.fp8 import FP8Tensor
from support import random_weight

X, VECTOR, ONE = torch.ones(16, 16), torch.ones(16), torch.ones(1)
HEADS = X[None, None]
VALID = {
    "attention": (HEADS, HEADS, HEADS),
    "fp8_matmul": (X, FP8Tensor(X.to(torch.float8_e4m3fn), ONE)),
    "int8_matmul": (X, random_weight(16, 16)),
    "linear": (X, X),
    "matmul": (X, X),
    "nvfp4_matmul": (X, random_weight(16, 16)),
    "round_to_nvfp4": (X, ONE),
    "token_mixing": (X[None], VECTOR, VECTOR),
}
PUBLIC = [name for name in kernels.__all__ if name.islower() and not name.endswith("_torch")]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_of_the_wrong_type_is_refused(name):
    function = getattr(kernels, name)
    signature = inspect.signature(function)
    valid = signature.bind(*VALID.get(name, (X,))).arguments
    for role, parameter in signature.parameters.items():
        odd = [[1.0] * 16, "1", np.ones(16, np.float32), {}, 1j]
        if parameter.default is not None and role not in ("causal", "chunked"):
            odd.append(None)
        for value in odd:
            with pytest.raises(NVFP4KitError, match=type(value).__name__[:4] + "|must be"):
                function(**valid | {role: value})


def test_numpy_scalars_count_as_numbers():
    x = torch.randn(3, 16)
    assert torch.equal(kernels.softmax(x, np.int64(0)), kernels.softmax(x, 0))
    assert torch.equal(kernels.rms_norm(x, eps=np.float32(0.5)), kernels.rms_norm(x, eps=0.5))


def test_batches_that_do_not_broadcast_and_odd_sizes_are_named():
    with pytest.raises(NVFP4KitError, match="cannot broadcast"):
        kernels.matmul(X.expand(2, -1, -1), X.expand(3, -1, -1))
    with pytest.raises(NVFP4KitError, match="size must be an integer"):
        kernels.TokenMixing("8")
