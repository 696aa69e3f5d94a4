import errno
import os
import subprocess
import sys

import pytest

from nvfp4kit.checkpoint.staging import check_output, staged
from nvfp4kit.errors import OutputError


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
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "whole"]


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
    with pytest.raises(OutputError, match="not a quantized checkpoint"):
        check_output(source, [tmp_path / "other"], True, 1)


def test_too_little_disk_is_reported_first(source, tmp_path):
    with pytest.raises(OutputError, match="MB are free"):
        check_output(tmp_path / "out", [source], False, 10**18)
