"""Downloads weights into the Hugging Face hub's cache, and verifies them on every use."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lamina.errors import ModelError
from lamina.filesystem import atomic_write
from lamina.formatting import escape_control_characters

_FILE_NAME = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class HubFile:
    """The weights file of a repository. Without `revision` and `sha256`, the hub reports both at the first download."""

    repository: str
    revision: str | None
    sha256: str | None

    def fetch(self) -> Path:
        """The verified file. It is downloaded if the cached copy is absent or fails its checksum."""
        try:
            path = self._find_cached_file()
            if path is None:
                with self._explain_download_errors("are not in the cache"):
                    path = self._download(force=False)
            # Even a fresh path may link to a corrupt blob that the client found in its cache.
            if not self._is_intact(path):
                with self._explain_download_errors(f"in {path} fail their SHA-256 checksum"):
                    path = self._download(force=True)
                    if not self._is_intact(path):
                        raise ValueError("the downloaded file fails its SHA-256 checksum")
        except OSError as error:
            raise ModelError(
                f"The cached weights {self.repository} cannot be read: {error}. "
                "Fix the path or its permissions, or set HF_HUB_CACHE to another directory."
            ) from error
        return path

    @property
    def _cache_directory(self) -> Path:
        # Follows the cache's documented layout: importing the hub's client takes longer than labeling a photo.
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}").expanduser()

    def _get_snapshot_path(self, revision: str) -> Path:
        return self._cache_directory / "snapshots" / revision / _FILE_NAME

    def _find_cached_file(self) -> Path | None:
        try:
            revision = self.revision or (self._cache_directory / "refs" / "main").read_text("utf-8").strip()
            path = self._get_snapshot_path(revision)
            path.stat()  # Unlike is_file, this raises if the file is inaccessible.
        except FileNotFoundError:
            return None
        return path

    def _is_intact(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == (self.sha256 or self._get_reported_sha256(path))

    def _get_reported_sha256(self, path: Path) -> str:
        """The hub's checksum of a cached file. The cache names each blob by it, unless it cannot make symlinks."""
        if path.is_symlink():
            return path.readlink().name
        revision = path.parent.name
        record_path = self._cache_directory / f"{revision}.sha256"
        try:
            return record_path.read_text("utf-8", errors="replace")
        except FileNotFoundError:
            from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with self._explain_download_errors("have no cached checksum"):
            sha256 = str(get_hf_file_metadata(hf_hub_url(self.repository, _FILE_NAME, revision=revision)).etag)
            with atomic_write(record_path) as temporary_path:
                temporary_path.write_text(sha256, "utf-8")
        return sha256

    def _download(self, force: bool) -> Path:
        from huggingface_hub import constants, hf_hub_download

        # The environment's value overrides the `etag_timeout` argument, and a huge one overflows in the socket layer.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        return Path(
            hf_hub_download(
                self.repository, _FILE_NAME, revision=self.revision, force_download=force, library_name="lamina"
            )
        )

    @contextmanager
    def _explain_download_errors(self, condition: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # The client raises OSError, ValueError and the errors of its HTTP library.
            url = f"https://huggingface.co/{self.repository}/resolve/{self.revision or 'main'}/{_FILE_NAME}"
            if self.revision:
                usage = f"save it as {self._get_snapshot_path(self.revision)}"
            else:
                architecture = self.repository.partition("/")[2].partition(".")[0]
                usage = f"pass it to models.create({architecture!r}, pretrained=PATH) or to `lamina train --weights`."
            raise ModelError(
                f"The weights {self.repository} {condition}, and the download failed: {_describe_cause(error)}\n"
                f"Fix that and try again, or download {url} on another machine and {usage}"
            ) from error


def _describe_cause(error: BaseException) -> str:
    """The client wraps each failed request in an error that only advises checking the connection."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if type(error) in (LocalEntryNotFoundError, ValueError) and error.__cause__:
        error = error.__cause__
    return escape_control_characters(f"{type(error).__name__}: {' '.join(str(error).split())}")
