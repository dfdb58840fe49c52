"""An unreadable path is an error, and never taken for an absent one."""

import ast
import errno
import os
from pathlib import Path

import pytest

from workflow import paths
from workflow.planning.samples import read_samples
from workflow.spec.errors import ConfigError
from workflow.store import Location, StoreError, open_source, open_store

QUERIES = [
    paths.exists,
    paths.is_file,
    paths.is_directory,
    paths.is_symlink,
    paths.is_mount_point,
    paths.list_directory,
    paths.iter_files,
    paths.iter_directories,
]

SWALLOWING_CALLS = {
    *("exists", "is_file", "is_dir", "is_symlink", "is_mount", "glob", "rglob", "iglob", "walk"),
    *("lexists", "isfile", "isdir", "islink", "ismount"),
}
"""In pathlib, os.path, os and glob, these return False or skip a directory on any OSError."""


def find_swallowing_calls(source):
    """Return the line and name of each use, including a reference such as `filter(Path.is_file, ...)`."""
    uses = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("paths", "ast"):
            uses.append((node.lineno, node.attr))
        elif isinstance(node, ast.ImportFrom) and node.module in ("os", "os.path", "posixpath", "glob"):
            uses += [(node.lineno, alias.name) for alias in node.names]
    return sorted(use for use in uses if use[1] in SWALLOWING_CALLS)


def test_swallowing_calls_are_found():
    source = "from os.path import isdir\npaths.exists(a) or a.exists()\nfilter(Path.is_file, a.glob('*'))"
    assert find_swallowing_calls(source) == [(1, "isdir"), (2, "exists"), (3, "glob"), (3, "is_file")]


def test_no_call_swallows_io_errors():
    root = Path(paths.__file__).parent
    modules = [path for path in paths.iter_files(root) if path.suffix == ".py"]
    uses = [
        f"{module.relative_to(root)}:{line}: {name}"
        for module in modules
        for line, name in find_swallowing_calls(module.read_text())
    ]
    assert not uses, "use workflow.paths instead of:\n" + "\n".join(uses)


def make_unreadable(monkeypatch, unreadable_path, names=("stat", "lstat", "scandir")):
    def wrap(function):
        def fail_for_path(path, *arguments, **options):
            if str(path) == str(unreadable_path):
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return function(path, *arguments, **options)

        return fail_for_path

    for name in names:
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: query.__name__)
def test_a_query_distinguishes_absent_from_unreadable(query, tmp_path, monkeypatch):
    def run_query(path):
        result = query(path)
        return result if isinstance(result, bool) else list(result)

    (tmp_path / "file").touch()
    make_unreadable(monkeypatch, tmp_path / "unreadable")
    assert not run_query(tmp_path / "absent")
    assert not run_query(tmp_path / "file/absent")
    with pytest.raises(OSError, match="Input/output error"):
        run_query(tmp_path / "unreadable")


def test_an_unreadable_pointer_is_not_overwritten(tmp_path, monkeypatch):
    store = open_store(Location(str(tmp_path)))
    store.write("current.json", b"published")
    make_unreadable(monkeypatch, tmp_path / "current.json")
    with pytest.raises(StoreError, match="Input/output error"):
        store.swap("current.json", b"first", None)
    assert store.read("current.json")[0] == b"published"


@pytest.mark.parametrize("names", [("stat", "lstat"), ("scandir",)])
def test_an_unreadable_directory_is_not_listed_as_empty(tmp_path, monkeypatch, names):
    store = open_store(Location(str(tmp_path)))
    store.write("manifests/a", b"")
    make_unreadable(monkeypatch, tmp_path / "manifests", names)
    with pytest.raises(StoreError, match="Input/output error"):
        store.list("manifests")
    with pytest.raises(StoreError, match="Input/output error"):
        open_source(store.location).survey()


@pytest.mark.parametrize("unreadable_path", ["more", "more/b.txt"])
def test_unreadable_samples_are_not_skipped(tmp_path, monkeypatch, unreadable_path):
    (tmp_path / "more").mkdir()
    for name in ("a.txt", "more/b.txt"):
        (tmp_path / name).write_text("text")
    make_unreadable(monkeypatch, tmp_path / unreadable_path)
    with pytest.raises(ConfigError, match=f"{unreadable_path} cannot be read"):
        read_samples(tmp_path)
