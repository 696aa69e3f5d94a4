"""Continuous batching (Orca, OSDI 2022): decides which tokens each step computes, and where in the
KV cache they go. Batch invariance keeps every one of its decisions out of the results."""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from nvfp4kit.generation.pages import Pages, digests_of, pages_for
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.snapshots import FRESH, Snapshots
from nvfp4kit.kernels.paged import PAGE


@dataclass(eq=False)
class Running:
    """A request that has a place in the batch."""

    request: Request
    slot: int  # for its recurrent state
    pages: list[int]
    digests: list[bytes]  # of the whole pages that it had when it was admitted
    computed: int  # tokens whose keys are in the cache, or will be once the queued steps have run
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after the last
    state: int = FRESH  # the slot that holds its recurrent state now: its own, or a snapshot
    ends: dict[int, bytes] = field(default_factory=dict)  # where it is to leave snapshots
    # A recurrent state cannot take back a wrong guess, so it takes in none. The next step computes
    # this many again, which turned out right.
    behind: int = 0


class Piece(NamedTuple):
    """A run of one request's tokens in a step."""

    owner: Running
    start: int
    ids: array
    rows: int  # its last this many tokens need logits
    pending: bool = False  # its only token is still on the device, so `ids` holds a stand-in
    drafted: int = 0  # its last this many tokens are guesses
    source: int = FRESH  # the slot of the recurrent state that it starts from
    target: int = 0  # and the one for that state at `known`

    @property
    def known(self) -> int:
        """The position after its last token that is no guess."""
        return self.start + len(self.ids) - self.drafted


class Limits(NamedTuple):
    requests: int  # running at once
    tokens: int  # in a step
    tight: bool  # whether the running requests may come to need more pages than there are


# Logits take much more memory than a token's other activations. Past this many rows in a step,
# each request gets only one more.
MOST_ROWS = 512


class Reader(Protocol):
    """Computes the start of a request with images, outside the steps."""

    def read(self, request: Request) -> int:
        """Returns how many of its tokens that covers. It may give the request its first token."""

    def write(self, pages: list[int], slot: int, start: int, stop: int) -> None:
        """Store what was read last."""


def turn(request: Request) -> tuple[int, bytes]:
    """Those that may run longest start first, or the call would end with a nearly empty batch.
    Those with the same images follow each other, so that these are read once."""
    return request.prompt_length - request.end, request.digest


class Scheduler:
    def __init__(
        self, requests: Iterable[Request], pages: Pages, limits: Limits,
        snapshots: Snapshots | None = None, images: Reader | None = None,
    ) -> None:  # fmt: skip
        """A model with recurrent layers has `snapshots`."""
        self._pages, self._limits, self._snapshots = pages, limits, snapshots
        self._images: Any = images
        self._waiting = deque(sorted(requests, key=turn))
        first = snapshots.count if snapshots else 0
        self._slots = list(range(first, first + limits.requests))[::-1]
        self._digests: dict[Request, list[bytes]] = {}  # of those that wait for pages
        self.running: list[Running] = []

    def step(self) -> list[Piece]:
        """The next step's pieces, single tokens first. No pieces means that no work is left."""
        self._retire()
        if self._snapshots:
            self._snapshots.settle()
        pieces, room, rows, preempted = [], self._limits.tokens, 0, False
        for owner in self.running:
            if room <= 0:
                break
            piece = self._piece(owner, room, rows)
            if not self._reserve(owner, piece.start + len(piece.ids)):
                preempted = True
                break
            pieces.append(self._commit(piece))
            room -= len(piece.ids)
            rows += piece.rows
        while room > 0 and not preempted and (new := self._admit()):
            pieces.append(self._commit(self._piece(new, room, rows)))
            room -= len(pieces[-1].ids)
            rows += pieces[-1].rows
        return sorted(pieces, key=lambda p: (not p.pending, len(p.ids) > 1))

    def accept(self, owner: Running, guesses: int) -> None:
        """So many of the guesses in its last piece were right."""
        owner.computed += guesses
        owner.request.wanted += guesses
        owner.behind = guesses if self._snapshots else 0

    def _retire(self) -> None:
        """A request whose last token is on its way needs no more steps, and so no pages."""
        for owner in self.running[:]:
            if owner.request.finished or owner.request.wanted == owner.request.end:
                self._remove(owner)

    def _remove(self, owner: Running) -> None:
        self.running.remove(owner)
        # Its own tokens may begin a later prompt, as in a chat.
        computed = owner.request.ids[: owner.computed]
        for page, digest in zip(
            owner.pages, digests_of(computed, owner.request.digest), strict=False
        ):
            self._pages.publish(page, digest)
        if self._snapshots:
            self._snapshots.leave(owner.state, owner.ends)
        self._pages.release(reversed(owner.pages))  # so that a prefix outlasts what follows it
        self._slots.append(owner.slot)

    def _piece(self, owner: Running, room: int, rows: int = 0) -> Piece:
        request, start = owner.request, owner.computed - owner.behind
        if start == len(request.ids):
            return Piece(owner, start, array("q", [0]), 1, pending=True)
        stop = min([start + room, request.wanted + max(MOST_ROWS - rows, 0), *owner.ends])
        ids = request.ids[start : max(stop, start + 1)]
        fit = room - len(ids) if start + len(ids) == len(request.ids) else 0
        draft, owner.draft = owner.draft[:fit], []
        ids.extend(draft)
        wanted = max(start + len(ids) + 1 - request.wanted, 0)
        return Piece(owner, start, ids, wanted, drafted=len(draft))

    def _commit(self, piece: Piece) -> Piece:
        owner, start = piece.owner, piece.start
        owner.computed, owner.behind = piece.known, 0
        owner.request.wanted += piece.rows - piece.drafted
        # A layer writes all of a step's keys before it reads any, so this step can share them too.
        for page in range(start // PAGE, min(owner.computed // PAGE, len(owner.digests))):
            self._pages.publish(owner.pages[page], owner.digests[page])
        if not self._snapshots:
            return piece
        self._snapshots.leave(source := owner.state, {})
        digest = owner.ends.pop(piece.known, None)
        kept = None if digest is None else self._snapshots.take(digest)
        owner.state = owner.slot if kept is None else kept
        return piece._replace(source=source, target=owner.state)

    def _reserve(self, owner: Running, tokens: int) -> bool:
        """Give it pages for that many tokens, preempting the newest requests if need be. They are
        computed again later. Returns False if it had to go itself."""
        while len(owner.pages) * PAGE < tokens:
            if self._pages.available:
                owner.pages.append(self._pages.take())
                continue
            self._remove(newest := self.running[-1])
            self._waiting.appendleft(newest.request)
            if newest is owner:
                return False
        return True

    def _admit(self) -> Running | None:
        read = 0
        while self._waiting and self._slots:
            request = self._waiting[0]
            read = self._images.read(request) if request.images and not request.finished else 0
            if not request.finished:
                break
            self._waiting.popleft()
        # A preempted request waits until its last token has reached the host.
        if not (self._waiting and self._slots) or self._waiting[0].wanted > len(
            self._waiting[0].ids
        ):
            return None
        if (digests := self._digests.pop(request, None)) is None:
            digests = digests_of(request.ids, request.digest)
        pages = self._pages.share(digests[: request.wanted // PAGE])
        missing = pages_for(len(request.ids)) - len(pages)
        # Half a page to spare for each running request keeps preemption rare.
        spare = len(self.running) // 2 if self._limits.tight else 0
        has_room = missing + spare <= self._pages.available
        if not (start := has_room and self._start(request, digests, len(pages), read)):
            self._pages.release(reversed(pages))
            self._digests[request] = digests
            return None
        shared = len(pages) * PAGE
        pages += [self._pages.take() for _ in range(missing)]
        owner = Running(self._waiting.popleft(), self._slots.pop(), pages, digests, 0)
        owner.computed, owner.state, owner.ends = start
        if read:
            self._images.write(pages, owner.slot, shared, read)
            for page, digest in zip(pages, digests[: read // PAGE], strict=False):
                self._pages.publish(page, digest)
        self.running.append(owner)
        return owner

    def _start(
        self, request: Request, digests: list[bytes], shared: int, read: int
    ) -> tuple[int, int, dict[int, bytes]] | None:
        """As `Snapshots.start`. A token that is computed though its page is shared, as a prompt's
        last one is, writes the same bits there."""
        if self._snapshots and read:
            return read, self._slots[-1], {}
        if self._snapshots:
            return self._snapshots.start(digests[: (request.wanted - 1) // PAGE], shared)
        return min(max(shared * PAGE, read), request.wanted - 1), FRESH, {}
