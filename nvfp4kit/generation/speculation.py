"""Speculative decoding (Leviathan et al., arXiv 2211.17192) that changes no token.

A step computes a request's next token and a few guesses at those after it. Each of its rows of
logits has the bits that a step of its own would give, and is sampled with the draw for its
position. So a guess is kept exactly when it is the token that would have come anyway.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from nvfp4kit.generation.runner import FEW_QUERIES, Runner
from nvfp4kit.generation.sampling import Row, choose
from nvfp4kit.generation.scheduler import Piece, Running
from nvfp4kit.generation.snapshots import FRESH

# Beyond this many tokens a step is bound by compute, and checking a guess costs what making the
# token would.
SPARE_TOKENS = {"cuda": 64, "cpu": 16}
CATCH_UP_TOKENS = 2048


@dataclass
class _Record:
    """How well guessing has gone for one request."""

    length: int = 2  # of the next draft
    pause: int = 2  # tokens to go without one, if that fails
    resumes: int = 0  # the length of the request at which the pause ends
    computed: int = 0  # tokens in the draft model's cache


class NGramDrafter:
    """Guesses that what followed the last few tokens before will follow them again."""

    def __init__(self, device: torch.device) -> None:
        self._spare = SPARE_TOKENS[device.type]
        self._records: WeakKeyDictionary[Running, _Record] = WeakKeyDictionary()

    def guess(self, owner: Running, length: int) -> list[int]:
        ids = owner.request.ids
        text = ids.tobytes()
        for size in (8, 4, 2):
            end = text.rfind(ids[-size:].tobytes(), 0, len(text) - ids.itemsize)
            if end >= 0 and end % ids.itemsize == 0:
                following = ids[end // ids.itemsize + size :][:length].tolist()
                return (following * length)[:length]  # A short period repeats.
        return []

    def drafts(self, running: Sequence[Running]) -> dict[Running, list[int]]:
        """For the requests that are decoding, and whose guesses have not just failed."""
        found, spare = {}, self._spare // max(len(running), 1) - 1
        for owner in running if spare > 0 else ():
            request, record = owner.request, self._records.setdefault(owner, _Record())
            known = len(request.ids)
            length = min(record.length, spare, request.end - request.wanted - 1)
            is_ready = not request.finished and record.resumes <= known <= owner.computed + 1
            if is_ready and length > 0 and (guess := self.guess(owner, length)):
                found[owner] = guess
        return found

    def complete(self, pieces: Sequence[Piece]) -> None:
        """Fill in guesses that had to wait until they had a place in the cache."""

    def judge(self, piece: Piece, accepted: int) -> None:
        record = self._records[piece.owner]
        record.computed = min(record.computed, piece.known + accepted)
        if accepted:
            record.length, record.pause = (
                min(max(2 * accepted, record.length - 1), FEW_QUERIES - 1),
                2,
            )
        elif record.length > 2:
            record.length //= 2
        else:
            record.resumes = len(piece.owner.request.ids) + record.pause
            record.pause *= 3


class ModelDrafter(NGramDrafter):
    """Lets a smaller model guess, with the same draws. Its cache has the same page numbers. Each
    request has two of its slots: for the state after the known tokens, and after the guesses."""

    def __init__(self, model: PreTrainedModel, runner: Runner, vocabulary: int) -> None:
        super().__init__(runner.device)
        self.runner = runner
        self._last_token = min(vocabulary, model.config.get_text_config().vocab_size) - 1

    def guess(self, owner: Running, length: int) -> list[int]:
        return [0] * length if owner.request.wanted + length < self.runner.program.reach else []

    def complete(self, pieces: Sequence[Piece]) -> None:
        drafted = sorted((piece for piece in pieces if piece.drafted), key=lambda p: -p.drafted)
        if not drafted:
            return
        step = [self._catch_up(piece) for piece in drafted]
        guesses: list[torch.Tensor] = []
        for ahead in range(1, drafted[0].drafted + 1):
            logits = self.runner.logits(step, guesses[-1][: len(step)] if guesses else None)
            rows = [Row(last.owner.request, last.known) for last in step]
            guesses.append(choose(logits, rows).clamp(0, self._last_token))
            step = [
                Piece(
                    last.owner,
                    last.known,
                    array("q", [0]),
                    1,
                    True,
                    0,
                    last.target,
                    last.target | 1,
                )
                for last, piece in zip(step, drafted, strict=False)
                if piece.drafted > ahead
            ]
        for ahead, tokens in enumerate(guesses):
            for piece, token in zip(drafted, tokens.tolist(), strict=False):
                piece.ids[ahead - piece.drafted] = token
                kept = 0 if self.runner.program.states else ahead
                self._records[piece.owner].computed = piece.known + kept

    def _catch_up(self, piece: Piece) -> Piece:
        """Read all but the last few of the tokens that the draft model has not seen."""
        owner, start = piece.owner, self._records[piece.owner].computed
        ids = array("q", (min(token, self._last_token) for token in owner.request.ids[start:]))
        own = 2 * owner.slot
        while True:
            rest = Piece(owner, start, ids, 1, source=own if start else FRESH, target=own)
            if len(ids) <= FEW_QUERIES:
                return rest
            count = min(len(ids) - 1, CATCH_UP_TOKENS)
            self.runner.logits([rest._replace(ids=ids[:count], rows=0)], None)
            start, ids = start + count, ids[count:]
