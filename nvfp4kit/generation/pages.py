"""Hands out the pages of a cache, and finds those of a prefix that has been computed before."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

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


def digests_of(ids: array, images: bytes) -> list[bytes]:
    """Of each whole page, with all before it and the digest of the request's images."""
    digests, prefix = [], hashlib.sha256(hashlib.sha256(images).digest())
    for start in range(0, len(ids) - PAGE + 1, PAGE):
        prefix.update(ids[start : start + PAGE])
        digests.append(prefix.digest())
    return digests
