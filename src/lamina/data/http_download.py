"""Downloads one file over HTTP, with mirrors, retries, progress and a checksum."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from typing import IO

import requests
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from lamina.formatting import escape_control_characters

RETRY_DELAYS_SECONDS = (1.0, 3.0)
TIMEOUT_SECONDS = (10.0, 30.0)  # to connect, and between two reads
LOG_INTERVAL_SECONDS = 5.0
_CHUNK_BYTES = 1 << 16
_TRANSIENT_CLIENT_STATUSES = (408, 429)


class DownloadError(Exception):
    """No URL delivered the file. The message gives the last cause for each."""


def download_file(urls: Sequence[str], checksum: str, file: IO[bytes]) -> None:
    """Fills `file` from the first of `urls` whose data matches `checksum`, which is `[algorithm:]hexdigest`.

    All URLs are tried before any is retried. A failure to write `file` raises its OSError at once.
    """
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    causes: dict[str, str] = {}
    remaining_urls, last_error = list(urls), None
    for delay in 0, *RETRY_DELAYS_SECONDS:
        if remaining_urls:
            time.sleep(delay)
        for url in list(remaining_urls):
            console.print(f"{'Retrying' if url in causes else 'Downloading'} {url}")
            try:
                return _transfer_file(url, checksum, file, console)
            except (requests.RequestException, DownloadError) as error:
                causes[url], last_error = escape_control_characters(_describe_failure(error)), error
                console.print(f"Failed: {causes[url]}")
                if not _is_transient(error):
                    remaining_urls.remove(url)
    raise DownloadError("; ".join(f"{url}: {cause}" for url, cause in causes.items())) from last_error


def _transfer_file(url: str, checksum: str, file: IO[bytes], console: Console) -> None:
    algorithm, _, expected_digest = checksum.rpartition(":")
    digest = hashlib.new(algorithm or "sha256", usedforsecurity=False)
    file.seek(0)
    file.truncate()
    # Without this header, a server may label a .gz file as gzip-encoded, and requests would decompress it.
    with requests.get(url, headers={"Accept-Encoding": "identity"}, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        total_bytes = int(length) if length.isdecimal() else None
        with _report_progress(url.rpartition("/")[2], total_bytes, console) as update_progress:
            for chunk in response.iter_content(_CHUNK_BYTES):
                file.write(chunk)
                digest.update(chunk)
                update_progress(file.tell())
    if digest.hexdigest() != expected_digest:
        content_type = response.headers.get("Content-Type", "an unknown type")
        raise DownloadError(f"wrong checksum (received {decimal(file.tell())} of {content_type})")


@contextmanager
def _report_progress(file_name: str, total_bytes: int | None, console: Console) -> Iterator[Callable[[int], None]]:
    """Yields a function of the bytes received. It draws a bar in a terminal or notebook, and prints lines to a log."""
    if console.is_terminal or console.is_jupyter:
        columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
            task = progress.add_task(file_name, total=total_bytes)
            yield lambda byte_count: progress.update(task, completed=byte_count)
        return
    last_log_time = time.monotonic()

    def log_progress(byte_count: int) -> None:
        nonlocal last_log_time
        if byte_count == total_bytes or time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            amount = f"{byte_count / total_bytes:.0%} of {decimal(total_bytes)}" if total_bytes else decimal(byte_count)
            console.print(f"{file_name}: {amount}")

    yield log_progress


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code >= 500 or error.response.status_code in _TRANSIENT_CLIENT_STATUSES
    return True


def _describe_failure(error: BaseException) -> str:
    """requests and urllib3 wrap the exception that names the cause in several of their own."""
    if isinstance(error, DownloadError):
        return str(error)
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {error.response.reason}"
    prefix = "proxy error: " if isinstance(error, requests.exceptions.ProxyError) else ""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
        if isinstance(error, OSError | HTTPException):  # anything behind it is an exception of the caller
            break
    return prefix + (str(error) or type(error).__name__)
