"""Turns a step's logits into tokens and log-probabilities, each row by its own request's settings.

A token depends only on its logits and on a draw that the seed fixes for its position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.errors import NVFP4KitError
from nvfp4kit.generation.graphs import Download, upload
from nvfp4kit.generation.requests import Request
from nvfp4kit.kernels.sampling import penalize, sample


class Row(NamedTuple):
    """What a row of logits is for. In the prompt, its token is known and is only scored."""

    request: Request
    position: int  # of the token that it predicts
    draft: Sequence[int] = ()  # the guesses that it takes for granted, after the request's tokens


def choose(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """int64 tokens on the device, with -1 for a row whose logits are not numbers."""
    settings = [row.request.settings for row in rows]
    if any(each.repetition_penalty != 1 for each in settings):
        seen = np.full((len(rows), max(row.position for row in rows)), -1)
        for history, (request, position, draft) in zip(seen, rows, strict=True):
            known = request.ids[:position]
            known.extend(draft)
            history[: len(known)] = known
        seen[seen >= logits.shape[1]] = -1  # A draft model may have fewer tokens.
        penalties = np.array([each.repetition_penalty for each in settings], np.float32)
        logits = penalize(logits, *upload(logits.device, seen, penalties))
    if not any(each.temperature for each in settings):
        return sample(logits)
    numbers = [(s.temperature, min(s.top_k or 0, 1 << 30), s.top_p, s.min_p) for s in settings]
    draws = np.array([row.request.draw(row.position) for row in rows])
    return sample(logits, *upload(logits.device, np.array(numbers, np.float32), draws))


def _kept_logits(logits: Tensor, rows: Sequence[Row]) -> dict[int, Tensor]:
    """Copies of the rows that requests keep. A view would keep all the step's other rows alive."""
    kept = [
        index
        for index, row in enumerate(rows)
        if row.request.settings.return_logits and row.position >= row.request.prompt_length
    ]
    if len(kept) == len(rows):
        return dict(enumerate(logits.clone()))
    return {index: logits[index].clone() for index in kept}


class Choice:
    """The tokens for some rows of logits. They stay on the device until `deliver` needs them."""

    def __init__(self, logits: Tensor, rows: Sequence[Row]) -> None:
        self.rows, self.tokens = rows, choose(logits, rows)
        settings = [row.request.settings for row in rows]
        self._logits = _kept_logits(logits, rows) if any(s.return_logits for s in settings) else {}
        results, most = [self.tokens], max(each.top_logprobs for each in settings)
        if most or any(each.logprobs or each.prompt_logprobs for each in settings):
            scores = kernels.log_softmax(logits.float())
            known = [r.ids[at] if at < r.prompt_length else -1 for r, at, _ in rows]
            (given,) = upload(logits.device, np.array(known))
            scored = given.where(given >= 0, self.tokens.clamp(min=0))
            results.append(scores.gather(1, scored[:, None])[:, 0])
            if most:  # `topk` would order ties differently in another batch.
                ranked = scores.sort(dim=1, descending=True, stable=True)
                results += (
                    ranked.indices[:, :most].contiguous(),
                    ranked.values[:, :most].contiguous(),
                )
        self._results = Download(results)

    def deliver(self) -> int:
        """Give each request its results. Those that follow a stop or a wrong guess are dropped.
        Returns the number of new tokens, with those that a stop has saved."""
        (tokens, *scores), done = self._results.lists(), 0
        for index, (request, position, draft) in enumerate(self.rows):
            if request.finished or (
                draft and request.ids[position - len(draft) :].tolist() != draft
            ):
                continue
            if tokens[index] < 0:
                raise NVFP4KitError(
                    f"the model's logits are NaN or infinite for prompt {request.index}. Its "
                    "weights may be damaged, or if it runs in float16, its activations may need "
                    "bfloat16 or float32."
                )
            settings, completion = request.settings, request.completion
            if position < request.prompt_length:
                completion.prompt_logprobs.append(scores[0][index])  # type: ignore[union-attr]
                continue
            if completion.logprobs is not None:
                completion.logprobs.append(scores[0][index])
            if completion.top_logprobs is not None:
                top = (values[index][: settings.top_logprobs] for values in scores[1:])
                completion.top_logprobs.append(dict(zip(*top, strict=True)))
            request.add(tokens[index], self._logits.get(index))
            done += 1 + request.finished * (request.end - len(request.ids))
        return done
