"""Adjusts W4A4's calibrated input scales to the way that servers use them."""

from collections import defaultdict

from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.methods.layerwise import FALLBACK, UNREACHED
from nvfp4kit.models.layers import Group

# The largest tensor scale of the form 6 * 2^k at which an input of 1 does not saturate.
_MOST_FOR_IDENTITY = 1536


def served_input_scales(groups: list[Group], store: Store) -> Tensors:
    """Those that replace the ones in the store, by key."""
    served = Tensors()
    blocks = defaultdict[tuple[str, bool], list[Group]](list)
    for group in (group for group in groups if group.format.needs_input_scale):
        if expert := group.layers[0].expert:
            blocks[group.unit, expert.role == "down"].append(group)
        elif group.name.endswith(".kv_b_proj"):
            # vLLM gets MLA's weight back by applying this layer to an identity. A 1 is rounded
            # exactly if a sixth of the tensor scale is a power of two.
            for key, scale in _stored(group, store).items():
                served[key] = (0.75 * scale).clamp(max=_MOST_FOR_IDENTITY)
    # For FlashInfer's kernels vLLM gives all the experts of a block the smallest of their scales.
    # The guess for an expert that no text reached must not decide that.
    for block in blocks.values():
        reached = [x for x in block if not store.starting_with(x.name, FALLBACK + UNREACHED)]
        scales = (scale for x in reached or block for scale in _stored(x, store).values())
        keys = (f"{layer.name}.{x.format.input_scale}" for x in block for layer in x.layers)
        served |= dict.fromkeys(keys, min(scales, key=float))
    return served


def _stored(group: Group, store: Store) -> Tensors:
    return store.starting_with(group.name, f"{group.name}.{group.format.input_scale}")
