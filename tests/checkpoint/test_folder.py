"""What is copied from beside the weights."""

import json
import shutil
from fnmatch import fnmatch

import pytest

import nvfp4kit
from nvfp4kit.checkpoint.folder import locate
from nvfp4kit.checkpoint.side_files import MOST_LISTED, copy_side_files
from nvfp4kit.models.source import Source
from tiny_models import contents, convert, set_config

PUBLIC = [
    "LICENSE", "licence.txt", "LICENSE-MODEL", "LICENSE-APACHE-2.0.txt", "Notice", "USE_POLICY.md",
    "THIRD_PARTY_NOTICES.md", "merges.txt", "Vocab.json", "spiece.model", "tokenizer.model.v3",
    "tekken.json", "qwen.tiktoken", "preprocessor_config.json", "sentence_bert_config.json",
    "additional_chat_templates/tools.jinja", "qformer_tokenizer/vocab.txt",
]  # fmt: skip
PRIVATE = [
    "hf_token.txt", "id_rsa", "train.jsonl", ".env", "LICENSE_KEY.txt", "license.key", "train.py",
    "drivers_license.pdf", "tokenizer_corpus.txt", "churn.model", "wandb_config.json", "NOTES.md",
    "README.md.bak", "additional_chat_templates/notes.txt", "checkpoint-9/tokenizer.json",
]  # fmt: skip


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content) if name.endswith(".json") else content)
    return folder


def copied(folder):
    copy_side_files(folder, folder.with_name("copy"))
    return contents(folder.with_name("copy"))


def test_quantize_and_convert_copy_only_what_belongs_to_the_model(source, packed, tmp_path):
    for folder in (source, packed):
        fill(folder, dict.fromkeys(PUBLIC + PRIVATE, "x"))

    with pytest.warns(UserWarning, match=r"left behind.* checkpoint-9/, .* id_rsa"):
        converted = nvfp4kit.convert(packed, tmp_path / "converted", layout="modelopt")

    for files in map(contents, (converted, convert(source, tmp_path / "quantized"))):
        assert files.keys() >= set(PUBLIC) and not files.keys() & set(PRIVATE)
        assert not any(b"id_rsa" in content for content in files.values())
    assert Source.open(source).left_behind == sorted([*PRIVATE[:-1], "checkpoint-9/"])


def test_the_list_of_what_was_left_is_bounded(source):
    assert Source.open(source).left_behind == []
    fill(source, {f"{number}.csv": "" for number in range(MOST_LISTED + 7)})
    assert Source.open(source).left_behind[MOST_LISTED:] == ["and 7 more"]


def test_files_that_configs_name_are_copied_unless_they_lie_outside(tmp_path):
    paths = ["", ".", "1_Pooling", "2_Dense", "../outside", str(tmp_path / "outside"), "linked"]
    wanted = {
        "modules.json": [{"path": path} for path in paths],
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": "",
        "tokenizer_config.json": {"vocab_file": "words.bpe", "train_file": "train.txt"},
        "words.bpe": "",
        "modeling.py": "from .layers import Block",
        "layers.py": "from . import modeling",
    }
    others = {"config.json": {"auto_map": {"AutoModel": "modeling.Model"}}, "train.txt": ""}
    folder = fill(tmp_path / "model", wanted | others | {"2_Dense/train.csv": ""})
    (folder / "linked").symlink_to(fill(tmp_path / "outside", {"config.json": {}}))

    assert copied(folder).keys() == wanted.keys()


def test_a_link_is_followed_only_to_what_it_says_it_is(tmp_path):
    links = {
        "tokenizer.json": f".cache/blobs/{'0a' * 20}",
        "vocab.txt": "base/vocab.txt",
        "LICENSE": "keys/id_rsa",
        "merges.txt": "model/train.txt",
        "README.md": ".private/README.md",
    }
    fill(tmp_path, dict.fromkeys(links.values(), "x"))
    for name, target in links.items():
        (tmp_path / "model" / name).symlink_to(tmp_path / target)

    assert copied(tmp_path / "model").keys() == {"tokenizer.json", "vocab.txt"}


def test_local_paths_and_access_tokens_are_taken_out_of_configs(source, tmp_path):
    private = {
        "name_or_path": "secret/run", "tokenizer_file": "/home/secret/tokenizer.json",
        "use_auth_token": "secret", "processor": {"merges_file": "C:\\secret\\merges.txt"},
        "trained_on": ["~/secret/a.jsonl"], "experts": [{"_name_or_path": "/secret/a", "n": 1}],
    }  # fmt: skip
    public = {"sep_token": "/", "added_tokens_decoder": {"9": {"content": "/usr/bin"}}}
    fill(source, {"processor_config.json": private | public, "vocab.json": {"token": "/a/b"}})
    set_config(source, **private)

    files = contents(convert(source, tmp_path / "out"))

    assert not any(b"secret" in content for content in files.values())
    emptied = {"processor": {}, "experts": [{"n": 1}]}
    assert json.loads(files["processor_config.json"]) == public | emptied
    assert files["vocab.json"] == (source / "vocab.json").read_bytes()


def test_a_download_takes_the_named_subfolders_and_one_copy_of_the_weights(tmp_path, monkeypatch):
    wanted = {"modules.json": [{"path": "2_Dense"}], "2_Dense/pytorch_model.bin": ""}
    wanted |= dict.fromkeys(["model.safetensors", "adapter_model.bin", "qformer_tokenizer/v"], "")
    others = dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "model.gguf"], "")
    remote = fill(tmp_path / "remote", wanted | others)

    def download(_, allow_patterns="*", ignore_patterns=(), **__):
        for name in contents(remote):
            allowed = any(fnmatch(name, pattern) for pattern in allow_patterns)
            if allowed and not any(fnmatch(name, pattern) for pattern in ignore_patterns):
                shutil.copy(remote / name, fill(tmp_path / "local", {name: ""}) / name)
        return tmp_path / "local"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert contents(locate("some/model")).keys() == wanted.keys()


def test_the_stamp_follows_all_that_can_change_a_result(source):
    stamps = [Source.open(source).stamp]
    for name in ("chat_template.jinja", "tokenizer.json", "generation_config.json"):
        (source / name).write_bytes((source / name).read_bytes().replace(b"s", b"z"))
        assert Source.open(source).stamp not in stamps
        stamps.append(Source.open(source).stamp)
    fill(source, {"README.md": "new", "notes.txt": "new"})
    assert Source.open(source).stamp == stamps[-1]
