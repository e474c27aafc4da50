import os
import signal
import stat
import subprocess
import sys

import pytest

from lamina.filesystem import atomic_write, expand_user_path, path_exists
from lamina.formatting import format_table

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and pipes")


def write_atomically(path, text):
    with atomic_write(path) as temp_path:
        temp_path.write_text(text)


@requires_posix
def test_atomic_write_preserves_permissions(tmp_path):
    write_atomically(path := tmp_path / "scores.csv", "old")
    path.chmod(0o600)
    write_atomically(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


@requires_posix
def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a file"):
        write_atomically(pipe, "new")
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


@requires_posix
def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("a" * 255), "new")
    assert path.read_text() == "new"


@requires_posix
def test_a_tilde_that_names_no_user_is_part_of_the_name():
    assert str(expand_user_path("~no such user.png")) == "~no such user.png" and expand_user_path("~/a").is_absolute()


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_a_kill_during_save_leaves_only_the_previous_file(tmp_path):
    write_atomically(path := tmp_path / "weights.safetensors", "old")
    script = (
        "import resource, signal, sys, numpy, lamina; save = lamina.save; "
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)); save(numpy.ones(2**20), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGXFSZ
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_atomic_write_works_without_unnamed_files(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    write_atomically(path := tmp_path / "scores.csv", "old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as temp_path:
        temp_path.write_text("new")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@requires_posix
def test_path_exists_distinguishes_absent_from_unknown(tmp_path):
    (tmp_path / "dangling").symlink_to("absent")
    (tmp_path / "loop").symlink_to("loop")
    assert path_exists(tmp_path / "dangling") and not path_exists(tmp_path / "absent")
    with pytest.raises(OSError, match="symbolic links"):
        path_exists(tmp_path / "loop" / "file")


def test_table_aligns_wide_and_combining_characters():
    lines = format_table(("class", "n"), [("猫", 1), ("e\u0301", 22), ("a\nb", 3)], numeric=[1]).split("\n")
    assert lines == ["class   n", "猫      1", "e\u0301      22", "a\\nb    3"]
