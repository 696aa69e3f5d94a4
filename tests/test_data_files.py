import gzip
import json

import pytest

from nvfp4kit.data.rows import token_rows
from nvfp4kit.data.text import read_text
from nvfp4kit.errors import InputError
from tiny_models import byte_tokenizer

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": " Yes?"}]
RECORDS = [
    {"text": "café", "conversations": None, "id": 1},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": " Yes?"}]},
]


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    text = json.dumps(records, indent=1) if path.suffix == ".json" else None
    content = (text or "\r\n".join(map(json.dumps, records))).encode("utf-8-sig")
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["a.jsonl.gz", "A.JSON.GZ", "a.json", "a.parquet"])
def test_each_kind_of_file_gives_the_same_text(name, tmp_path):
    assert read_text(save(tmp_path / name, RECORDS)).documents == ["café", CHAT]


def test_plain_text_may_be_gzipped(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"one\r\n") + gzip.compress(b"two"))
    assert read_text(tmp_path / "a.txt.gz").content == "one\ntwo"


@pytest.mark.parametrize("record", [
    {"prompt": "Hi", "completion": " Yes?"},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"Instruction": "Hi", "input": "", "output": " Yes?"},
    {"question": "Hi", "answer": " Yes?"},
    {"prompt": "Other", "messages": CHAT},
], ids=["strings", "messages", "alpaca", "question", "both"])  # fmt: skip
def test_a_prompt_and_its_completion_are_a_chat(record, tmp_path):
    assert read_text(save(tmp_path / "a.jsonl", [record])).documents == [CHAT]


def test_they_are_plain_text_where_no_template_applies(tmp_path):
    records = [
        {"prompt": "Hi", "completion": " Yes?"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
    ]
    text, tokenizer = read_text(save(tmp_path / "a.jsonl", records)), byte_tokenizer()
    assert text.content == "Hi Yes?\n\nAdd\n\n1 2\n\n3"
    assert "<user>Hi<assistant> Yes?" in tokenizer.decode(token_rows(text, tokenizer, 99, 1, 0)[0])
    tokenizer.chat_template = None
    assert tokenizer.decode(token_rows(text, tokenizer, 99, 1, 0)[0]).startswith("Hi Yes?</s>Add")


def test_a_small_file_that_expands_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * (1 << 24)) * 2000)  # 32 GB
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    column = pyarrow.DictionaryArray.from_arrays([0] * 30_000, ["x" * (1 << 20)])
    table = pyarrow.table({"text": column})
    parquet.write_table(
        table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=1 << 24
    )
    for name in ("a.jsonl.gz", "a.parquet"):
        with pytest.raises(InputError, match="over the limit of 64 MB"):
            read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"), [("a.jsonl.gz", "damaged gzip"), ("a.parquet", "as Parquet")]
)
def test_a_file_that_was_cut_off_is_refused(name, message, tmp_path):
    path = save(tmp_path / name, RECORDS)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=message):
        read_text(path)


def test_a_table_without_text_is_refused_by_its_row(tmp_path):
    with pytest.raises(InputError, match="row 1 needs `text`"):
        read_text(save(tmp_path / "a.parquet", [{"words": "x"}]))


def test_a_null_text_is_an_empty_one(tmp_path):
    records = [{"text": None}, {"text": "x"}]
    assert read_text(save(tmp_path / "a.parquet", records)).documents == ["x"]


@pytest.mark.parametrize("role", ["user.", "asistant", "\uff55\uff53\uff45\uff52"])
def test_a_misspelt_role_is_refused(role, tmp_path):
    with pytest.raises(InputError, match=r"message 2, has the role .* Did you mean"):
        read_text(save(tmp_path / "a.jsonl", [{"messages": [CHAT[0], CHAT[1] | {"role": role}]}]))


def test_broken_json_is_quoted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "x"}\n```')
    with pytest.raises(InputError, match=r"line 2 is not valid JSON: .* near '```'"):
        read_text(tmp_path / "a.jsonl")
