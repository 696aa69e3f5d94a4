"""Hub names, against a small server of our own that speaks the hub's HTTP API."""

import hashlib
import json
import re
import shlex
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from click.testing import CliRunner
from huggingface_hub import constants, hf_api

import nvfp4kit
from nvfp4kit.checkpoint.folder import locate
from nvfp4kit_cli.main import main
from tiny_models import contents, edit_tensors, quantization

ROUTE = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")
GATED = "Access to model org/gated is restricted. You must have access to it and be authenticated."


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, route = self.server, ROUTE.fullmatch(urlsplit(self.path).path)
        if hub.state == "silent":
            return time.sleep(1)
        if hub.state == "down":
            return self.reply(500, {"error": "The hub is down"})
        if not route or route[2] not in hub.refs:
            return self.reply(401, {"error": "Invalid username or password."})
        _, name, action, revision, path = route.groups()
        revision = unquote(revision or "main")
        commit = hub.refs[name].get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"error": "Invalid rev id"}, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        digests = {file: hashlib.sha1(files[file]).hexdigest() for file in files}
        if action == "tree":
            facts = ({"path": x, "size": len(files[x]), "oid": digests[x]} for x in files)
            return self.reply(200, [fact | {"type": "file"} for fact in facts])
        if action != "resolve":
            siblings = [{"rfilename": file} for file in files]
            return self.reply(200, {"id": name, "sha": commit, "siblings": siblings})
        if name == "org/gated":
            return self.reply(401, b"", X_Error_Code="GatedRepo", X_Error_Message=GATED)
        self.reply(200, files[path], X_Repo_Commit=commit, ETag=f'"{digests[path]}"')

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.refs, self.commits, self.state = {}, {}, "up"

    def push(self, name, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = contents(folder)
        self.refs.setdefault(name, {})[branch] = commit
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():  # fmt: skip
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run(*args, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def test_the_commit_is_recorded_and_is_the_reference_after_the_branch_moves(hub, source, tmp_path):
    first = hub.push("org/model", source, "refs/pr/1")
    run("quantize", "org/model", "--revision", "refs/pr/1", "--recipe", "fast", "--no-eval")
    output = tmp_path / "model-NVFP4"
    assert first in json.dumps(quantization(output)) and first in run("inspect", output).stdout
    card = (output / "README.md").read_text()
    assert first in card and "base_model: org/model\n" in card

    def scored(*args, **options):
        return nvfp4kit.evaluate(output, *args, window=32, windows=1, **options)

    wanted = scored(source)
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].mul_(3))
    second = hub.push("org/model", source)
    for same in (scored(), scored("org/model")):
        assert (same.kl, same.reference, same.reference_revision) == (wanted.kl, "org/model", first)
    for other in (scored(revision="main"), scored("org/model@main")):
        assert other.kl > 2 * wanted.kl and other.reference_revision == second


@pytest.mark.parametrize("line", [
    "inspect", "verify --tokens 8", "generate Hi --max-new-tokens 2", "eval --window 8 --windows 1",
    "convert -o out --layout modelopt",
])  # fmt: skip
def test_each_command_reads_the_revision(line, hub, checkpoints):
    command, *rest = line.split()
    hub.push("org/model", checkpoints()[0])
    hub.push("org/model", checkpoints()[1], "v2")
    run(command, "org/model", *rest, status=1)  # main is not quantized
    run(command, "org/model", *rest, "--revision", "v2")


@pytest.mark.parametrize("line", ["compare --recipe rtn", "bench model"])
def test_a_revision_that_does_not_exist_is_named(line, hub, source):
    hub.push("org/model", source)
    error = run(*line.split(), "org/model", "--revision", "v9", status=1).stderr
    assert "org/model has no branch, tag or commit 'v9'" in error


@pytest.mark.parametrize("state", ["offline", "down", "silent"])
def test_a_cached_model_needs_no_hub(state, hub, packed, monkeypatch):
    commit = hub.push("org/model", packed)
    folder = locate("org/model")
    hub.state = state
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state == "offline")
    monkeypatch.setattr("nvfp4kit.checkpoint.hub.CHECK_SECONDS", 0.05)
    assert locate("org/model") == folder
    if state != "silent":
        assert locate(f"org/model@{commit}") == folder
        (folder / "README.md").unlink()  # transformers would not have cached it.
        run("generate", "org/model", "Hi", "--max-new-tokens", 2)


def test_a_branch_that_has_moved_is_downloaded_again(hub, source, packed):
    for folder in (source, packed):
        assert hub.push("org/model", folder) == locate("org/model").name


def test_a_model_that_cannot_be_had_gets_the_reason_and_the_way_out(hub, packed, monkeypatch):
    def error(*args):
        printed = run("inspect", *args, status=1).stderr
        assert printed.count("\n") == 1
        return printed

    hub.push("org/gated", packed)
    hub.push("org/model", packed)
    locate("org/model")
    assert re.search(f"{GATED} Ask for access at .*/org/gated, .*HF_TOKEN", error("org/gated"))
    assert re.search("Did you mean org/model.*private.*hf auth login", error("org/modle"))
    assert "Did you mean packed?" in error("packd")
    assert "Check the spelling" in error("other/thing")
    assert "only a model on the hub has a revision" in error(packed, "--revision", "main")
    assert "not '../x'" in error("org/model", "--revision", "../x")
    assert "is another" in error("org/model@a", "--revision", "b")
    hub.state = "down"
    assert "The hub is down (HTTP 500). Try again" in error("org/new")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert re.search("not in the cache .* HF_HUB_OFFLINE is set. Unset it", error("org/new"))


def test_the_manuals_examples_run(hub, source):
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", source)
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8")
    Path("requests.jsonl").write_text(*re.findall(r"```jsonl\n(.*?)```", page, re.S))
    for line in "".join(re.findall(r"```bash\n(.*?)```", page, re.S)).splitlines():
        echo, _, command = line.rpartition(" | ")
        run(*shlex.split(command)[1:], input=shlex.split(echo)[1] if echo else "")
    assert [json.loads(x)["id"] for x in Path("results.jsonl").read_text().splitlines()] == [
        "a",
        "b",
    ]
