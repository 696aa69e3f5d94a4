"""Convert a model with llm-compressor's GPTQ and its best NVFP4 observer, in FP32.

usage: peer_gptq.py MODEL TEXT|ROWS.json NVFP4A16|NVFP4 OUTPUT

Run it with an interpreter that has llmcompressor. It calibrates on the text's first 64 rows of 512
tokens, or on the rows of token ids in a JSON file. It takes a GPU if it sees one.
"""

import json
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
    content = Path(text).read_text(encoding="utf-8")
    if text.endswith(".json"):
        rows = torch.tensor(json.loads(content))
    else:
        ids = tokenizer(content, verbose=False).input_ids
        rows = torch.tensor(ids[: ROWS * LENGTH]).view(ROWS, LENGTH)
    device, batch_size = ("cuda:0", 16) if torch.cuda.is_available() else ("cpu", 1)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.observer = "nvfp4_expanded_imatrix"
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)}),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=rows.shape[1],
        batch_size=batch_size,
        sequential_offload_device=device,
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
