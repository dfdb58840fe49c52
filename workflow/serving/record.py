"""`.zoofuse-pull.json`: which files in a destination a pull wrote, and for which published entry."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from workflow.paths import is_file
from workflow.records.manifest import RelativePath
from workflow.serving.bundle import Layout
from workflow.spec.errors import RefusedError
from workflow.store import Store, sha256

RECORD = ".zoofuse-pull.json"

Hashes = dict[str, str]
"""The SHA-256 of each file, by its path in the destination."""


class PublishedVersion(BaseModel):
    """The files of one model, as a manifest gave them."""

    target: str
    is_sole_target: bool
    """The manifest had no other target."""
    hashes: dict[RelativePath, str]


class Pulled(BaseModel):
    graph: RelativePath
    weights: tuple[RelativePath, ...]
    paths: tuple[RelativePath, ...]
    family: str = ""
    """The same for all the models that work together."""
    versions: tuple[PublishedVersion, ...] = ()
    """One, or the new and the old while an update is unfinished. Empty in a record of 0.1."""


class Seen(BaseModel):
    sha256: str = ""
    stamp: str = ""
    """The file's size and times when it had that hash, so that it need not be read again."""
    theirs: bool = False
    """It was there, with the right content, before any pull."""
    incoming: str = ""
    """The hash of the file that a pull is about to put there."""


class Record(BaseModel):
    zoos: dict[str, dict[str, Pulled]] = {}
    """The models of each zoo that is pulled here, by `get_zoo_key`."""
    files: dict[RelativePath, Seen] = {}

    @classmethod
    def read(cls, root: Path) -> "Record":
        try:
            return cls.model_validate_json((root / RECORD).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise RefusedError(f"{root / RECORD} is damaged; pull into a new folder") from None

    def hash_file(self, root: Path, path: str) -> str | None:
        """Return the file's SHA-256, or None if it is absent. It is read only if its stamp has changed."""
        file, seen = root / path, self.files.get(path)
        if not is_file(file):
            return None
        return seen.sha256 if seen and seen.stamp and seen.stamp == get_stamp(file) else sha256(file)

    def has_hashes(self, root: Path, hashes: Hashes) -> bool:
        return all(self.hash_file(root, path) == expected for path, expected in hashes.items())

    def find_family_hashes(self, root: Path, zoo_key: str, model: str, target: str | None) -> Hashes | None:
        """Return the hashes of `model` and its family, if `root` holds them intact as they were pulled for `target`."""
        models = self.zoos.get(zoo_key, {})
        if model not in models:
            return None
        family, hashes = models[model].family, Hashes()
        for pulled in (one for name, one in models.items() if name == model or (family and one.family == family)):
            intact = (one for one in self._list_hashes(pulled, target) if self.has_hashes(root, one))
            if (member_hashes := next(intact, None)) is None:
                return None
            hashes |= member_hashes
        return hashes

    def _list_hashes(self, pulled: Pulled, target: str | None) -> list[Hashes]:
        """`target=None` stands for a zoo's only target."""
        if target is not None:
            return [version.hashes for version in pulled.versions if version.target == target]
        if pulled.versions:
            return [version.hashes for version in pulled.versions if version.is_sole_target]
        return [{path: self.files.get(path, Seen()).sha256 for path in pulled.paths}]


def get_zoo_key(store: Store, layout: Layout) -> str:
    """Models are recorded under this key, so that pulling another zoo into the same directory does not remove them."""
    return f"{store.url} {layout.name}"


def get_stamp(file: Path) -> str:
    """Empty if it cannot be had, which only means that the file is read again."""
    try:
        status = file.stat()
    except OSError:
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
