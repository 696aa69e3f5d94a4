import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError
from nvfp4kit.data.text import Text, read_text
from nvfp4kit.evaluation.windows import token_windows
from tiny_models import byte_tokenizer

TOKENIZERS = {adds_bos: byte_tokenizer(adds_bos) for adds_bos in (False, True)}


def test_bom_and_line_ends_change_nothing(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("\ufeffcafé\r\n\r\nau lait\r\n".encode())
    assert read_text(path).content == "café\n\nau lait\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no text"),
        (b"caf\xe9 ", "not UTF-8"),
        ("abc".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_text_that_cannot_be_scored_is_refused(content, message, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(NVFP4KitError, match=message):
        read_text(tmp_path / "text.txt")


@given(st.integers(2, 3000), st.integers(2, 40), st.none() | st.integers(1, 5), st.booleans())
def test_windows_hold_the_text_in_order_with_one_bos_each(size, length, most, adds_bos):
    content, tokenizer = ("lorem ipsum " * 300)[:size], TOKENIZERS[adds_bos]
    windows = [w.ids for w in token_windows(Text("t", [content]), tokenizer, length, most)]
    assert all(len(window) == length for window in windows[:-1])
    assert all((window == 256).nonzero().flatten().tolist() == [0] * adds_bos for window in windows)
    joined = torch.cat([window[adds_bos:] for window in windows]).tolist()
    assert content.startswith(tokenizer.decode(joined))
    assert len(windows) == most or len(joined) >= size - 1


@given(st.integers(1, 300), st.integers(2, 40), st.floats(0, 1), st.booleans())
def test_sliding_windows_score_every_token_once(size, length, share, adds_bos):
    content, tokenizer = ("lorem ipsum " * 30)[:size], TOKENIZERS[adds_bos]
    windows = token_windows(
        Text("t", [content]), tokenizer, length, None, max(int(share * length), 1)
    )
    assert tokenizer.decode(torch.cat([ids[-scored:] for ids, scored in windows])) == content
    assert all(len(ids) == min(length, size) + 1 > scored for ids, scored in windows)
    assert [(ids == 256).sum() for ids, _ in windows] == [1] + [adds_bos] * (len(windows) - 1)
