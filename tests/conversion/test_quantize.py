import threading

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError
from support import needs_gpu
from tiny_models import (
    SMALL,
    build,
    contents,
    convert,
    decoded_twin,
    edit_tensors,
    quantization,
    save,
    set_config,
    stored_tensors,
)


def test_only_block_linears_are_packed_and_the_rest_keeps_its_bits(tmp_path, dtype):
    source = save(build(dtype=dtype), tmp_path / "source")
    before, after = stored_tensors(source), stored_tensors(convert(source, tmp_path / "out"))
    for key, tensor in before.items():
        if "_proj" in key:
            assert after.pop(f"{key}_packed").shape == (len(tensor), tensor.shape[1] // 2)
            assert (
                0x08
                <= after[f"{key}_scale"].view(torch.uint8).min()
                <= after.pop(f"{key}_scale").view(torch.uint8).max()
                <= 0x7E
            )
            assert after.pop(f"{key}_global_scale").shape == (1,)
        else:
            assert after[key].dtype == dtype and torch.equal(after.pop(key), tensor)
    assert not after
    assert quantization(tmp_path / "out")["ignore"] == ["lm_head"]


def test_siblings_share_a_tensor_scale_even_across_shards(tmp_path):
    model = build()
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight *= 50
    tensors = stored_tensors(convert(save(model, tmp_path / "source", "20KB"), tmp_path / "out"))
    scales = [
        tensors[f"model.layers.0.self_attn.{n}_proj.weight_global_scale"].item() for n in "qkvo"
    ]
    assert scales[0] == scales[1] == scales[2] < scales[3]


def test_the_same_weights_give_the_same_bytes_however_they_were_sharded(tmp_path):
    outputs = [
        convert(save(build(), tmp_path / size, size), tmp_path / f"{size}-out")
        for size in ("20KB", "1GB")
    ]
    assert contents(outputs[0]) == contents(outputs[1])
    assert str(tmp_path).encode() not in b"".join(contents(outputs[0]).values())


@needs_gpu
def test_the_gpu_writes_the_bytes_that_the_cpu_does(checkpoints, tmp_path):
    for family in ("llama", "gpt2"):
        source, packed = checkpoints(family)
        assert contents(convert(source, tmp_path / family, device="cuda")) == contents(packed)


def test_a_sharded_output_loads(source, packed, tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4kit.checkpoint.writer.SHARD_BYTES", 10_000)
    output, ids = convert(source, tmp_path / "out"), torch.arange(9)[None]
    assert len(list(output.glob("*.safetensors"))) > 2
    assert torch.equal(*(nvfp4kit.load(path, "cpu")(ids).logits for path in (output, packed)))


def test_plain_transformers_reads_the_output(source, packed, tmp_path):
    twin, ids = decoded_twin(source, packed, tmp_path / "twin").bfloat16(), torch.arange(9)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.bfloat16, attn_implementation="eager"
    )
    torch.testing.assert_close(theirs(ids).logits, twin(ids).logits, atol=0.02, rtol=0)


def test_side_files_are_copied_but_not_secrets_or_other_weights(source, tmp_path):
    for name in (
        "LICENSE",
        ".env",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "hf_quant_config.json",
    ):
        (source / name).write_text("x")
    names = set(contents(convert(source, tmp_path / "out")))
    assert names == {
        ".nvfp4kit.json",
        "LICENSE",
        "README.md",
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_the_report_accounts_for_every_byte(tmp_path):
    source = save(build(dtype=torch.bfloat16, intermediate_size=88), tmp_path / "source")
    edit_tensors(source, lambda t: t.update({"mtp.head.weight": torch.ones(4, 16).bfloat16()}))
    report = nvfp4kit.quantize(
        source, tmp_path / "out", recipe="fast", evaluate=False, device="cpu"
    )
    before, after = (
        sum(t.nbytes for t in stored_tensors(f).values()) for f in (source, tmp_path / "out")
    )
    assert report.whole_model.model_dump() == {
        "fp32_bytes": 2 * before,
        "source_bytes": before,
        "packed_bytes": after,
    }
    assert (
        report.quantized_layers.packed_bytes + sum(kept.bytes for kept in report.left_dense)
        == after
    )
    assert {kept.reason: len(kept.tensors) for kept in report.left_dense} == {
        "embedding": 1, "output head": 1, "norm": 5, "88 inputs, which 16 does not divide": 2,
        "not used by transformers": 1,
    }  # fmt: skip
    assert {"mtp.head", "model.layers.1.mlp.down_proj"} < set(
        quantization(tmp_path / "out")["ignore"]
    )


def test_routers_and_a_tied_head_stay_dense(tmp_path):
    source = save(build("qwen3_moe", tie_word_embeddings=True), tmp_path / "source")
    output = convert(source, tmp_path / "out")
    assert quantization(output)["ignore"] == [
        "model.layers.0.mlp.gate",
        "model.layers.1.mlp.gate",
        "lm_head",
    ]
    assert "model.layers.1.mlp.experts.3.down_proj.weight_packed" in stored_tensors(output)


def test_a_dry_run_writes_nothing(source, tmp_path):
    report = nvfp4kit.quantize(source, tmp_path / "deep" / "out", dry_run=True)
    assert report.packed_layers == 14 and not report.written
    assert list(tmp_path.iterdir()) == [source]


def test_a_model_that_cannot_be_scored_is_still_converted(tmp_path):
    build().save_pretrained(tmp_path / "source")
    report = nvfp4kit.quantize(tmp_path / "source", tmp_path / "out", recipe="fast", device="cpu")
    assert report.written and report.scores is None
    assert "no tokenizer" in report.not_scored


def test_overwrite_replaces_an_earlier_output(source, packed):
    earlier = contents(packed)
    convert(source, packed, recipe="rtn", overwrite=True)
    assert contents(packed)["model.safetensors"] != earlier["model.safetensors"]
    assert quantization(packed)["nvfp4kit"]["recipe"] == {"method": "rtn"}


def configure(**changes):
    return lambda folder: set_config(folder, **changes)


def spoil(key, value):
    return lambda folder: edit_tensors(
        folder, lambda tensors: tensors[key].view(-1)[3:4].fill_(value)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            spoil("model.layers.1.mlp.up_proj.weight", torch.nan),
            "layers.1.mlp.up_proj.weight holds NaN",
        ),
        (spoil("model.norm.weight", torch.inf), "model.norm.weight holds NaN or infinite"),
        (
            lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")),
            "model.norm.weight, but no shard",
        ),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "damaged"),
        (configure(intermediate_size=SMALL["hidden_size"]), "config.json implies"),
        (configure(hidden_size="wide"), "invalid config.json"),
        (configure(num_hidden_layers=10**9), "over the limit"),
        (configure(model_type="new", auto_map={"AutoConfig": "a.B"}), "never run"),
        (configure(quantization_config={"quant_method": "fp8"}), r"already quantized \(by fp8"),
    ],
)
def test_a_bad_source_is_named_and_the_earlier_output_kept(damage, message, source, packed):
    damage(source)
    before = contents(source.parent)
    with pytest.raises(NVFP4KitError, match=message):
        convert(source, packed, overwrite=True)
    assert contents(source.parent) == before


def test_a_config_with_a_bom_gives_the_same_bytes(source, packed, tmp_path):
    config = source / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert contents(convert(source, tmp_path / "out")) == contents(packed)


def test_a_stopped_run_leaves_no_thread_for_the_collector_to_join(source, tmp_path):
    """The collector may run while a new thread holds the lock that joining needs."""
    during = set()

    def stop(stage, done, total):
        if stage == "Writing" and done:
            during.update(threading.enumerate())
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt) as held:
        nvfp4kit.quantize(source, tmp_path / "out", recipe="fast", evaluate=False, progress=stop)
    readers = [x for x in during - before if x.name.startswith("ThreadPoolExecutor")]
    assert held.tb and readers and not any(x.is_alive() for x in readers)
