"""How many tokens the checkpoint's greedy answers share with the original's before they part.

Only the checkpoint generates. The original then reads each answer in one pass: up to the first
token that it would not have chosen, that answer is its own too.
"""

import math
from itertools import islice
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.arguments import StrPath
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.data.files import read_records
from nvfp4kit.data.requests import read_requests
from nvfp4kit.data.text import leading_bos
from nvfp4kit.errors import InputError
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.scores import SharedTokens
from nvfp4kit.evaluation.windows import Window
from nvfp4kit.generation.api import generate
from nvfp4kit.generation.engine import free_cache
from nvfp4kit.generation.text import encode
from nvfp4kit.kernels.sizes import ceil_div
from nvfp4kit.models.source import Source, position_limit
from nvfp4kit.reporting.progress import Progress, counter

PROMPT_TOKENS, ANSWER_TOKENS = 32, 64
MOST_ANSWERS = 4096
_PADDING = 32  # Rows of one length share a pass of the reference.


class Answers:
    """The prompts, which are pieces of the scored windows or the requests in a file."""

    def __init__(
        self, count: int | None, file: StrPath | None, windows: list[Window], model: Source,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:  # fmt: skip
        if count is not None and not 1 <= count <= MOST_ANSWERS:
            raise InputError(f"answers must be 1 to {MOST_ANSWERS:,}, not {count}")
        self._tokenizer, self._limit = tokenizer, position_limit(model.config)
        self._file = None if file is None else Path(file).name
        if file is None:
            self._prompts = self._pieces(windows, count or 1)
        else:
            self._prompts = self._requests(file, count, model.config.get_text_config().vocab_size)

    def _pieces(self, windows: list[Window], count: int) -> list[list[int]]:
        """Evenly spaced, and fewer if they would overlap."""
        start = leading_bos(self._tokenizer)
        ids = torch.cat([window.ids[-window.scored :] for window in windows]).tolist()
        length = min(PROMPT_TOKENS, self._limit // 2 - len(start), len(ids))
        count = min(count, len(ids) // length)
        places = (number * len(ids) // count for number in range(count))
        return [start + ids[at : at + length] for at in places]

    def _requests(self, file: StrPath, count: int | None, vocabulary: int) -> list[list[int]]:
        def no_images() -> NoReturn:
            raise InputError("only text can be scored")

        records = islice(read_records(file), count or MOST_ANSWERS)
        prompts = []
        for request in read_requests(records, str(file), Path(file).parent):
            chat = request.settings.get("chat", False)
            try:
                ids = encode(request.prompt, self._tokenizer, chat, vocabulary, no_images)[0]
                if len(ids) >= self._limit:
                    raise InputError(
                        f"{len(ids)} tokens leave no room in the model's {self._limit}"
                    )
            except InputError as error:
                raise InputError(f"{request.place}: {error}") from error
            prompts.append(ids.tolist())
        return prompts

    def write(self, model: PreTrainedModel, progress: Progress) -> list[list[int]]:
        found = generate(
            model, self._prompts, tokenizer=self._tokenizer, max_new_tokens=ANSWER_TOKENS,
            progress=progress,
        )  # fmt: skip
        free_cache(model)
        return [completion.tokens for completion in found]

    def compare(
        self, answers: list[list[int]], reference: Reference, store: Store, progress: Progress
    ) -> SharedTokens:
        """`store` is an empty one, for the reference's results."""
        rows = list(map(self._row, self._prompts, answers))
        order = sorted(range(len(rows)), key=lambda number: len(rows[number].ids))
        reference.run([rows[n] for n in order], store, counter(progress, "Answers", len(rows)))
        logits, shared = reference.logits_beside(nn.Identity()), [0] * len(rows)
        for key, number in enumerate(order):
            answer = answers[number]
            states = store[str(key)]["states"][1 : 1 + len(answer)]
            theirs = logits(states.to(reference.device)).argmax(-1).cpu()
            shared[number] = int((theirs == torch.tensor(answer)).cumprod(0).sum())
        return SharedTokens(
            prompts=self._file, most=ANSWER_TOKENS, mean=fmean(shared), median=median(shared),
            error=stdev(shared) / math.sqrt(len(shared)) if len(shared) > 1 else None,
            identical=fmean(n == len(answer) for n, answer in zip(shared, answers, strict=True)),
            each=shared,
        )  # fmt: skip

    def _row(self, prompt: list[int], answer: list[int]) -> Window:
        """The model is causal, so padding at the end changes nothing before it."""
        ids = prompt + answer
        length = min(ceil_div(len(ids), _PADDING) * _PADDING, self._limit)
        return Window(torch.tensor(ids + ids[-1:] * (length - len(ids))), length - len(prompt))
