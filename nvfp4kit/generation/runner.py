"""Runs the scheduler's steps through a model's program, padded to a few sizes and replayed."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.generation.attention import PagedStep
from nvfp4kit.generation.cache import PagedCache
from nvfp4kit.generation.fusion.recurrent import StepStates
from nvfp4kit.generation.graphs import Replayed, Upload
from nvfp4kit.generation.pages import pages_for
from nvfp4kit.generation.prefill import Prefill
from nvfp4kit.generation.program import Program
from nvfp4kit.generation.scheduler import Piece
from nvfp4kit.generation.snapshots import FRESH
from nvfp4kit.kernels.paged import PAGE, Sequences
from nvfp4kit.kernels.scan import Runs
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

# Up to this many tokens, a step's Python takes about as long as its kernels, so it is replayed.
REPLAYED_TOKENS = {"cuda": 1024, "cpu": 32}
MOST_GRAPHS = 48
FEW_QUERIES = 8


class _Shape(NamedTuple):
    """All that a replay fixes."""

    tokens: int
    sequences: int
    rows: int  # of logits
    queries: int  # the most tokens of one sequence
    pages: int  # the most of one sequence


def _padded(count: int) -> int:
    """1, 2, 4, ... 32, 48, 64, then multiples of 32, and from 256 four sizes to each doubling."""
    whole = power_of_two(count)
    unit = whole if count <= 32 else 16 if count <= 64 else max(whole // 8, 32)
    return ceil_div(count, unit) * unit


class Runner:
    """A program with its cache and graphs."""

    def __init__(self, program: Program) -> None:
        self.program, self.device = program, program.device
        self.cache = PagedCache(program.layers, program.states, self.device)
        self._graphs: OrderedDict[_Shape, tuple[Upload, Replayed]] = OrderedDict()
        self._pool: Any = None
        self.longest = 0  # of the sequences of this call
        # The digests of the pages that a later call may reuse, and the weights that computed them.
        self.prefixes: dict[int, bytes] = {}
        self.snapshots: dict[int, bytes] = {}  # the same for slots, and void without those pages
        self.weights_version: int | None = None
        self.prefill: Prefill | None = None  # of the last images, and void without those pages

    def resize(self, pages: int, slots: int | None = None) -> None:
        """Graphs hold the cache's addresses, so they go."""
        if self._graphs and self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None
        if pages < self.cache.pages:
            self.prefixes = {}
        was_large = self.cache.nbytes > 1 << 30
        self.cache.resize(pages)
        if was_large:  # The allocator cannot reclaim the old pages in the middle of a capture.
            torch.cuda.empty_cache()
        if slots is not None:
            self.cache.make_slots(slots)

    def logits(self, pieces: Sequence[Piece], pending: Tensor | None) -> Tensor:
        """Of the rows that the pieces ask for, until the next call. `pending` holds the tokens of
        the pieces that are marked so, which come first."""
        shape, rows = self._shape(pieces), sum(piece.rows for piece in pieces)
        arrays = self._arrays(pieces, shape)
        if shape not in self._graphs:
            inputs, replayed = Upload(arrays, self.device), Replayed(self.device, self._pool)
            if shape.tokens <= REPLAYED_TOKENS[self.device.type]:
                self._graphs[shape] = inputs, replayed
                if len(self._graphs) > MOST_GRAPHS:
                    self._graphs.popitem(last=False)
        else:
            self._graphs.move_to_end(shape)
            inputs, replayed = self._graphs[shape]
        tensors = inputs.fill(arrays)
        if pending is not None:  # A row of NaN has the token -1, and is refused a step later.
            torch.clamp(pending, min=0, out=tensors[0][: len(pending)])
        return replayed(partial(self._step, shape, *tensors))[:rows]

    def _step(
        self, shape: _Shape, ids: Tensor, positions: Tensor, rows: Tensor, slots: Tensor,
        runs: Tensor, starts: Tensor, lengths: Tensor, table: Tensor,
    ) -> Tensor:  # fmt: skip
        cache = PagedStep(
            self.cache.layers, slots, Sequences(starts, lengths, table, shape.queries)
        )
        states = StepStates(self.cache.states, Runs(runs, shape.queries))
        return self.program(ids, positions, rows, cache, states)

    def _shape(self, pieces: Sequence[Piece]) -> _Shape:
        counts = [len(piece.ids) for piece in pieces]
        tokens, queries, rows = sum(counts), max(counts), max(sum(p.rows for p in pieces), 1)
        # A narrow table spares a small batch the merge of split-KV attention.
        longest = max(piece.start + len(piece.ids) for piece in pieces)
        pages = max(power_of_two(pages_for(longest if len(pieces) <= 16 else self.longest)), 4)
        if self.device.type == "cpu" or tokens > REPLAYED_TOKENS["cuda"]:
            return _Shape(tokens, len(pieces), rows, queries, pages)
        if queries == 1:
            tokens = _padded(tokens)
            return _Shape(tokens, tokens, tokens, 1, pages)
        tokens = _padded(max(tokens, FEW_QUERIES))
        if queries <= FEW_QUERIES:
            return _Shape(tokens, power_of_two(len(pieces)), tokens, FEW_QUERIES, pages)
        return _Shape(tokens, power_of_two(len(pieces)), _padded(rows), tokens, pages)

    def _arrays(self, pieces: Sequence[Piece], shape: _Shape) -> list[np.ndarray]:
        """The arguments of `_step`."""
        ids, positions, slots = np.zeros((3, shape.tokens), np.int64)
        rows = np.zeros(shape.rows, np.int64)
        starts, lengths = (np.zeros(shape.sequences + extra, np.int32) for extra in (1, 0))
        table = np.zeros((shape.sequences, shape.pages), np.int32)
        counts, wanted, total = [], list[int](), 0
        for index, piece in enumerate(pieces):
            pages = piece.owner.pages[: shape.pages]
            table[index, : len(pages)] = pages
            counts.append(len(piece.ids))
            total += counts[-1]
            wanted += range(total - piece.rows, total)
        live = len(pieces)
        starts[1 : live + 1], starts[live + 1 :] = np.cumsum(counts), total
        lengths[:live] = [piece.start + len(piece.ids) for piece in pieces]
        # The padding is a run too, which keeps no state, so that its activations are numbers.
        runs = np.zeros((shape.sequences + (shape.tokens != shape.sequences), 5), np.int64)
        if self.program.states:
            runs[:live, 0], runs[:live, 1] = starts[:live], starts[1 : live + 1]
            runs[:live, 2:] = [(p.known - p.start, p.source, p.target) for p in pieces]
            runs[:live, 2] += starts[:live]
            runs[live : live + 1] = total, shape.tokens, total, FRESH, 0
        sequence = np.repeat(np.arange(live), counts)
        ids[:total] = np.frombuffer(b"".join(piece.ids for piece in pieces), np.int64)
        places = positions[:total] = np.arange(total) + (lengths - starts[1:])[sequence]
        if any(offsets := [piece.owner.request.offset for piece in pieces]):
            # A draft model reads the placeholders of images too, which come before the offset.
            positions[:total] = np.maximum(places + np.array(offsets)[sequence], 0)
        slots[:total] = table[sequence, places // PAGE] * np.int64(PAGE) + places % PAGE
        slots[total:] = -1
        rows[: len(wanted)] = wanted
        return [ids, positions, rows, slots, runs, starts, lengths, table]
