"""Finished pieces of a long run, kept on disk so that the same command can take it up again."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor

from nvfp4kit.checkpoint.folder import read_json, write_json
from nvfp4kit.distributed import SINGLE_PROCESS, ProcessGroup
from nvfp4kit.errors import OutputError

Tensors = dict[str, Tensor]
FACTS = "facts.json"


class Store:
    """A piece is either whole or absent, wherever a run is killed."""

    def __init__(
        self, folder: Path, processes: ProcessGroup = SINGLE_PROCESS, durable: bool = True
    ) -> None:
        """Only `durable` pieces outlast a power cut."""
        self._folder = folder
        self._processes = processes
        self._durable = durable
        self._prefix = ""

    def open_for(self, facts: Mapping[str, Any], discard: bool, output: Path) -> None:
        """`facts` holds all that the pieces depend on, under names that an error can use."""
        stamp = self._folder / FACTS
        self._folder.mkdir(exist_ok=True)
        if pieces := list(self._folder.glob("*.safetensors")):
            before = read_json(stamp)
            changed = [name for name in facts if before.get(name) != facts[name]]
            if not changed:
                return
            if not discard:
                raise OutputError(
                    f"an unfinished run for {output} used another {' and '.join(changed)}. Repeat "
                    "that run to finish it, or pass --overwrite to start afresh."
                )
        for piece in pieces:
            piece.unlink()
        write_json(stamp, dict(facts))

    def within(self, prefix: str) -> "Store":
        """A store in the same folder, whose names are apart from this one's."""
        inner = copy.copy(self)
        inner._prefix += f"{prefix}/"
        return inner

    def scratch_file(self) -> IO[bytes]:
        """It has no name, so it goes when it is closed or the process ends."""
        return tempfile.TemporaryFile(dir=self._folder)

    def _path(self, name: str) -> Path:
        return self._folder / f"{quote(self._prefix + name, safe='')}.safetensors"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> Tensors:
        return load(self._path(name).read_bytes())

    def starting_with(self, name: str, prefix: str) -> Tensors:
        """Some tensors of a piece, without reading the rest."""
        with safe_open(self._path(name), "pt") as file:
            return {
                key: file.get_tensor(key) for key in file.offset_keys() if key.startswith(prefix)
            }

    def __setitem__(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Every process gives the same tensors, and the main one writes them."""
        # A barrier: a process that saw the piece too early would skip the collective work.
        self._processes.gather(None)
        with self._processes.together():
            if self._processes.is_main:
                held = {key: x.to("cpu", copy=True).contiguous() for key, x in tensors.items()}
                unfinished = self._path(name).with_suffix(".new")
                with unfinished.open("wb") as file:
                    file.write(save(held))
                    if self._durable:
                        file.flush()
                        os.fsync(file.fileno())
                unfinished.replace(self._path(name))

    def remember(self, name: str, make: Callable[[], Mapping[str, Tensor]]) -> Tensors:
        """The piece as it is on disk, made first if need be."""
        if name not in self:
            self[name] = make()
        return self[name]
