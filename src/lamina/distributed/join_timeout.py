"""Ends a rank that waits too long for the others to join the job.

MPI_Init has no timeout, and MPICH's launcher ignores a rank that exits before calling it. The waiting rank is blocked
in native code, so a separate process keeps the time.
"""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lamina.errors import SettingsError

TIMEOUT_VARIABLE = "LAMINA_JOIN_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 300, 1_000_000
# Its standard input closes if the rank dies, so it never outlives the rank.
_WATCHDOG_SOURCE = """
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
timeout, process_id, signal_number, message = sys.argv[1:]
reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
reader.start()
reader.join(float(timeout))
if reader.is_alive():
    print(message, file=sys.stderr, flush=True)
    time.sleep(0.1)  # the launcher drops output that it has not forwarded yet
    os.kill(int(process_id), int(signal_number))
"""


def _read_timeout() -> float:
    setting = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        timeout = float(setting)
    except ValueError:
        timeout = math.nan
    if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise SettingsError(
            f"{TIMEOUT_VARIABLE} must be a number of seconds above 0 and at most {_MAX_TIMEOUT_SECONDS}, "
            f"not {setting!r:.80}."
        )
    return timeout


@contextmanager
def join_timeout_scope(rank: int, rank_count: int) -> Iterator[None]:
    """Kills this process if the block exceeds the timeout. The launcher then ends the other ranks."""
    timeout = _read_timeout()
    message = (
        f"Error: Rank {rank} waited {timeout:g} s for all {rank_count} ranks to join the job. One has probably exited "
        f"before joining. If they only start slowly, set {TIMEOUT_VARIABLE} to more seconds."
    )
    arguments = timeout, os.getpid(), int(getattr(signal, "SIGKILL", signal.SIGTERM)), message
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
