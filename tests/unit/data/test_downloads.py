import errno
import functools
import hashlib
import http.server
import io
import socket
import tarfile
import tempfile
import threading
from dataclasses import replace

import pytest
from image_files import write_cifar_set, write_idx_set

from lamina.data import http_download, open_data
from lamina.data.readers.downloads import CIFAR_DIRECTORY_NAME, SOURCES, download_dataset
from lamina.errors import DataError


class FlakyHandler(http.server.SimpleHTTPRequestHandler):
    """Answers with each of `failures` in turn, and then with the file."""

    def __init__(self, *arguments, failures, **options):
        self.failures = failures
        super().__init__(*arguments, **options)

    def do_GET(self):
        if "gone/" in self.path or not self.failures:
            super().do_GET()
        elif (failure := self.failures.pop(0)) == "truncated":
            self.send_response(200)
            self.send_header("Content-Length", "2000000")
            self.end_headers()
            self.wfile.write(bytes(1_000_000))
        elif failure != "disconnected":
            self.send_error(failure)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def failures(monkeypatch):
    monkeypatch.setattr(http_download, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "*")
    return []


@pytest.fixture
def served_directory(tmp_path, monkeypatch, failures):
    """The directory of a local server, which is the second mirror of every data set. The first returns 404."""
    directory = tmp_path / "served"
    write_idx_set(directory)
    write_cifar_set(tmp_path / CIFAR_DIRECTORY_NAME)
    with tarfile.open(directory / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / CIFAR_DIRECTORY_NAME, CIFAR_DIRECTORY_NAME)
    (cifar_100 := tmp_path / "cifar-100-binary").mkdir()
    (cifar_100 / "fine_label_names.txt").write_text("apple\nbear\n")
    for name in "train.bin", "test.bin":
        (cifar_100 / name).write_bytes(b"".join(bytes([7, label]) + bytes(3072) for label in (1, 0)))
    with tarfile.open(directory / "cifar-100-binary.tar.gz", "w:gz") as archive:
        archive.add(cifar_100, cifar_100.name)
    handler = functools.partial(FlakyHandler, directory=directory, failures=failures)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}/"
        for name, source in SOURCES.items():
            checksums = {file: hashlib.sha256((directory / file).read_bytes()).hexdigest() for file in source.checksums}
            monkeypatch.setitem(
                SOURCES, name, replace(source, mirrors=(address + "gone/", address), checksums=checksums)
            )
        monkeypatch.setenv("LAMINA_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "first_class"),
    [("mnist", "0"), ("fashion-mnist", "T-shirt/top"), ("cifar10", "kind9"), ("cifar100", "apple")],
)
def test_a_name_is_downloaded_once(served_directory, name, first_class):
    assert open_data(name).classes[0] == first_class
    for path in served_directory.iterdir():
        path.unlink()
    assert open_data(name).parts.keys() == {"train", "test"}


def test_a_wrong_checksum_leaves_nothing(served_directory):
    (served_directory / "train-images-idx3-ubyte.gz").write_bytes(b"changed")
    with pytest.raises(DataError, match=r"wrong checksum.*fetch it yourself"):
        open_data("mnist")
    assert not list((served_directory.parent / "cache/datasets/mnist").iterdir())


def test_a_directory_takes_precedence_over_a_name(served_directory):
    write_idx_set(served_directory.parent / "mnist", count=20)
    assert len(open_data("mnist").train) == 20


def test_torchvision_style_data_sets_download_into_their_root(served_directory):
    from lamina import datasets

    assert len(datasets.FashionMNIST("data", download=True)) == 30
    assert len(datasets.CIFAR10("data", train=False, download=True)) == 10
    assert (served_directory.parent / "data/FashionMNIST/raw/t10k-labels-idx1-ubyte.gz").is_file()


@pytest.mark.parametrize("failure", [503, 429, "truncated", "disconnected"])
def test_transient_failures_are_retried(served_directory, failures, failure, tmp_path):
    failures += [failure, failure]
    for path in download_dataset("mnist", tmp_path / "output"):
        assert path.read_bytes() == (served_directory / path.name).read_bytes()
    assert not failures


@pytest.mark.parametrize(
    ("failure", "attempt_count", "cause"),
    [(403, 1, "HTTP 403 Forbidden"), (503, 3, "HTTP 503"), ("truncated", 3, "1000000 more expected")],
)
def test_the_error_names_the_cause_for_each_mirror(served_directory, failures, tmp_path, failure, attempt_count, cause):
    failures += [failure] * 5
    with pytest.raises(DataError, match=f"gone/.*HTTP 404.*{cause}"):
        download_dataset("cifar10", tmp_path / "output")
    assert len(failures) == 5 - attempt_count
    assert not list((tmp_path / "output").iterdir())


@pytest.mark.parametrize(("is_listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_connection_failures_are_named(failures, monkeypatch, is_listening, cause):
    monkeypatch.setattr(http_download, "TIMEOUT_SECONDS", (5, 0.02))
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        with pytest.raises(http_download.DownloadError, match=cause):
            http_download.download_file([f"http://127.0.0.1:{server.getsockname()[1]}/a"], "md5:0", io.BytesIO())


def test_a_full_disk_is_not_reported_as_a_network_error(served_directory, monkeypatch, tmp_path):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: FullFile())
    with pytest.raises(DataError, match=r"Cannot store.*No space left"):
        download_dataset("mnist", tmp_path / "output")


def test_progress_reaches_a_log(served_directory, capsys, tmp_path):
    download_dataset("cifar10", tmp_path / "output")
    output = capsys.readouterr()
    assert "cifar-10-binary.tar.gz: 100%" in output.err
    assert not output.out


def test_an_inaccessible_file_is_not_downloaded_again(served_directory, tmp_path):
    (path := tmp_path / "train-images-idx3-ubyte.gz").symlink_to(path)
    with pytest.raises(DataError, match="Cannot access"):
        download_dataset("mnist", tmp_path)
    assert path.is_symlink()
