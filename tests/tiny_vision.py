"""Random vision-language models of real families, saved with their families' processors."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

import tiny_models
from nvfp4kit.generation.images import load_processor

TOKENS = {
    "image_token": "<image>", "video_token": "<|video|>", "boi_token": "<boi>",
    "eoi_token": "<eoi>", "pad_token": "<pad>", "audio_token": "<audio>", "boa_token": "<boa>",
    "eoa_token": "<eoa>",
}  # fmt: skip
IMAGE, VIDEO, START, END, PAD = range(258, 263)
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "{% endfor %}<assistant>"
)
TEXT = tiny_models.SMALL | {
    "num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": 275, "bos_token_id": 256,
    "eos_token_id": 257, "pad_token_id": PAD, "max_position_embeddings": 2048,
}  # fmt: skip
TOWER = {"hidden_size": 48, "intermediate_size": 88, "patch_size": 8}
VIT = TOWER | {"num_attention_heads": 2, "num_hidden_layers": 2}
QWEN_TOWER = TOWER | {"num_heads": 2, "depth": 2, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
QWEN = "Qwen2VL", {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 1 << 14}}, {}
# The text's config, the tower's, the rest; the image processor, its settings, the processor's.
FAMILIES = {
    "qwen2_5_vl": (
        {"rope_parameters": MROPE},
        QWEN_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}, {}, *QWEN,
    ),
    "qwen3_vl": (
        {"rope_parameters": MROPE},
        QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}, {}, *QWEN,
    ),
    "qwen3_5": (
        {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0},
         "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
         "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
        QWEN_TOWER | {"num_position_embeddings": 25}, {}, *QWEN,
    ),
    "gemma3": (
        SLIDING, VIT | {"image_size": 48}, {"mm_tokens_per_image": 9},
        "Gemma3", {"size": {"height": 48, "width": 48}}, {"image_seq_length": 9},
    ),
    "gemma4": (
        {"sliding_window": 24, "layer_types": SLIDING["layer_types"] * 2, "num_hidden_layers": 4,
         "num_kv_shared_layers": 2, "global_head_dim": 32, "vocab_size_per_layer_input": 275,
         "hidden_size_per_layer_input": 16, "use_bidirectional_attention": "vision"},
        VIT | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256,
               "pooling_kernel_size": 2},
        {}, "Gemma4", {"patch_size": 8, "max_soft_tokens": 70, "pooling_kernel_size": 2}, {},
    ),
    "mistral3": (
        {"model_type": "mistral"},
        VIT | {"model_type": "pixtral", "image_size": 128, "head_dim": 24}, {},
        "Pixtral", {"patch_size": 16, "size": {"longest_edge": 128}}, {},
    ),
    "llava": (
        {"model_type": "llama"}, VIT | {"model_type": "clip_vision_model", "image_size": 40}, {},
        "CLIP", {"size": {"shortest_edge": 40}, "crop_size": 40},
        {"patch_size": 8, "num_additional_image_tokens": 1,
         "vision_feature_select_strategy": "default"},
    ),
    "kimi_k25": (
        {"model_type": "deepseek_v3", **tiny_models._FAMILIES["deepseek_v3"]},
        VIT | {"pos_emb_height": 5, "pos_emb_width": 5}, {"projection_hidden_size": 48},
        "Qwen2VL", QWEN[1] | {"temporal_patch_size": 1}, {},
    ),
}  # fmt: skip


def build(family):
    text, tower, rest = FAMILIES[family][:3]
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    config = transformers.AutoConfig.for_model(
        family, text_config=TEXT | text, vision_config=dict(tower), **ids | rest
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():  # Zeros and ones would hide mistakes.
        for parameter in model.parameters():
            parameter.copy_(torch.randn_like(parameter) / 9 + parameter * (parameter.ndim < 2))
    return model


def save(family, folder):
    build(family).save_pretrained(folder)
    kind, pixels, settings = FAMILIES[family][3:]
    core = tiny_models.byte_tokenizer().backend_tokenizer
    core.add_special_tokens(list(TOKENS.values()))
    named = {name: token for name, token in TOKENS.items() if name != "pad_token"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>",
        extra_special_tokens=named,
        chat_template=TEMPLATE.replace("IMAGE", "<boi>" if family == "gemma3" else "<image><eoi>"),
    ).save_pretrained(folder)  # fmt: skip
    getattr(transformers, f"{kind}ImageProcessorPil")(**pixels).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def packed(tmp_path_factory, family):
    """Its folder, made once. Do not change it."""
    root = tmp_path_factory.getbasetemp() / f"vision-{family}"
    if not (root / "packed").exists():
        tiny_models.convert(save(family, root / "source"), root / "packed")
    return root / "packed"


class StandIn:
    """For the families whose processors need torchvision, as Gemma 4's did in transformers 5.17."""

    def __init__(self, family, folder):
        kind, settings = FAMILIES[family][3:5]
        self.image_processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.chat_template = self.tokenizer.chat_template

    def apply_chat_template(self, turns, **_):
        text = self.tokenizer.apply_chat_template(turns, tokenize=False)
        images = [part["image"] for turn in turns for part in turn["content"] if "image" in part]
        inputs = dict(self.image_processor(images, return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].view(-1, 3, 8, 8)
            counts = inputs["image_grid_thw"].prod(1) // 4
        elif "image_sizes" in inputs:
            counts = (inputs["image_sizes"] // 16).prod(1)
        else:
            counts = torch.as_tensor(inputs.pop("num_soft_tokens_per_image"))
        text = text.replace("<image>", "{}").format(*("<image>" * n for n in counts.tolist()))
        inputs |= self.tokenizer(text, return_tensors="pt")
        if "image_position_ids" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
        return inputs


def processor(family, folder):
    if family in ("mistral3", "kimi_k25", "gemma4"):
        return StandIn(family, folder)
    return load_processor(folder, transformers.AutoConfig.from_pretrained(folder))


def picture(seed, width=64, height=48):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def chat(*parts):
    """A user's turn, of strings and of images in any form."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else
        part if isinstance(part, dict) else {"type": "image", "image": part}
        for part in parts
    ]  # fmt: skip
    return [{"role": "user", "content": content}]


def inputs_of(model, processor, prompt):
    if not any("image" in part for part in prompt[0]["content"]):
        inputs = processor.tokenizer.apply_chat_template(prompt, return_tensors="pt")
    else:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(prompt, add_generation_prompt=True, **options)
    floats = {name: x.to(model.dtype) for name, x in inputs.items() if x.is_floating_point()}
    return {name: x.to(model.device) for name, x in (dict(inputs) | floats).items()}


def by_token(name):
    return name in ("input_ids", "attention_mask") or "token_type" in name
