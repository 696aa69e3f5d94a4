"""An encoder-decoder's own greedy answers, for inputs that come with nothing for its decoder.

Its decoder may write another language than its encoder reads, or only labels, and then no given
text shows what it will see.
"""

from collections.abc import Callable

import torch
from transformers import GenerationConfig, PreTrainedModel

from nvfp4kit.calibration.batches import start_token
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.models.outputs import Batch, on_device
from nvfp4kit.models.source import position_limit

ANSWER_TOKENS = 32


def lacks_answer(model: PreTrainedModel, batch: Batch) -> bool:
    is_bare = "input_ids" in batch and not any(key.startswith("decoder_") for key in batch)
    return is_bare and model.config.is_encoder_decoder and model.can_generate()


@torch.no_grad()
def with_answers(
    model: OffloadedModel, batches: list[Batch], advance: Callable[[int], None]
) -> list[Batch]:
    config = model.model.config
    end = getattr(config, "eos_token_id", None)
    start = start_token(model.model)
    # The checkpoint's own settings may ask for beams, sampling or a least length.
    model.model.generation_config = GenerationConfig(
        max_length=min(ANSWER_TOKENS + 1, position_limit(config)), eos_token_id=end,
        decoder_start_token_id=start, pad_token_id=start,
    )  # fmt: skip
    ends = torch.tensor([] if end is None else end, device="cpu")
    answered = []
    for batch in batches:
        if lacks_answer(model.model, batch):
            with model.running(model.source_linear), model._failures_named():
                ids = model.model.generate(**on_device(batch, model.device, model.dtype)).cpu()
            is_end = torch.isin(ids, ends)
            is_end[:, 0] = False  # BART starts with the token that it ends with.
            mask = (is_end.cumsum(1) == 0).long()
            batch = batch | {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        answered.append(batch)
        advance(1)
    return answered
