"""All that it takes to open a store."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

Addressing = Literal["auto", "path", "virtual"]
Kind = Literal["s3", "hf", "folder"]

PATIENCE = 150.0
"""Seconds. It outlasts an outage of two minutes."""
TIMEOUT = 30.0


def kind_of(url: str) -> Kind:
    return "s3" if url.startswith("s3://") else "hf" if url.startswith("hf://") else "folder"


def tidy_url(url: str, folder: Path) -> str:
    """One spelling for each store. A path is relative to `folder`. Raises `ValueError`."""
    scheme, separator, rest = url.strip().partition("://")
    scheme, parts = scheme.lower(), [part for part in rest.split("/") if part]
    if scheme == "file" or not (separator or scheme.startswith(("s3:", "hf:"))):
        return str(local_path(unquote(rest) if separator else url, folder))
    if scheme not in ("s3", "hf"):
        raise ValueError("expected s3://bucket/prefix, hf://owner/repository or a folder")
    if scheme == "s3" and not (parts and re.fullmatch(r"[\w.-]+", parts[0])):
        raise ValueError("expected s3://bucket/prefix; a server's address goes in `endpoint` or AWS_ENDPOINT_URL")
    if scheme == "hf" and (len(parts) < 2 or re.search("[:@]", parts[0])):
        raise ValueError("expected hf://owner/repository")
    return f"{scheme}://{'/'.join(parts)}"


def local_path(text: str | Path, folder: Path) -> Path:
    """A path as a config in that folder means it, wherever the command runs."""
    # Links stay as they are: in a Kubernetes ConfigMap, they lead to another folder in every pod.
    return Path(os.path.normpath(folder / os.path.expanduser(text)))  # noqa: PTH111 (pathlib's raises for `~name`)


@dataclass(frozen=True)
class Location:
    url: str
    """`s3://bucket/prefix`, `hf://owner/repository`, or a folder's real path."""
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    addressing: Addressing = "auto"
    anonymous: bool = False
    requester_pays: bool = False
    kms_key: str | None = None
    commit: str | None = None
    """The commit at which a Hugging Face repository is read."""
    patience: float = PATIENCE
    """For how many seconds a request is tried again."""
    timeout: float = TIMEOUT
    """After how many seconds of silence one try has failed."""

    @classmethod
    def of(cls, url: str, **settings: Any) -> "Location":
        """From a URL or a folder as people type it. Raises `ValueError`."""
        url = tidy_url(url, Path.cwd())
        return cls(os.path.realpath(url) if kind_of(url) == "folder" else url, **settings)

    @property
    def kind(self) -> Kind:
        return kind_of(self.url)
