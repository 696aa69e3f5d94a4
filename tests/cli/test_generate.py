"""`generate` with standard input and files of requests, and `chat`."""

import gc
import json
import signal
import subprocess
import sys
from importlib import import_module

import pytest
from click.testing import CliRunner

import nvfp4kit
import tiny_vision
from nvfp4kit.checkpoint.staging import locked
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.runner import Runner
from nvfp4kit_cli import session
from nvfp4kit_cli.main import main
from tiny_models import convert, set_config

HI = {"role": "user", "content": "Hi"}
REQUESTS = [
    {"prompt": "One", "max_tokens": 3, "Answer": 7},
    {"id": "b", "messages": [HI], "temperature": 1, "seed": 5, "logprobs": True},
    {"prompt": [5, 6], "n": 2, "top_p": 0.9, "max_new_tokens": 20},
    {"custom_id": "d", "body": {"conversations": [{"from": "human", "value": "Hi"}], "stop": "zz"}},
]


def run(*args, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    assert gc.isenabled() and not gc.get_freeze_count()
    return result


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def model(checkpoints):
    return nvfp4kit.load(checkpoints()[1])


@pytest.fixture
def batch(packed, tmp_path):
    requests = save(tmp_path / "in.jsonl", REQUESTS)
    return ["generate", packed, "--requests", requests, "--max-new-tokens", 9]


def test_a_dash_reads_the_prompt_from_standard_input(packed):
    options = "--max-new-tokens", 6, "--json"
    piped = run("generate", packed, "-", *options, input="\ufeffcafé\r\nau lait\r\n".encode())
    assert piped.stdout == run("generate", packed, "café\nau lait", *options).stdout
    for given, words in [(b"", "is empty"), (b"\xe9", "not UTF-8"), (b"x" * (9 << 20), "8 MB")]:
        assert words in run("generate", packed, "-", input=given, status=1).stderr


def test_it_says_why_it_stopped(packed, model):
    def reason(*args):
        return run("generate", packed, "Hi", *args).stderr

    found = nvfp4kit.generate(model, "Hi", max_new_tokens=40)
    letter = next(filter(str.isalnum, found.text))
    assert "4 token(s): that is the limit of --max-new-tokens" in reason("--max-new-tokens", 4)
    assert f"the stop string {letter!r}" in reason("--stop", letter)
    set_config(packed, max_position_embeddings=16)
    assert reason() == "Stopped after 14 token(s): the model's context is full.\n"
    (packed / "generation_config.json").write_text(json.dumps({"eos_token_id": found.tokens[0]}))
    assert "the model ended its text. The model has a chat template, so it may need" in reason()


def test_each_request_gets_what_it_would_alone(batch, model, tmp_path):
    run(*batch, "-o", tmp_path / "out.jsonl")
    written = (tmp_path / "out.jsonl").read_text()
    first, second, third, fourth = map(json.loads, written.splitlines())

    def alone(prompt, max_new_tokens=9, **settings):
        found = nvfp4kit.generate(model, prompt, max_new_tokens=max_new_tokens, **settings)
        fields = [vars(x).items() for x in (found if "n" in settings else [found])]
        return [{key: value for key, value in x if value is not None} for x in fields]

    assert first == {"id": 0, "Answer": 7} | alone("One", 3)[0]
    assert second == {"id": "b"} | alone([HI], temperature=1, seed=5, logprobs=True)[0]
    assert third == {"id": 2, "samples": alone([5, 6], 20, n=2, top_p=0.9)}
    assert fourth == {"id": 3, "custom_id": "d"} | alone([HI], stop="zz")[0]
    assert run(*batch[:3], "-", *batch[4:], input=batch[3].read_bytes()).stdout == written
    assert not list(tmp_path.glob(".*"))


def test_a_stopped_run_goes_on_to_the_same_bytes(batch, tmp_path, monkeypatch):
    out, added, add = tmp_path / "out.jsonl", [], Request.add
    wanted = run(*batch).stdout

    def stop_once(request, *args):
        added.append(request.prompt_length)
        if len(added) == 45:
            raise KeyboardInterrupt
        add(request, *args)

    monkeypatch.setattr(Request, "add", stop_once)
    assert "3 result(s) are kept" in run(*batch, "-o", out, status=1).stderr
    assert not out.exists()
    with (tmp_path / ".out.jsonl.partial/journal.jsonl").open("a") as journal:
        journal.write('\n{"cut off": [{"te')
    assert "for other requests" in run(*batch, "-o", out, "--seed", 1, status=1).stderr
    assert "for other requests" in run(*batch, "-o", out, "--dtype", "float16", status=1).stderr
    assert "1 of 4 requests left" in run(*batch, "-o", out).stderr
    assert out.read_text() == wanted and set(added[45:]) == {2}


def test_no_file_is_replaced_unasked(batch, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("mine")
    assert "already exists" in run(*batch, "-o", out, status=1).stderr
    assert "file of requests" in run(*batch, "-o", batch[3], "--overwrite", status=1).stderr
    assert "not a plain file" in run(*batch, "-o", tmp_path, "--overwrite", status=1).stderr
    with locked(work := tmp_path / ".out.jsonl.partial", out):
        for _ in range(2):
            assert "another run" in run(*batch, "-o", out, "--overwrite", status=1).stderr
    run(*batch, "-o", out, "--overwrite", "--top-p", 2, status=1)
    assert out.read_text() == "mine" and not work.exists()
    run(*batch, "-o", out, "--overwrite")
    assert out.read_text().count("\n") == 4


@pytest.mark.parametrize(("record", "words"), [
    ("Hi", "must be an object"),
    ({"question": "Hi"}, "needs a `prompt`"),
    ({"prompt": "Hi", "temprature": 1}, "Did you mean 'temperature'"),
    ({"prompt": "Hi", "temperature": "hot"}, "sets temperature to 'hot'"),
    ({"prompt": "Hi", "presence_penalty": 1}, "not supported"),
    ({"prompt": "Hi", "max_tokens": 1, "max_new_tokens": 2}, "twice"),
    ({"prompt": "Hi", "n": 0}, "n must be 1 to"),
    ({"prompt": "x" * 3000}, "leaves no room"),
    ({"messages": [{"content": "x"}]}, "needs a `role`"),
])  # fmt: skip
def test_a_bad_request_is_named_by_its_line(record, words, batch):
    save(batch[3], [REQUESTS[0], record])
    result = run(*batch, status=1)
    assert "in.jsonl, line 2" in result.stderr and words in result.stderr and not result.stdout


def conversation(model, questions, opening=()):
    messages = list(opening)
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = nvfp4kit.generate(model, messages, max_new_tokens=8).text
        messages.append({"role": "assistant", "content": answer})
    return "".join(x["content"] + "\n" for x in messages if x["role"] == "assistant")


def chat(packed, typed, *args, **options):
    return run("chat", packed, "--max-new-tokens", 8, *args, input=typed, **options)


def test_chat_answers_with_the_conversation_so_far(packed, model):
    typed = "Hi\n\nwrong\n/undo\n/etc/hosts\\\nis a file\n/clear\nHi\n/exit\nunread\n"
    printed = chat(packed, typed, "--system", "Be brief").stdout_bytes.decode()
    system = [{"role": "system", "content": "Be brief"}]
    first = conversation(model, ["Hi"], system)
    second = conversation(model, ["Hi", "/etc/hosts\nis a file"], system).removeprefix(first)
    assert printed == conversation(model, ["Hi", "wrong"], system) + second + first


def test_ctrl_c_stops_an_answer_and_keeps_the_cache(packed, monkeypatch):
    read, shown, logits = [], [], Runner.logits

    def count(runner, pieces, *args):
        read.append(sum(len(piece.ids) for piece in pieces))
        return logits(runner, pieces, *args)

    def show(text):
        shown.append(text)
        if len(shown) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Runner, "logits", count)
    monkeypatch.setattr(session, "show_text", show)
    result = chat(packed, "word " * 120 + "\nAnd?\n")
    assert result.stderr.count("Stopped after 8") == 1  # Only the second answer ran to its end.
    _, first, second = (tokens for tokens in read if tokens > 1)
    assert first > 600 and second < 200


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(packed):
    set_config(packed, max_position_embeddings=128)
    assert "are forgotten" in chat(packed, "a question\n" * 4).stderr
    assert "leaves no room" in chat(packed, "x" * 200, status=1).stderr
    (packed / "chat_template.jinja").unlink()
    assert "no chat template" in chat(packed, "", status=1).stderr


def test_an_image_reaches_the_model_by_every_route(tmp_path):
    folder = convert(tiny_vision.save("llava", tmp_path / "source"), tmp_path / "packed")
    tiny_vision.picture(0).save(path := tmp_path / "a.png")
    tiny_vision.picture(1).save(tmp_path / "b.png")
    model, options = nvfp4kit.load(folder), {"max_new_tokens": 8, "logprobs": True}
    wanted = nvfp4kit.generate(model, tiny_vision.chat(path, "Hi"), **options)
    assert wanted.text != nvfp4kit.generate(model, [HI], **options).text
    for result in (
        run("generate", folder, "Hi", "--image", path, "--max-new-tokens", 8),
        chat(folder, f"/image {path}\nHi"),
        chat(folder, "Hi", "--image", path),
    ):
        assert result.stdout_bytes.decode() == wanted.text + "\n"
    gap, text = {"type": "image"}, {"type": "text", "text": "Hi"}
    records = [
        {"prompt": "Hi", "image": "a.png"},
        {"messages": [HI | {"content": [gap, text]}], "images": ["a.png"]},
        {"messages": [HI | {"content": [gap | {"path": "a.png"}, text]}]},
        {"prompt": "Hi", "image": "b.png"},
    ]
    requests = save(tmp_path / "in.jsonl", [record | options for record in records])
    lines = run("generate", folder, "--requests", requests).stdout.splitlines()
    assert [json.loads(x)["logprobs"] == wanted.logprobs for x in lines] == [True] * 3 + [False]
    (tmp_path / "b.png").write_text("no image")
    assert "line 4: the image" in run("generate", folder, "--requests", requests, status=1).stderr


def test_the_short_way_to_transformers_models_finds_the_same_ones():
    script = (
        "from nvfp4kit_cli.session import starting_up\n"
        "with starting_up(): import transformers.models as models\n"
        "print(sorted(models.__all__))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout == f"{sorted(import_module('transformers.models').__all__)}\n"
