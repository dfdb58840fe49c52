"""Fails each file operation of a pull in turn, and looks at the host as a server would."""

import builtins
import errno
import fcntl
import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from tests.manifests import entry
from tests.sites import Site
from workflow.records.manifest import Manifest
from workflow.serving import grounds, stand_in
from workflow.serving import pull as pulling
from workflow.serving.bundle import PLAIN
from workflow.serving.triton import TRITON
from workflow.spec.errors import WorkflowError

pytestmark = pytest.mark.slow

CHANGES = {
    os: ("open", "mkdir", "rmdir", "link", "unlink", "rename", "replace", "chmod", "chown", "utime", "fsync"),
    io: ("open",),
    builtins: ("open",),
    fcntl: ("flock",),
    shutil: ("copyfile",),
    stand_in: ("exchange",),
}
LOOKS = {os: ("stat", "lstat", "scandir", "pathconf")}
LOOK_STRIDE = 1 if os.environ.get("ZOOFUSE_THOROUGH") else 11
"""Looks outnumber changes several times over."""
USERS_FILE = "notes.txt"


@pytest.fixture
def folder_site(in_memory):
    return Site(in_memory, {"url": f"{in_memory}/models"}, {"url": f"{in_memory}/published"})


def versions(site, scene):
    """The entries before and after, in groups that must change as one."""

    def weighted(name, version):
        return [entry(site, f"zoo/{name}/model.onnx", version, {f"zoo/{name}/weights.bin": version})]

    def translator(version):
        tokenizer = {"zoo/t5/tokenizer.json": version}
        return [entry(site, f"zoo/t5/{part}.onnx", version, side_files=tokenizer) for part in ("encoder", "decoder")]

    return {
        "an update": [(weighted("a", b"1"), weighted("a", b"2"))],
        "a family": [(translator(b"1"), translator(b"2"))],
        "one comes and one goes": [([], weighted("new", b"2")), (weighted("gone", b"1"), [])],
        "weights move out": [([entry(site, "zoo/a/model.onnx", b"1")], weighted("a", b"2"))],
    }[scene]


class Host:
    def __init__(self, site, scene, layout):
        self.store, self.layout, self.groups = site.zoo.store, layout, versions(site, scene)
        self.top, self.root = site.folder / "host", site.folder / "host/served"
        self.before, self.after = ([one for group in self.groups for one in group[side]] for side in (0, 1))
        self.root.mkdir(parents=True)
        self.pull(self.before)
        (self.root / USERS_FILE).write_bytes(b"mine")
        self._template = shutil.copytree(self.top, site.folder / "template")

    def reset(self):
        shutil.rmtree(self.top)
        shutil.copytree(self._template, self.top)

    def pull(self, entries):
        return pulling.pull(Manifest.empty().holding(entries, (), ()), "cpu", self.store, self.root, self.layout)

    def files_of(self, entries):
        pieces = {path: piece for one in entries for path, piece in self.layout.bundle(one).pieces.items()}
        return {path: getattr(one, "content", None) or self.store.read(one.key)[0] for path, one in pieces.items()}

    def files(self):
        paths = (path for path in self.root.rglob("*") if path.is_file() and not path.name.startswith(".zoofuse-"))
        return {str(path.relative_to(self.root)): path.read_bytes() for path in paths}

    def assert_whole(self, may_be_absent=False):
        found = self.files()
        assert found.pop(USERS_FILE) == b"mine"
        for before, after in self.groups:
            old, new = self.files_of(before), self.files_of(after)
            held = {path: found.pop(path) for path in old | new if path in found}
            graphs = {self.layout.bundle(one).graph for one in before + after}
            if may_be_absent:  # A graph that is there has only its own version around it.
                assert (
                    any(
                        held.items() <= version.items() and version.keys() - held.keys() <= graphs
                        for version in (old, new)
                    )
                    or not graphs & held.keys()
                )
            else:
                assert held in (old, new)
        assert found == {}
        assert [path for path in self.root.glob(".*") if path.is_dir()] == []

    def assert_next_pull_finishes(self):
        assert self.pull(self.after).failed == {}
        assert self.files() == self.files_of(self.after) | {USERS_FILE: b"mine"}
        assert [path.name for path in self.top.rglob(".*")] == [".zoofuse-pull.json"]
        assert all(any(path.iterdir()) for path in self.root.rglob("*") if path.is_dir())
        assert self.pull([]).failed == {}  # It still knows what it wrote.
        assert self.files() == {USERS_FILE: b"mine"}


@contextmanager
def failing(operations, step, lasting):
    """Yields the names of the operations that it made fail. Once all of them fail, the disk is as a kill leaves it."""
    steps, failed = count(), []

    def guard(name, operation, is_counted):
        def guarded(*arguments, **options):
            if (lasting and failed) or (is_counted and next(steps) == step):
                failed.append(f"{name}{arguments}")
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return operation(*arguments, **options)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pulling, "AT_ONCE", 1)
        for kind in (CHANGES, LOOKS):
            for module, names in kind.items():
                for name in names:
                    patch.setattr(module, name, guard(name, getattr(module, name), kind is operations))
        yield failed


def each_failure(host, operations, lasting, stride=1):
    """Yields what the pull reported, or None if it raised."""
    for step in count(0, stride):
        host.reset()
        result = None
        with failing(operations, step, lasting) as failed, suppress(OSError, WorkflowError):
            result = host.pull(host.after)
        if not failed:
            assert step > 20
            return
        print(step, failed[0])
        yield result


SCENES = [
    ("an update", PLAIN),
    ("a family", PLAIN),
    ("one comes and one goes", PLAIN),
    ("a family", TRITON),
    ("weights move out", TRITON),
]
scenes = pytest.mark.parametrize(("scene", "layout"), SCENES, ids=lambda value: getattr(value, "name", value))


@scenes
@pytest.mark.parametrize(
    ("operations", "lasting", "stride"),
    [(CHANGES, False, 1), (CHANGES, True, 1), (LOOKS, False, LOOK_STRIDE)],
    ids=["a change fails", "killed", "a look fails"],
)
def test_each_model_is_wholly_old_or_wholly_new(folder_site, scene, layout, operations, lasting, stride):
    host = Host(folder_site, scene, layout)
    for result in each_failure(host, operations, lasting, stride):
        host.assert_whole()
        if result and not result.failed:
            assert host.files() == host.files_of(host.after) | {USERS_FILE: b"mine"}
        host.assert_next_pull_finishes()


@pytest.mark.parametrize(("scene", "layout"), [SCENES[1], SCENES[4]], ids=["plain", "triton"])
@pytest.mark.parametrize("lasting", [False, True], ids=["a change fails", "killed"])
def test_on_a_disk_that_cannot_swap_folders_nothing_is_mixed(folder_site, monkeypatch, scene, layout, lasting):
    def refuse(*_):
        raise stand_in.UnsuitedError

    monkeypatch.setattr(stand_in.StandIn, "switch", refuse)
    host = Host(folder_site, scene, layout)
    for _ in each_failure(host, CHANGES, lasting):
        host.assert_whole(may_be_absent=lasting)
        host.assert_next_pull_finishes()


@pytest.mark.parametrize("lasting", [False, True], ids=["a change fails", "killed"])
def test_with_no_room_beside_the_destination_the_swap_is_prepared_within_it(folder_site, monkeypatch, lasting):
    host = Host(folder_site, "an update", PLAIN)
    places = grounds._workspaces
    monkeypatch.setattr(grounds, "_workspaces", lambda home: (folder_site.path, places(home)[1]))  # A file is there.
    for _ in each_failure(host, CHANGES, lasting):
        served = {path: content for path, content in host.files().items() if path.startswith("zoo/")}
        assert served in (host.files_of(host.before), host.files_of(host.after))
        host.assert_next_pull_finishes()


def test_pulls_at_the_same_time_take_turns(folder_site):
    """In this layout the destination itself is swapped, and with it the lock."""
    host = Host(folder_site, "a family", TRITON)
    with ThreadPoolExecutor(4) as pool:
        assert [result.failed for result in pool.map(host.pull, [host.after, host.before] * 20)] == [{}] * 40
    host.assert_whole()
    host.assert_next_pull_finishes()
