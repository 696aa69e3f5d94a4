"""Continuous batching (Orca, OSDI 2022): decides which tokens each step computes, and where in the
KV cache they go. Batch invariance keeps every one of its decisions out of the results."""

import hashlib
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nvfp4kit.generation.requests import Request
from nvfp4kit.kernels.paged import PAGE
from nvfp4kit.kernels.sizes import ceil_div


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE)


class Pages:
    """Counts the users of each page. A whole page can be found by the digest of all the
    tokens up to its end, until it is needed for something else."""

    def __init__(self, count: int, most: int, grow: Callable[[int], None]) -> None:
        self._most, self._grow = most, grow
        self._users = [0] * count
        self._free = OrderedDict.fromkeys(range(count))
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def prefixes(self) -> dict[int, bytes]:
        """The digests of the free pages that have one, in the order in which they would go."""
        return {page: self._digests[page] for page in self._free if page in self._digests}

    def adopt(self, prefixes: Mapping[int, bytes]) -> None:
        """Take over those of an earlier call, whose cache this is."""
        for page, digest in prefixes.items():
            self.publish(page, digest)
            self._free.move_to_end(page)

    @property
    def available(self) -> int:
        return len(self._free) + self._most - len(self._users)

    def take(self) -> int:
        if not self._free:
            count = len(self._users)
            grown = min(count + count // 2 + 1, self._most)
            self._grow(grown)
            self._users += [0] * (grown - count)
            self._free.update(dict.fromkeys(range(count, grown)))
        page, _ = self._free.popitem(last=False)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self._users[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def share(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is at hand."""
        pages = []
        for digest in digests:
            if (page := self._by_digest.get(digest)) is None:
                break
            self._free.pop(page, None)
            self._users[page] += 1
            pages.append(page)
        return pages


@dataclass(eq=False)
class Running:
    """A request that has a place in the batch."""

    request: Request
    slot: int  # of its recurrent state
    pages: list[int]
    digests: list[bytes]  # of the whole pages that it had when it was admitted
    computed: int  # tokens whose keys are in the cache, or will be once the queued steps have run
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after the last


class Piece(NamedTuple):
    """A run of one request's tokens in a step."""

    owner: Running
    start: int
    ids: array
    rows: int  # its last this many tokens need logits
    pending: bool = False  # its only token is still on the device, so `ids` holds a stand-in
    drafted: int = 0  # its last this many tokens are guesses


class Limits(NamedTuple):
    requests: int  # running at once
    tokens: int  # in a step
    # A recurrent state cannot be shared, and its bits depend on how the prompt is cut. So a prompt
    # is read whole, in a step of its own, and every later token alone.
    recurrent: bool
    tight: bool  # whether the running requests may come to need more pages than there are


# Logits take much more memory than a token's other activations.
MOST_ROWS = 512


class Scheduler:
    def __init__(self, requests: Iterable[Request], pages: Pages, limits: Limits) -> None:
        self._pages, self._limits = pages, limits
        # Those that may run longest start first, or the call would end with a nearly empty batch.
        self._waiting = deque(sorted(requests, key=lambda r: r.prompt_length - r.end))
        self._slots = list(range(limits.requests))[::-1]
        self._digests: dict[Request, list[bytes]] = {}  # of those that wait for pages
        self.running: list[Running] = []

    def step(self) -> list[Piece]:
        """The next step's pieces, single tokens first. No pieces means that no work is left."""
        self._retire()
        if self._limits.recurrent and (admitted := self._admit()):
            return [self._commit(self._piece(admitted, admitted.request.prompt_length))]
        pieces, room, rows, preempted = [], self._limits.tokens, 0, False
        for owner in self.running:
            if room <= 0:
                break
            piece = self._piece(owner, 1 if self._limits.recurrent else room, rows)
            if not self._reserve(owner, piece.start + len(piece.ids)):
                preempted = True
                break
            pieces.append(self._commit(piece))
            room -= len(piece.ids)
            rows += piece.rows
        while room > 0 and not (preempted or self._limits.recurrent) and (new := self._admit()):
            pieces.append(self._commit(self._piece(new, room, rows)))
            room -= len(pieces[-1].ids)
            rows += pieces[-1].rows
        # A recurrent model gives logits for every token, so those that are wanted must come first.
        return sorted(pieces, key=lambda p: (not p.pending, len(p.ids) > 1, not p.rows))

    def _retire(self) -> None:
        """A request whose last token is on its way needs no more steps, and so no pages."""
        for owner in self.running[:]:
            if owner.request.finished or owner.request.wanted == owner.request.end:
                self._remove(owner)

    def _remove(self, owner: Running) -> None:
        self.running.remove(owner)
        if not self._limits.recurrent:  # Its own tokens may begin a later prompt, as in a chat.
            computed = owner.request.ids[: owner.computed]
            for page, digest in zip(owner.pages, _digests(computed), strict=False):
                self._pages.publish(page, digest)
        self._pages.release(reversed(owner.pages))  # so that a prefix outlasts what follows it
        self._slots.append(owner.slot)

    def _piece(self, owner: Running, room: int, rows: int = 0) -> Piece:
        request, start = owner.request, owner.computed
        if start == len(request.ids):
            return Piece(owner, start, array("q", [0]), 1, pending=True)
        most = room if self._limits.recurrent else request.wanted - start + MOST_ROWS - rows
        ids = request.ids[start : start + max(min(room, most), 1)]
        draft, owner.draft = owner.draft[: room - len(ids)], []
        ids.extend(draft)
        wanted = max(start + len(ids) + 1 - request.wanted, 0)
        return Piece(owner, start, ids, wanted, drafted=len(draft))

    def _commit(self, piece: Piece) -> Piece:
        owner, start = piece.owner, piece.start
        owner.computed = start + len(piece.ids) - piece.drafted
        owner.request.wanted += piece.rows - piece.drafted
        # A layer writes all of a step's keys before it reads any, so this step can share them too.
        for page in range(start // PAGE, min(owner.computed // PAGE, len(owner.digests))):
            self._pages.publish(owner.pages[page], owner.digests[page])
        return piece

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
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        # A preempted request waits until its last token has reached the host.
        if not (self._waiting and self._slots) or self._waiting[0].wanted > len(
            self._waiting[0].ids
        ):
            return None
        request = self._waiting[0]
        if (digests := self._digests.pop(request, None)) is None:
            digests = [] if self._limits.recurrent else _digests(request.ids)
        pages = self._pages.share(digests[: request.wanted // PAGE])
        computed, missing = len(pages) * PAGE, pages_for(len(request.ids)) - len(pages)
        # Half a page to spare for each running request keeps preemption rare.
        if missing + (len(self.running) // 2 if self._limits.tight else 0) > self._pages.available:
            self._pages.release(reversed(pages))
            self._digests[request] = digests
            return None
        pages += [self._pages.take() for _ in range(missing)]
        # A prompt's last token is computed even if its page is shared, and writes the same bits.
        computed = min(computed, request.wanted - 1)
        self.running.append(
            Running(self._waiting.popleft(), self._slots.pop(), pages, digests, computed)
        )
        return self.running[-1]


def _digests(ids: array) -> list[bytes]:
    digests, prefix = [], hashlib.sha256()
    for start in range(0, len(ids) - PAGE + 1, PAGE):
        prefix.update(ids[start : start + PAGE])
        digests.append(prefix.digest())
    return digests
