"""Prefix caching for recurrent layers, which need their state as it was at the prefix's end.

A state takes as much memory as thousands of tokens' keys. So it is kept only at the last whole page
that two prompts of a call share, and for a later call at a prompt's last whole page.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from nvfp4kit.generation.pages import Pages, digests_of
from nvfp4kit.generation.requests import Request
from nvfp4kit.kernels.paged import PAGE

MOST_SNAPSHOTS = 8
FRESH = -1  # in place of a slot, for a sequence with no tokens yet


def worth_keeping(requests: Sequence[Request], for_later: bool) -> set[bytes]:
    """The digests of those prefixes."""
    chains = [digests_of(r.ids[: r.prompt_length - 1], b"") for r in requests if not r.images]
    users = Counter(digest for chain in chains for digest in chain)
    return {
        digest
        for chain in chains
        for digest, following in pairwise([*chain, b""])
        if users[digest] > max(users[following], 1) or (for_later and not following)
    }


class Snapshots:
    """The first `count` slots. A step may not read a slot that it writes for another sequence, so
    what a step does to them takes effect at the next."""

    def __init__(self, count: int, wanted: set[bytes]) -> None:
        self.count, self._wanted = count, wanted if count else set()
        self.slots = Pages(count, count, lambda _: None)
        self._coming: set[bytes] = set()  # from running requests
        self._after_step: list[Callable[[], None]] = []

    def settle(self) -> None:
        for change in self._after_step:
            change()
        self._after_step = []

    def start(
        self, digests: Sequence[bytes], shared: int
    ) -> tuple[int, int, dict[int, bytes]] | None:
        """For a request with these pages, of which it has `shared`: its first token, the slot of
        its state there, and where it is to leave snapshots. None if it should wait for one."""
        for done in range(min(shared, len(digests)), -1, -1):
            if slots := self.slots.share(digests[done - 1 : done]) if done else [FRESH]:
                break
        ends = {(i + 1) * PAGE: x for i, x in enumerate(digests) if i >= done and x in self._wanted}
        if self._coming.isdisjoint(ends.values()):
            self._coming.update(ends.values())
            return done * PAGE, slots[0], ends
        self.leave(slots[0], {})
        return None

    def take(self, digest: bytes) -> int | None:
        """A slot in which this step is to leave the state after that prefix, if one is free."""
        self._after_step.append(partial(self._coming.discard, digest))
        if not self.slots.available:
            return None
        self._after_step.append(partial(self.slots.publish, slot := self.slots.take(), digest))
        return slot

    def leave(self, slot: int, ends: dict[int, bytes]) -> None:
        """A request no longer needs that slot after this step, and will not reach those `ends`."""
        self._coming.difference_update(ends.values())
        if 0 <= slot < self.count:
            self._after_step.append(partial(self.slots.release, [slot]))
