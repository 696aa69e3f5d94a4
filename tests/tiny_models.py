"""Random models of real families, saved as users have them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import nvfp4kit

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
# Tiny widths hide the faults that invariance tests look for.
WIDE = {"hidden_size": 1024, "intermediate_size": 2832, "num_attention_heads": 8, "head_dim": 128}
_FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 12},
    "gemma": {},
    "gemma2": {"sliding_window": 12},
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "mixtral": {"num_local_experts": 4},
}
FAMILIES = list(_FAMILIES)
_FAMILIES["phi3"] = {"pad_token_id": 0}
_FAMILIES["deepseek_v3"] = {
    "num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2,
    "topk_group": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "kv_lora_rank": 32,
    "q_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
}  # fmt: skip
_FAMILIES["deepseek_v32"] = _FAMILIES["deepseek_v3"] | {
    "index_topk": 12, "index_n_heads": 2, "index_head_dim": 32,
}  # fmt: skip
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def byte_tokenizer(adds_bos=False):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def build(family="llama", sizes=SMALL, dtype=torch.float32, **changes):
    settings = {"num_hidden_layers": 2, "vocab_size": 275, "max_position_embeddings": 2048}
    settings |= {"bos_token_id": 256, "eos_token_id": 257, "initializer_range": 0.05}
    if family == "gpt2":
        settings |= {name: sizes[name] for name in ("hidden_size", "num_attention_heads")}
    else:
        settings |= sizes | {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, **settings | _FAMILIES.get(family, {}) | changes
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # Norms start at exactly 1 and biases at 0, which would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 10
    return model


def save(model, folder, shard_size="1GB", adds_bos=False):
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer(adds_bos).save_pretrained(folder)
    return folder


def convert(source, output, **options):
    defaults = {"recipe": "fast", "evaluate": False, "device": "cpu"}
    nvfp4kit.quantize(source, output, **defaults | options)
    return output


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def set_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_tensors(folder):

    return {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}


def edit_tensors(folder, change):
    """Call `change` on the tensors of an unsharded checkpoint, and save what it leaves."""

    tensors = {key: tensor.clone() for key, tensor in stored_tensors(folder).items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def decoded_twin(source, packed, scratch):
    """Plain transformers, holding the weights that compressed-tensors reads from `packed`."""
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")

    config, tensors = transformers.AutoConfig.from_pretrained(source), stored_tensors(packed)
    for name in [k.removesuffix("_packed") for k in tensors if k.endswith("_packed")]:
        tensors.pop(name.replace(".weight", ".input_global_scale"), None)
        codes, scales = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_scale").float()
        values = helpers.unpack_fp4_from_uint8(codes, len(codes), codes.shape[1] * 2, torch.float32)
        weight = values * (scales / tensors.pop(f"{name}_global_scale")).repeat_interleave(16, 1)
        tensors[name] = weight.T.contiguous() if config.model_type == "gpt2" else weight
    for name in [k.removesuffix("_scale") for k in tensors if k.endswith(".weight_scale")]:
        weight = tensors[name].float() * tensors.pop(f"{name}_scale")
        tensors[name] = weight.T.contiguous() if config.model_type == "gpt2" else weight
    config.tie_word_embeddings &= "lm_head.weight" not in tensors
    config.save_pretrained(scratch)
    save_file(tensors, scratch / "model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(
        scratch, dtype=torch.float32, attn_implementation="eager"
    )
