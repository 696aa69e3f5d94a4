"""Compares the weights that vLLM loads from packed checkpoints with those from their source.

usage: vllm_values.py TOOLS < JOBS

TOOLS is the folder of vllm_load_check.py. JOBS is JSON: a list of lists of folders, each with the
source first. It prints a line of JSON for each folder: its path, and its fault or null.
This runs in vLLM's own environment, and decodes as vLLM's kernels would, without nvfp4kit.
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from pkgutil import resolve_name
from unittest import mock

import torch

# Of a row. Rounding to NVFP4 costs about 0.09, and a scale that is off by a factor of 2 costs 0.5.
MOST_ERROR = 0.25
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decoded(module, stem):
    """The matrix or the stack of experts that the parameters starting with `stem` stand for."""
    held = dict(module.named_parameters(recurse=False))
    codes = held.get(f"{stem}_packed", held.get(stem))
    if f"{stem}_scale" not in held:
        return codes
    scales = held[f"{stem}_scale"].float()
    if codes.dtype == torch.float8_e4m3fn:
        if scales.numel() == len(widths := getattr(module, "logical_widths", ())):
            scales = scales.repeat_interleave(torch.tensor(widths))
        return codes.float() * scales.view(*codes.shape[:-1], 1)
    divides = f"{stem}_global_scale" in held
    shared = held[f"{stem}_global_scale" if divides else f"{stem}_scale_2"]
    # A fused layer takes its largest tensor scale, and an expert takes its gate's.
    shared = shared.max() if codes.ndim == 2 else shared.view(len(codes), -1, 1)[:, :1]
    values = GRID[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()]
    return values * (scales / shared if divides else scales * shared).repeat_interleave(16, -1)


def compare(model, source, unused):
    for name, wanted in source.named_parameters():
        path, _, stem = name.rpartition(".")
        found = decoded(model.get_submodule(path), stem)
        if found is None or found.shape != wanted.shape:
            raise ValueError(f"{name} is missing or has another shape")
        if found.to(wanted.dtype).allclose(wanted, 0, 0, equal_nan=True):
            continue
        errors = (found.float() - wanted.float()).norm(dim=-1)
        if wanted.ndim < 2 or not (errors <= MOST_ERROR * wanted.float().norm(dim=-1)).all():
            raise ValueError(f"{name} has other values")
    for name, scale in model.named_parameters():
        if name.endswith(("input_scale", "input_global_scale")) and name not in unused:
            if not (scale.isfinite() & (scale > 0)).all():
                raise ValueError(f"{name} was not loaded")
            # FlashInfer gives all the experts of a block one input scale.
            if scale.min() != scale.max():
                raise ValueError(f"{name} differs within the layer")


def check(tool, folders):
    source = None
    with tempfile.TemporaryDirectory() as scratch:
        for folder in folders:
            fault = None
            try:
                model, _ = tool.load(folder, scratch)
                tool.audit(model)
                compare(model, source := source or model, set(tool.unused_input_scales(model)))
            except Exception as error:
                traceback.print_exc()
                fault = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            print(json.dumps([folder, fault]), flush=True)
            if source is None:
                return


def mock_more(stack):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    choose = current_platform.get_attn_backend_cls

    def any_backend(backend, attn_selector_config, **rest):
        plain = attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto")
        path = choose(backend, plain, **rest)
        resolve_name(path).get_impl_cls().is_sparse = attn_selector_config.use_sparse
        return path

    for owner, name, stand_in in [
        # vLLM would start a new interpreter to look at each model's class.
        (registry, "_run_in_subprocess", lambda look: look()),
        # Some models load weights without reporting them, and the values tell more.
        (DefaultModelLoader, "track_weights_loading", mock.Mock()),
        (type(current_platform), "get_attn_backend_cls", staticmethod(any_backend)),
        (torch.cuda, "Event", mock.Mock()),
    ]:
        stack.enter_context(mock.patch.object(owner, name, stand_in))


def main(tools):
    sys.path.append(tools)
    import vllm_load_check as tool

    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(tool.ENVIRONMENT, VLLM_CACHE_ROOT=cache, VLLM_LOGGING_LEVEL="ERROR")
        tool.mock_kernels(stack)
        mock_more(stack)
        # This fills `torch.empty` with NaN, so that whatever is not loaded shows.
        torch.use_deterministic_algorithms(True)
        for folders in json.load(sys.stdin):
            if not (child := os.fork()):  # vLLM is imported once, and keeps state for a model.
                check(tool, folders)
                os._exit(0)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1])
