"""A Hugging Face repository, read only: `hf://owner/name`, with an optional `@revision` and folder."""

import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import httpx2 as httpx
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, logging

from workflow.spec.location import TIMEOUT, Location
from workflow.store.base import Item, MissingError, StoreError, Survey, UnavailableError, local_failure
from workflow.store.patience import Patience

CAUSES = {
    errors.GatedRepoError: "access is denied: the repository is gated, so accept its terms and set HF_TOKEN",
    errors.DisabledRepoError: "the repository has been disabled",
    errors.RevisionNotFoundError: "the repository has no such revision",
    errors.RepositoryNotFoundError: "there is no such repository, or it is private and HF_TOKEN does not open it",
    errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE is set",
    errors.FileMetadataError: "the server does not answer as the Hub does; check HF_ENDPOINT and any proxy",
}

T = TypeVar("T")
_timeout = ContextVar("timeout", default=TIMEOUT)


class HubStore:
    def __init__(self, location: Location) -> None:
        self.location, self.url = location, location.url
        try:
            uri = hub.parse_hf_uri(location.url)
        except errors.HfUriError:
            raise StoreError(f"{self.url}: expected hf://owner/repository[@revision][/folder]") from None
        if uri.is_bucket:
            raise StoreError(f"{self.url}: a bucket has no commits; name a repository")
        self._repo: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type}
        self._revision = location.commit or uri.revision
        self._prefix = f"{uri.path_in_repo}/" if uri.path_in_repo else ""
        self._patience = Patience(location.patience)
        _set_up_client()

    def survey(self) -> Survey:
        commit = self._ask("", lambda: hub.repo_info(**self._repo, revision=self._revision).sha)
        tree = self._ask("", lambda: list(hub.list_repo_tree(**self._repo, recursive=True, revision=commit)))
        items = [
            Item(file.path.removeprefix(self._prefix), file.lfs.sha256 if file.lfs else file.blob_id, file.size)
            for file in tree
            if isinstance(file, hub.RepoFile) and file.path.startswith(self._prefix)
        ]
        return Survey(replace(self.location, commit=commit), items)

    def stat(self, key: str) -> Item:
        found = self._ask(key, lambda: hub.get_hf_file_metadata(hub.hf_hub_url(**self._at(key))))
        return Item(key, found.etag or "", found.size or 0)

    def download(self, key: str, path: Path) -> None:
        # The hub's own cache would keep a copy of every model on every worker.
        def download() -> None:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                Path(hub.hf_hub_download(**self._at(key), local_dir=folder)).replace(path)

        self._ask(key, download)

    def _at(self, key: str) -> dict[str, Any]:
        return self._repo | {"filename": self._prefix + key, "revision": self._revision}

    def _ask(self, key: str, request: Callable[[], T]) -> T:
        def translated() -> T:
            _timeout.set(self.location.timeout)
            try:
                return request()
            except Exception as error:  # The client lets its HTTP library's errors through.
                raise _failure(f"{self.url}/{key}".removesuffix("/"), error) from None

        return self._patience.retrying(translated)


def _failure(where: str, error: BaseException) -> StoreError:
    """In our own words: the library's may repeat the token, or a signed address."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _failure(where, error.__cause__)
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return MissingError(f"{where}: no such file")
    if isinstance(error, errors.HfHubHTTPError) and "expired" in (error.server_message or "").lower():
        return StoreError(f"{where}: HF_TOKEN has expired; renew it")
    for kind, cause in CAUSES.items():
        if isinstance(error, kind):
            return StoreError(f"{where}: {cause}")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 404:
            return MissingError(f"{where}: no such file")
        if status in (408, 429) or status >= 500:
            return UnavailableError(f"{where}: the Hub answered HTTP {status}")
        hint = "; access is denied: check HF_TOKEN" if status in (401, 403) else ""
        return StoreError(f"{where}: the Hub answered HTTP {status}{hint}")
    if isinstance(error, httpx.LocalProtocolError | UnicodeEncodeError):
        return StoreError(f"{where}: HF_TOKEN holds a character that cannot be sent")
    if isinstance(error, httpx.TimeoutException):
        return UnavailableError(f"{where}: the Hub's answer timed out")
    if isinstance(error, httpx.TransportError) and "CERTIFICATE" in str(error):
        return StoreError(f"{where}: the server's certificate is not trusted")
    if isinstance(error, httpx.TransportError | errors.XetDownloadError | ConnectionError):
        return UnavailableError(f"{where}: the connection to the Hub failed")
    return local_failure(where, error)


@cache
def _set_up_client() -> None:
    def bound(request: httpx.Request) -> None:
        """Apply the store's `timeout`. The library's is none for a listing, and else from an HF_HUB_* variable."""
        request.extensions["timeout"] = httpx.Timeout(_timeout.get()).as_dict()

    hooks = {"request": [*hub.get_session().event_hooks["request"], bound]}
    hub.set_client_factory(lambda: httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=None))
    disable_progress_bars()
    logging.set_verbosity(logging.CRITICAL)  # Its warnings hold signed addresses.
