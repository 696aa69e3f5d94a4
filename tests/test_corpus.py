import contextlib
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit.data.rows import chat_text, read_corpus, token_rows
from nvfp4kit.data.text import Text, read_text
from nvfp4kit.errors import InputError
from nvfp4kit.recipe.schema import Recipe
from tiny_models import byte_tokenizer

RECORDS = [{"text": "café\u2028au lait"}, {"messages": [{"role": "user", "content": "Hi"}]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, content, name="a.jsonl"):
    (tmp_path / name).write_bytes(content.encode())
    return read_text(tmp_path / name).documents


def test_json_lines_as_people_save_them_mean_the_same(tmp_path):
    wanted = [RECORDS[0]["text"], RECORDS[1]["messages"]]
    assert read(tmp_path, "\n".join(LINES)) == wanted
    assert read(tmp_path, "\ufeff" + "\r\n \r\n".join(LINES) + "\r\n\r\n", "A.JSONL") == wanted
    assert (
        read(tmp_path, "\n".join(LINES).replace('"text"', '"Text"').replace("user", "User "))
        == wanted
    )


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (LINES[0] + "\n{", "a.jsonl", "line 2 is not valid JSON"),
        ('{"prompt": "x"}', "a.jsonl", "line 1 needs `text`"),
        ('{"text": "\\ud800"}', "a.jsonl", "surrogate"),
        ("[" * 100_000, "a.jsonl", "nested too deeply"),
        ('{"text": " "}', "a.jsonl", "holds no text"),
        (LINES[0], "a.txt", "looks like JSON"),
        ('{"id": 1, "conversations": []}', "a.txt", "looks like JSON"),
        ('{"messages": "[]", "text": "x"}', "a.jsonl", "a list of `messages`"),
        ('{"messages": [{"content": "x"}]}', "a.jsonl", "message 1, needs a `role`"),
        ('{"messages": [{"role": "user", "content": null}]}', "a.jsonl", "needs text.* not None"),
        ('{"messages": [{"role": "user", "said": "x"}]}', "a.jsonl", "needs text"),
        ('{"messages": [{"role": "user", "content": {"a": 1}}]}', "a.jsonl", "needs text"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "a.jsonl", "'image'"),
        ('{"messages": [{"role": "user", "content": ""}]}', "a.jsonl", "holds no text"),
        ('{"conversations": [{}], "image": "a.png"}', "a.jsonl", "has `image`"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_record_is_named(content, name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes?"},
]


@pytest.mark.parametrize("record", [
    {"messages": [{"Role": x["role"], "Value": x["content"], "name": None} for x in CHAT]},
    {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in CHAT]},
    {"system": "Be brief.",
     "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
], ids=["value", "parts", "sharegpt"])  # fmt: skip
def test_the_common_chat_layouts_mean_the_same(record, tmp_path):
    assert read(tmp_path, json.dumps(record)) == [CHAT]


def templated(body, messages=CHAT):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}" + body + "{% endfor %}"
    return chat_text(messages, tokenizer, "a.jsonl")


def test_a_template_gets_text_in_the_form_that_it_reads():
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    assert templated("{{ m.content }}") == templated(parts) == "Be brief.HiYes?"


def test_a_templates_date_does_not_follow_the_clock():
    assert templated("{{ strftime_now('%Y') }} {{ m.content }}", CHAT[1:2]) == "2025 Hi"


def test_what_a_template_would_leave_out_is_refused():
    calls = [*CHAT, {"role": "assistant", "content": "", "tool_calls": ["f"]}]
    with pytest.raises(InputError, match="leaves out those with 'system'"):
        templated("{% if m.role != 'system' %}{{ m.content }}{% endif %}")
    with pytest.raises(InputError, match="leaves out those with 'tool_calls'"):
        templated("{{ m.content }}", calls)
    assert templated("{{ m.content }}{{ m.tool_calls }}", calls).endswith("Yes?['f']")


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["text", "messages", "role", "content", "type"]), inner, max_size=3
        )
    ),
)


@given(st.lists(VALUES, max_size=3))
def test_any_records_give_rows_or_an_input_error(tmp_path_factory, records):
    with contextlib.suppress(InputError):
        documents = read(tmp_path_factory.mktemp("records"), "\n".join(map(json.dumps, records)))
        assert token_rows(Text("t", documents), byte_tokenizer(), 8, 4, 0).ndim == 2


@given(st.integers(2, 3000), st.integers(1, 9), st.booleans())
def test_rows_are_whole_distinct_pieces_of_the_text(size, count, adds_bos):
    tokenizer, content = byte_tokenizer(adds_bos), " ".join(map(str, range(999)))[:size]
    rows = token_rows(Text("t", [content]), tokenizer, 32, count, 5)
    assert len(rows) == max(min(count, size // (32 - adds_bos)), 1)
    assert torch.equal(rows, token_rows(Text("t", [content]), tokenizer, 32, count, 5))
    assert (rows[:, 0] == 256).all() == adds_bos
    pieces = tokenizer.batch_decode(rows[:, +adds_bos:])
    assert len(set(pieces)) == len(pieces) and all(piece in content for piece in pieces)


def test_a_data_set_is_read_through_the_extra(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "train.jsonl").write_text('{"text": "one"}\n{"text": ""}\n{"text": "two"}\n')
    assert read_corpus(f"hub:{tmp_path}", 4).documents == ["one", "two"]
    with pytest.raises(InputError, match="cannot read the data set"):
        read_corpus(f"hub:{tmp_path}::test", 4)


def test_a_local_data_set_is_recorded_without_its_path(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "train.jsonl").write_text('{"text": "one"}')
    given, public = f"hub:{tmp_path}::train", f"hub:{tmp_path.name}::train"

    assert read_corpus(given, 4).name == public
    assert Recipe(calibration=given).for_record()["calibration"] == public
    assert Recipe(calibration="hub:org/name:en").for_record()["calibration"] == "hub:org/name:en"
