"""Path expansion, the cache directory, and atomic file writes."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

_MAX_STEM_LENGTH = 60  # characters of up to four bytes, so that the temporary name fits the usual 255-byte limit


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. A name such as `~scan.png`, for which `Path.expanduser` raises, is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_cache_directory() -> Path:
    """`LAMINA_CACHE`, else the user's cache directory. It may not exist yet."""
    return expand_user_path(os.environ.get("LAMINA_CACHE") or platformdirs.user_cache_dir("lamina", appauthor=False))


def prepare_output_path(path: str | os.PathLike[str]) -> Path:
    """Expands `path` and creates its parent directories."""
    target = expand_user_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def path_exists(path: str | os.PathLike[str]) -> bool:
    """Whether `path` has a directory entry, even a dangling link.

    Raises OSError if that is unknown, as after a permission or I/O error, for which `Path.exists` returns False.
    """
    try:
        os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` once it is complete and synced.

    Only this process can open the temporary path, and must not rename or unlink it. An existing file keeps its
    permissions, and a directory, a device or a pipe is never replaced.
    """
    target = Path(path)
    try:
        target_mode = target.stat().st_mode
    except FileNotFoundError:
        target_mode = None
    if target_mode is not None and not stat.S_ISREG(target_mode):
        raise OSError(errno.EINVAL, "it is a directory or a device, not a file", os.fspath(target))
    named_path = target.with_name(f".{target.name[:_MAX_STEM_LENGTH]}.{os.urandom(4).hex()}.part")
    try:
        with _open_unnamed_file(target.parent) as unnamed_path:
            temp_path = unnamed_path or named_path
            yield temp_path
            with temp_path.open("rb+") as file:  # Windows flushes only what is open for writing
                os.fsync(file.fileno())
            if unnamed_path:
                try:
                    os.link(unnamed_path, named_path, follow_symlinks=True)
                except PermissionError:  # hard links are unsupported, or denied by a sandbox
                    shutil.copyfile(unnamed_path, named_path)
        if target_mode is not None:
            with suppress(OSError):  # the file system has no permissions
                named_path.chmod(stat.S_IMODE(target_mode) | stat.S_IWUSR)
        named_path.replace(target)
    finally:
        named_path.unlink(missing_ok=True)


@contextmanager
def _open_unnamed_file(directory: Path) -> Iterator[Path | None]:
    """Yields the path of an O_TMPFILE file, which the kernel frees if the process is killed; None if unsupported."""
    with ExitStack() as stack:
        unnamed_path = None
        with suppress(AttributeError, OSError):
            descriptor = os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
            stack.callback(os.close, descriptor)
            candidate = Path(f"/proc/self/fd/{descriptor}")
            candidate.open("rb+").close()  # /proc may not be mounted
            unnamed_path = candidate
        yield unnamed_path
