import errno
import json
import os
import subprocess
import sys
import warnings
from itertools import count
from pathlib import Path

import pytest

from nvfp4kit.checkpoint.folder import MANIFEST, fingerprint
from nvfp4kit.checkpoint.staging import check_output, staged
from nvfp4kit.errors import OutputError
from tiny_models import contents, convert


@pytest.fixture
def earlier(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "file").write_text("earlier")
    return tmp_path / "out"


@pytest.mark.parametrize(
    "fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_failed_run_leaves_the_earlier_output_and_nothing_else(fault, earlier):
    with pytest.raises((KeyboardInterrupt, OutputError)), staged(earlier, overwrite=True) as folder:
        (folder / "file").write_text("half")
        raise fault
    assert (earlier / "file").read_text() == "earlier"
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_leaves_no_output_and_does_not_block_the_next(tmp_path):
    script = (
        "import os, pathlib, sys; from nvfp4kit.checkpoint.staging import staged\n"
        "with staged(pathlib.Path(sys.argv[1]), False) as f:\n"
        "    (f / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -9
    assert not (tmp_path / "out").exists()
    with staged(tmp_path / "out", overwrite=False) as folder:
        (folder / "whole").touch()
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "whole", MANIFEST}


def test_a_second_run_on_one_output_is_refused_and_harms_nothing(tmp_path):
    with staged(tmp_path / "out", overwrite=False) as folder:
        (folder / "file").touch()
        with (
            pytest.raises(OutputError, match="another run"),
            staged(tmp_path / "out", overwrite=True),
        ):
            pass
    assert (tmp_path / "out" / "file").exists()


def test_an_output_that_appeared_meanwhile_is_kept(tmp_path):
    with pytest.raises(OutputError), staged(tmp_path / "out", overwrite=False):
        (tmp_path / "out" / "theirs").mkdir(parents=True)
    assert (tmp_path / "out" / "theirs").exists()


def test_overwrite_spares_the_source_and_folders_that_are_not_ours(source, tmp_path):
    (source / "inside").mkdir()
    for output in (source, source.parent, source / "inside"):
        with pytest.raises(OutputError, match="is, holds or lies inside the source"):
            check_output(output, [source], True, 1)
    with pytest.raises(OutputError, match="a model that nvfp4kit did not write"):
        check_output(source, [tmp_path / "other"], True, 1)


def test_too_little_disk_is_reported_first(source, tmp_path):
    with pytest.raises(OutputError, match="MB are free"):
        check_output(tmp_path / "out", [source], False, 10**18)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


def produce(output, files):
    check_output(output, [output.parent / "source"], True, 1)
    with staged(output, overwrite=True) as folder:
        write(folder, files)


def visible(folder):
    return {name: text for name, text in contents(folder).items() if name != MANIFEST}


OLD = {"config.json": b"1", "model-1.safetensors": b"1", "README.md": b"1", "pool/a.json": b"1"}
NEW = {"config.json": b"2", "model.safetensors": b"2", "README.md": b"2", "dense/a.json": b"2"}
THEIRS = {".git/HEAD": b"x", "model.gguf": b"x", "adapter_config.json": b"x", "pool/notes": b"x"}


def test_overwrite_removes_our_stale_files_and_nothing_else(tmp_path):
    produce(out := tmp_path / "out", OLD)
    write(out, THEIRS)
    write(tmp_path / ".out.partial", {"notes": b"x"})

    produce(out, NEW)

    assert visible(out) == NEW | THEIRS
    assert contents(tmp_path / ".out.partial") == {"notes": b"x"}


def test_a_file_of_the_users_that_is_in_the_way_is_kept_under_another_name(tmp_path):
    produce(out := tmp_path / "out", OLD)
    write(out, {"README.md": b"edited", "README.md.bak": b"older", "dense": b"a file"})
    write(out, {"hf_quant_config.json": b"would shadow config.json"})

    with pytest.warns(UserWarning, match="is kept as"):
        produce(out, NEW)

    assert visible(out) == NEW | {
        "README.md.1.bak": b"edited",
        "README.md.bak": b"older",
        "dense.bak": b"a file",
        "hf_quant_config.json.bak": b"would shadow config.json",
    }


def test_a_manifest_has_no_say_over_what_is_hidden_or_outside(tmp_path):
    produce(out := tmp_path / "out", OLD)
    write(out, theirs := {".git/HEAD": b"x", "../beside": b"x"})
    listed = {name: fingerprint(out / name) for name in (*OLD, *theirs)} | {"": "", "..": ""}
    (out / MANIFEST).write_text(json.dumps(listed))

    produce(out, NEW)

    assert visible(out) == NEW | {".git/HEAD": b"x"} and (tmp_path / "beside").exists()


def test_nothing_is_removed_through_a_link(tmp_path):
    produce(out := tmp_path / "out", OLD)
    (out / "pool").rename(tmp_path / "elsewhere")
    (out / "pool").symlink_to(tmp_path / "elsewhere")

    with pytest.warns(UserWarning, match=r"pool\.bak"):
        produce(out, OLD | {"pool/a.json": b"2"})

    assert contents(tmp_path / "elsewhere") == {"a.json": b"1"}
    assert (out / "pool/a.json").read_bytes() == b"2"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("killed", [True, False], ids=["kill", "error"])
def test_a_stop_at_any_rename_loses_nothing_and_leaves_no_mix_that_loads(killed, tmp_path):
    for step in count():
        produce(out := tmp_path / str(step) / "out", OLD)
        write(out, THEIRS)
        if not (child := os.fork()):
            calls, rename = count(), Path.rename

            def failing(path, target, calls=calls, rename=rename, step=step):
                if next(calls) == step:
                    os._exit(1) if killed else os.listdir(path / "missing")  # noqa: PTH208
                return rename(path, target)

            Path.rename = failing
            try:
                produce(out, NEW)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] == 0:
            break
        found = visible(out)
        assert THEIRS.items() <= found.items()
        assert found == OLD | THEIRS or (killed and "config.json" not in found)
        with warnings.catch_warnings(action="error"):
            produce(out, NEW)
        assert visible(out) == NEW | THEIRS and list(out.parent.iterdir()) == [out]
    assert step > len(OLD) + len(NEW)


def test_an_output_with_no_manifest_is_known_by_its_record(source, tmp_path, monkeypatch):
    wanted = contents(convert(source, tmp_path / "wanted"))
    with monkeypatch.context() as patch:
        patch.setattr("nvfp4kit.checkpoint.writer.SHARD_BYTES", 30_000)
        out = convert(source, tmp_path / "out", recipe="rtn", layout="modelopt")
    (out / MANIFEST).unlink()
    write(out, THEIRS | {"README.md": b"edited"})

    with pytest.warns(UserWarning, match=r"README\.md\.bak"):
        convert(source, out, overwrite=True)

    assert contents(out) == wanted | THEIRS | {"README.md.bak": b"edited"}
