"""Writes a plan's checkpoint tensor by tensor, so that memory follows a layer and not the model."""

from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import CARD, SOURCE_CARD, replace_text
from nvfp4kit.checkpoint.shards import Shards
from nvfp4kit.checkpoint.side_files import copy_side_files
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.conversion.card import model_card
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.conversion.report import Report
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.kernels.quantize import finite_largest
from nvfp4kit.models.layers import Group
from nvfp4kit.models.views import untied
from nvfp4kit.reporting.progress import Progress, counter, silent


def write_weights(
    plan: Plan, folder: Path, device: torch.device, store: Store | None = None,
    changed: Mapping[str, Tensor] = {}, processes: ProcessGroup = SINGLE_PROCESS,
    progress: Progress = silent,
) -> None:  # fmt: skip
    """Groups come from the store, or are rounded here. Tensors in `changed` replace any others.

    Each process writes its share, to places that follow from the plan alone.
    """
    with processes.together():
        writer = ShardWriter(folder, plan.entries, plan.layout, processes.is_main)
    advance = counter(progress, "Writing", sum(entry.nbytes for entry in plan.entries.values()))

    def write(key: str, tensor: Tensor) -> None:
        writer.append(key, tensor)
        advance(tensor.nbytes * processes.size)

    shards = plan.source.shards
    groups = plan.quantized[processes.rank :: processes.size]
    reads = _read_groups(shards, groups, device)
    if store and plan.recipe.is_layerwise:
        made = (store[group.name] for group in groups)
    else:
        made = (plan.recipe.quantizer(*read) for read in reads)
    # Buffers, such as masks, may hold infinities.
    buffers = {name for name, _ in plan.source.skeleton.named_buffers()}
    finite = {key for key, target in plan.source.match.targets.items() if target not in buffers}
    # After an error the garbage collector would join the readers, which can deadlock.
    with processes.together(), closing(reads):
        for tensors in made:
            for key, tensor in tensors.items():
                if key in plan.entries and key not in changed:
                    write(key, tensor)
        if processes.is_main:
            for key, tensor in changed.items():
                write(key, tensor)
        copied = [key for key in plan.dense if key not in changed]
        for key in copied[processes.rank :: processes.size]:
            for piece in shards.pieces(key):
                if key in finite and piece.dtype in FLOATS:
                    finite_largest(key, piece)
                write(key, piece)
    writer.check_complete(processes)


def _read_groups(
    shards: Shards, groups: list[Group], device: torch.device
) -> Generator[tuple[Group, list[Tensor]]]:
    """Reads ahead while a group is packed: by one group, or by several if the CPU is free."""

    def read(group: Group) -> tuple[Group, list[Tensor]]:
        return group, [layer.read(shards, device) for layer in group.layers]

    ahead = 1 if device.type == "cpu" else 4
    with ThreadPoolExecutor(ahead) as pool:
        pending = []
        for group in groups:
            pending.append(pool.submit(read, group))
            if len(pending) > ahead:
                yield pending.pop(0).result()
        while pending:
            yield pending.pop(0).result()


def write_metadata(plan: Plan, folder: Path, report: Report, text_digest: str | None) -> None:
    """The config, the model card, and the source's other files."""
    source = plan.source
    copy_side_files(source.folder, folder, SOURCE_CARD)
    replace_text(folder / CARD, model_card(folder, source, report))
    record = quant_config.make_record(
        plan.recipe.for_record(), source.hub_id, text_digest, source.commit
    )
    settings = untied(source.settings) if source.match.head in plan.layers else source.settings
    quant_config.write_config(folder, settings, replace(plan.scheme, record=record), plan.layout)
