"""The hub's real client against a local server."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from lamina import models
from lamina.errors import ModelError
from lamina.models.hub import HubFile

CONTENT, REVISION = bytes(range(256)) * 8, "ab" * 20
SHA256 = hashlib.sha256(CONTENT).hexdigest()
PINNED, UNPINNED = HubFile("timm/net.tag", REVISION, SHA256), HubFile("timm/net.tag", None, None)


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.status)
        for header in ("X-Repo-Commit", REVISION), ("ETag", f'"{SHA256}"'), ("Content-Length", len(CONTENT)):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.paths, server.status, server.content = [], 200, CONTENT
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_ETAG_TIMEOUT": 600,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_pinned_revision_is_downloaded_once(hub):
    assert PINNED.fetch().read_bytes() == CONTENT
    assert set(hub.paths) == {f"/timm/net.tag/resolve/{REVISION}/model.safetensors"}
    hub.paths.clear()
    assert PINNED.fetch().read_bytes() == CONTENT and not hub.paths


@pytest.mark.parametrize("disable_symlinks", [False, True])
@pytest.mark.parametrize("file", [PINNED, UNPINNED])
def test_a_corrupt_cached_file_is_replaced(hub, file, disable_symlinks, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", disable_symlinks)
    file.fetch().write_bytes(CONTENT[:-4] + bytes(4))
    assert file.fetch().read_bytes() == CONTENT
    hub.paths.clear()
    assert file.fetch().read_bytes() == CONTENT and not hub.paths


def test_a_corrupt_blob_is_not_reused_after_its_link_is_deleted(hub):
    path = PINNED.fetch()
    path.write_bytes(bytes(len(CONTENT)))
    path.unlink()
    assert PINNED.fetch().read_bytes() == CONTENT


@pytest.mark.parametrize("file", [PINNED, UNPINNED])
def test_a_corrupt_download_is_never_returned(hub, file):
    hub.content = bytes(len(CONTENT))
    for _ in range(2):
        with pytest.raises(ModelError, match="downloaded file fails its SHA-256"):
            file.fetch()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_the_error_gives_the_http_status(hub, status):
    hub.status = status
    with pytest.raises(ModelError, match=rf"download failed: \w+: .*\b{status}\b"):
        models.create("resnet18", pretrained=True)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_the_offline_remedy_works(hub, is_corrupt, monkeypatch):
    if is_corrupt:
        PINNED.fetch().write_bytes(b"")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE") as caught:
        PINNED.fetch()
    assert ("checksum" in str(caught.value)) == is_corrupt
    path = Path(re.search("save it as (.*)", str(caught.value))[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(CONTENT)
    assert PINNED.fetch() == path


def test_an_unreadable_file_is_not_treated_as_absent(hub):
    path = PINNED.fetch()
    path.unlink()
    path.symlink_to(path.name)  # Unlike permission bits, a symlink loop also stops the superuser.
    hub.paths.clear()
    with pytest.raises(ModelError, match="cannot be read"):
        PINNED.fetch()
    assert not hub.paths


def test_a_huge_timeout_does_not_overflow(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    assert PINNED.fetch().read_bytes() == CONTENT
