"""Convert a model with llm-compressor's GPTQ and its best NVFP4 observer, on the CPU in FP32.

usage: peer_gptq.py MODEL TEXT NVFP4A16|NVFP4 OUTPUT

Run it with an interpreter that has llmcompressor. It calibrates on 64 rows of 512 tokens.
"""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, LENGTH = 64, 512

if __name__ == "__main__":
    source, text, preset, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(Path(text).read_text(encoding="utf-8"), verbose=False).input_ids
    rows = torch.tensor(ids[: ROWS * LENGTH]).view(ROWS, LENGTH)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.observer = "nvfp4_expanded_imatrix"
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)}),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=ROWS,
        max_seq_length=LENGTH,
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
