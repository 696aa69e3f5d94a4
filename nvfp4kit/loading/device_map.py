"""Spreads a loaded model over several devices, through accelerate."""

from collections.abc import Mapping
from typing import Any

from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import check_device_map, get_balanced_memory
from transformers import PreTrainedModel

from nvfp4kit.errors import InputError, first_line
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.models.layers import tied_partners
from nvfp4kit.runtime.fusion import join_siblings

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"


def spread(model: PreTrainedModel, device_map: Any, max_memory: Any) -> PreTrainedModel:
    """A part that is placed on the CPU runs there, and is not copied to a GPU for each call."""
    if device_map in _STRATEGIES:
        options = {
            "max_memory": max_memory and dict(max_memory),
            "no_split_module_classes": list(model._no_split_modules or ()),
        }
        if device_map != "sequential":
            options["max_memory"] = get_balanced_memory(
                model, low_zero=device_map == "balanced_low_0", **options
            )
        device_map = infer_auto_device_map(model, **options)
    wishes = device_map if isinstance(device_map, Mapping) else {"": device_map}
    if "disk" in wishes.values():
        raise InputError(
            "the device_map leaves weights on disk, and a packed model must be in memory"
        )
    places = {name: choose_device(device) for name, device in wishes.items()}
    found = {name: "cpu" if d.type == "cpu" else d.index for name, d in places.items()}
    try:
        check_device_map(model, found)
    except ValueError as error:
        raise InputError(first_line(error)[:300]) from error
    # Whole modules move at once, and keep their scales' types. One with a tied weight is left to
    # accelerate, which knows how to give that weight to two devices.
    modules = dict(model.named_modules())
    tied = tied_partners(model) if len(set(places.values())) > 1 else {}
    for name, device in places.items():
        prefix = f"{name}.".lstrip(".")
        if name in modules and not any(key.startswith(prefix) for key in tied):
            modules[name].to(device)
    join_siblings(model)
    return dispatch_model(model, found, "cpu", skip_keys=model._skip_keys_device_placement)
