"""Writes a checkpoint of a named shape with random weights, without ever holding the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.quant_config import write_config
from nvfp4kit.checkpoint.shards import CPU, Entry, Shards
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.conversion.write import write_weights
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import dense_view
from nvfp4kit.recipe.schema import Recipe


class _Random(Shards):
    def __init__(self, model: Any, device: torch.device) -> None:
        self.files, self._device = [], device
        saved = model.state_dict().keys()
        tensors = (*model.named_parameters(), *model.named_buffers())
        self.entries = {k: Entry(torch.bfloat16, tuple(x.shape)) for k, x in tensors if k in saved}

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        dtype, shape = self.entries[key]
        made = torch.empty(shape[index is not None :], dtype=dtype, device=self._device)
        return made.normal_(len(shape) == 1, 0.02).to(device)


def write_random(config: Any, folder: Path, device: torch.device, packed: bool) -> None:
    """In BF16, or `packed` as the recipe fast would write it."""
    config.save_pretrained(folder)
    settings = read_json(folder / "config.json") | {"dtype": "bfloat16"}
    source = Source(config.model_type, None, folder, settings, Shards())
    source = dense_view(replace(source, shards=_Random(source.skeleton, device)))
    plan = make_plan(source, Recipe())
    write_config(folder, settings, plan.scheme if packed else None)
    if packed:
        write_weights(plan, folder, device)
        return
    writer = ShardWriter(folder, source.shards.entries)
    for key in source.shards.entries:
        writer.append(key, source.shards.read(key))
