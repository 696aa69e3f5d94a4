import pytest
from huggingface_hub import ModelCard

import nvfp4kit
from tiny_models import convert

THEIRS = (
    "\ufeff---\r\nlicense: apache-2.0\r\nlanguage: [no, en]\r\ntags: [old]\r\n---\r\n# Theirs\r\n"
)


def test_the_card_has_the_metadata_the_scores_and_no_path(source, tmp_path, monkeypatch):
    (source / "README.md").write_bytes(THEIRS.encode())
    monkeypatch.setattr("nvfp4kit.checkpoint.folder.download", lambda *_: source)
    (text := tmp_path / "my <b>[text].txt").write_text("Words to calibrate on.")
    report = nvfp4kit.quantize(
        "owner/model", out := tmp_path / "out", recipe="w4a4", calibration=text
    )
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license, card.data.language) == (
        "owner/model",
        "apache-2.0",
        ["no", "en"],
    )
    for words in (
        f"{report.scores.kl:.4f}",
        "method: gptq",
        "vllm serve",
        "W4A4",
        r"my \<b\>\[text\].txt",
    ):
        assert words in card.text
    assert str(tmp_path) not in card.content
    assert (out / "README.source.md").read_bytes() == THEIRS.encode()
    dense = nvfp4kit.convert(out, tmp_path / "dense", layout="dense")
    assert (dense / "README.md").read_bytes() == THEIRS.encode()


@pytest.mark.parametrize("theirs", [b"\xff\xfe", b"---\n[\n---\n", b"---\nlicense: {a: b}\n---\n"])
def test_a_card_that_cannot_be_read_is_still_kept(theirs, source, tmp_path):
    (source / "README.md").write_bytes(theirs)
    out = convert(source, tmp_path / "out")
    card = ModelCard.load(out / "README.md")
    assert card.data.base_model is card.data.license is None and "not been scored" in card.text
    assert (out / "README.source.md").read_bytes() == theirs
