"""Builds the kernels once per machine, keeps their object code on disk, and links it into this process."""

import contextlib
import ctypes
import functools
import hashlib
import marshal
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from lamina.backends.cpu.compiler import targets
from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.isa import CODEGEN_ISA, TILING_ISA
from lamina.concurrency import ForkSafeLock
from lamina.cpu_count import count_usable_cores
from lamina.filesystem import atomic_write, get_cache_directory

_PACKAGE_PATH = Path(__file__).parent
_MAX_BUILD_PROCESSES = 4  # each holds a copy of Numba
_DIGEST_BYTES = 32
_link_lock = ForkSafeLock(blocks_fork=False)  # a child process can link again
_addresses: dict[str, int] = {}


def _get_cache_path(directory: Path) -> Path:
    """The name covers all that the code depends on, so a stale file is never found."""
    key = hashlib.sha256(f"{llvmlite.__version__} {binding.get_process_triple()} {TILING_ISA} {CODEGEN_ISA}".encode())
    sources = [path for pattern in ("isa.py", "compiler/*.py", "kernels/*.py") for path in _PACKAGE_PATH.glob(pattern)]
    for source in sorted([*sources, _PACKAGE_PATH.parents[1] / "ops" / "random.py"]):
        key.update(source.read_bytes())
    return directory / "kernels" / f"{TILING_ISA.cpu}-{key.hexdigest()[:20]}.bin"


def build_objects(*target: str) -> dict[str, bytes]:
    """Object code by function name, for this machine or for a `target` given as a triple and a CPU name."""
    shard_count = min(count_usable_cores(), _MAX_BUILD_PROCESSES)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PACKAGE_PATH.parents[2]), *sys.path[1:]])),
        "NUMBA_DISABLE_JIT": "0",
        "NUMBA_OPT": "0",  # the code is optimized once, after linking
    }

    def build_shard(shard: int) -> dict[str, bytes]:
        # Through a file, since start-up code such as sitecustomize may write to standard output.
        output = Path(directory, str(shard))
        command = [sys.executable, "-P", "-m", f"{__package__}.kernels.build", str(output)]
        command += str(shard), str(shard_count), *target
        result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            raise RuntimeError(f"The kernels did not compile:\n{result.stderr.decode(errors='replace')[-4000:]}")
        objects: dict[str, bytes] = marshal.loads(output.read_bytes())
        return objects

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(shard_count) as executor:
        return {name: code for x in executor.map(build_shard, range(shard_count)) for name, code in x.items()}


def _read_cache(path: Path) -> dict[str, bytes] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return marshal.loads(payload) if hashlib.sha256(payload).digest() == digest else None


def _write_cache(path: Path, objects: dict[str, bytes]) -> None:
    payload = marshal.dumps(objects)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temp_path:
        temp_path.write_bytes(hashlib.sha256(payload).digest() + payload)


def _build_with_notice() -> dict[str, bytes]:
    print("lamina: compiling the kernels for this CPU. This happens once.", file=sys.stderr, flush=True)
    return build_objects()


def compile_kernels(directory: str | os.PathLike[str] | None = None) -> Path:
    """Fills the cache ahead of time and returns the file. Point `LAMINA_CACHE` at `directory` to use it."""
    path = _get_cache_path(get_cache_directory() if directory is None else Path(directory))
    if _read_cache(path) is None:
        _write_cache(path, _read_cache(_get_cache_path(get_cache_directory())) or _build_with_notice())
    return path


def _read_or_build(path: Path) -> dict[str, bytes]:
    """Under a file lock, so that MPI ranks and loader workers that start together share one build."""
    from filelock import FileLock

    with FileLock(path.with_name("build.lock")):
        if (objects := _read_cache(path)) is None:
            objects = _build_with_notice()
            with contextlib.suppress(OSError):
                _write_cache(path, objects)
        return objects


@functools.cache
def _link_kernels() -> Any:
    targets.check_executable_memory()  # before compiling, since Numba links what it compiles
    path = _get_cache_path(get_cache_directory())
    objects = _read_cache(path)
    if objects is None:
        # With no writable cache, each process compiles its own.
        with contextlib.suppress(OSError):
            objects = _read_or_build(path)
        objects = objects or _build_with_notice()
    engine = targets.link_objects(objects.values())
    # Never freed: a worker may still be spinning in this code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def get_function_address(function: NativeFunction[...]) -> int:
    if function.symbol not in _addresses:
        with _link_lock.lock:
            _addresses[function.symbol] = _link_kernels().get_function_address(function.symbol)
    return _addresses[function.symbol]
