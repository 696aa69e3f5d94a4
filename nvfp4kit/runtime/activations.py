"""`activations="int8"`: NVFP4 layers multiply on eight-bit tensor cores."""

from typing import Any

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.int8 import MAX_COLUMNS
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.linear import AWQLinear, NVFP4Linear


def use_int8(model: Any) -> None:
    """It takes the place of W4A4's rounding. A packed head stays as it is: its errors would go
    straight into the logits, and a prompt needs few of its rows."""
    head = model.get_output_embeddings()
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, NVFP4Linear | AWQLinear)
        and layer is not head
        and layer.in_features <= MAX_COLUMNS
    ]
    if not layers:
        raise InputError(
            f"INT8 activations are for NVFP4 layers, and {model.name_or_path} has none"
        )
    for layer in layers:
        layer.use_int8()
    join_siblings(model)
