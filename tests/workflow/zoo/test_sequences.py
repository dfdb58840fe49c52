"""Random sequences of commands, with faults between and within them, against a model of what must hold.

Every file says which version of its group it belongs to, so a mix shows in the contents alone.
`ZOOFUSE_SEQUENCES=1000` runs that many.
"""

import hashlib
import json
import os
import random
import shutil
from concurrent.futures import Executor
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

import pytest

from tests.sites import Site, tiny_model, with_external_weights, with_renamed_output
from workflow.store import MissingError, StoreError
from workflow.store.folder import FolderStore
from workflow.zoo import POINTER, DamagedError, Zoo
from workflow.zoo.pointer import is_locked, move

SEQUENCES, STEPS = int(os.environ.get("ZOOFUSE_SEQUENCES", 12)), 25
GROUPS = {
    "a": ("nets/a.onnx",),
    "b": ("nets/b.onnx",),
    "weighted": ("weighted/model.onnx", "weighted/w.bin"),
    "translator": ("t5/encoder.onnx", "t5/decoder.onnx", "t5/tokenizer.json"),
    "pair": ("pair/model.onnx", "pair/head.onnx", "pair/w.bin"),
}
REQUESTS = ("survey", "list", "stat", "download", "read", "sha256", "write", "upload", "swap", "delete")


def content(group, path, version):
    if not path.endswith(".onnx"):
        return f"{path} {version}".encode().ljust(1024)
    model = tiny_model()
    model.doc_string = f"{path} {version}"
    has_weights = GROUPS[group][-1].endswith(".bin")
    return with_external_weights(model, "w.bin")[0] if has_weights else model.SerializeToString()


CONTENTS = {(path, n): content(group, path, n) for group, paths in GROUPS.items() for path in paths for n in range(4)}
VERSIONS = {(path, hashlib.sha256(data).hexdigest()): version for (path, version), data in CONTENTS.items()}


def whole_groups(hashes):
    """The version of each group that is there. It fails on a part of one, or a mix."""
    found = {}
    for group, paths in GROUPS.items():
        versions = {VERSIONS[path, hashes[path]] if path in hashes else None for path in paths}
        # Only a graph says which weights it reads, so one of a new pair comes alone if the other cannot be fetched.
        assert len(versions - {None} if group == "pair" else versions) <= 1, f"{group} is mixed or in part: {versions}"
        found |= {} if None in versions else {group: versions.pop()}
    return found


class Tripwire:
    """Makes one request of a command go wrong."""

    def __init__(self, patch):
        self.countdown, self.action, self.is_inside, self.is_dead = None, None, False, False
        for name in REQUESTS:
            patch.setattr(FolderStore, name, self._guarded(getattr(FolderStore, name)))

    def _guarded(self, request):
        def guarded(*arguments):
            if self.is_dead:
                raise StoreError("killed")
            if self.countdown is None or self.is_inside:
                return request(*arguments)
            self.countdown, self.is_inside = self.countdown - 1, True
            try:
                return self.action(lambda: request(*arguments)) if self.countdown == -1 else request(*arguments)
            finally:
                self.is_inside = False

        return guarded

    def refuse(self, _):
        raise StoreError("refused")

    def lose_reply(self, request):
        request()
        raise StoreError("no reply")

    def kill(self, _):
        self.is_dead = True
        raise StoreError("killed")


class World:
    def __init__(self, folder, seed, tripwire):
        self.site = Site(folder, {"url": f"{folder}/models"}, {"url": f"{folder}/published"})
        self.store, self.host = self.site.zoo.store, folder / "served/zoo"
        self.chance, self.tripwire = random.Random(seed), tripwire
        self.source, self.broken, self.damaged = {}, set(), set()
        self.may_go, self.may_leave_the_host, self.holds_may_change = set(), set(), False
        self.manifest, self.published, self.held, self.served = None, {}, {}, {}
        self.is_undisturbed, self.is_pruning = True, False
        for group in GROUPS:
            self.write(group, 0)
        self.run()
        self.look()

    def command(self, *arguments):
        result = self.site.command(*arguments)
        print(*arguments, "->", result.exit_code, result.stderr.strip()[-200:])
        return result

    def only(self):
        graph = self.chance.choice([path for paths in GROUPS.values() for path in paths if path.endswith(".onnx")])
        other = self.chance.choice(list(GROUPS.values()))[0]
        return self.chance.choice(
            [[], ["--only", f"zoo/{graph}"], ["--only", f"zoo/{graph}", "--only", f"zoo/{other}"]]
        )

    # What happens to the source and the store

    def write(self, group, version):
        for path in GROUPS[group]:
            self.site.source.write(path, CONTENTS[path, version])
        self.source[group] = version
        self.broken.discard(group)

    def change(self):
        self.write(self.chance.choice(list(GROUPS)), self.chance.randrange(4))

    def change_and_break(self):
        self.write(group := self.chance.choice(list(GROUPS)), self.chance.randrange(4))
        self.site.source.write(self.chance.choice([path for path in GROUPS[group] if ".onnx" in path]), b"<html>")
        self.broken.add(group)

    def break_the_interface(self):
        """`VERSIONS` lacks this content, so the next look fails if it is ever published."""
        self.site.source.write(*GROUPS["a"], with_renamed_output(tiny_model()).SerializeToString())
        self.broken.add("a")

    def remove(self):
        group = self.chance.choice([group for group in GROUPS if group != "a"])
        if group == "b":
            self.site.source.delete(*GROUPS[group])
        else:
            shutil.rmtree(self.site.folder / "models" / GROUPS[group][0].partition("/")[0], ignore_errors=True)
        self.source.pop(group, None)
        self.broken.discard(group)
        if self.is_pruning:
            self.may_go.add(group)

    def damage_an_artifact(self):
        if keys := sorted(self.site.stored("artifacts")):
            self.damaged.add(key := self.chance.choice(keys))
            if self.chance.random() < 0.5:
                self.store.delete(key)
            else:
                self.store.write(key, bytes(self.store.stat(key).size))

    def damage_the_pointer(self):
        self.store.write(POINTER, b"") if self.chance.random() < 0.5 else self.store.delete(POINTER)

    def leave_an_empty_note(self):
        self.store.write(f"pending/{self.chance.randbytes(32).hex()}.json", b"")

    # Commands

    def run(self, *arguments):
        if "--prune" in arguments:
            self.may_go, self.is_pruning = self.may_go | (GROUPS.keys() - self.source.keys()), True
        exit_code = self.command("run", *arguments).exit_code
        if self.is_undisturbed and arguments in ((), ("--prune",)) and exit_code != 2:
            self.look()
            for group in (GROUPS.keys() if arguments else self.source.keys()) - self.held.keys() - self.broken:
                assert self.published.get(group) == self.source.get(group), f"{group} is behind its source"
                assert all(self.site.zoo.holds(file) for file in self.files() if file.path[4:] in GROUPS[group])

    def run_some(self):
        self.run(*self.chance.choice([["--force"], ["--prune"]]), *self.only())

    def run_with_a_mount_lost(self):
        folder, away = self.site.folder / "models/nets", self.site.folder / "away"
        folder.rename(away)
        folder.symlink_to("nowhere")
        self.tripwire.countdown = None
        self.may_go |= GROUPS.keys() - self.source.keys()
        self.command("run", "--prune")
        folder.unlink()
        away.rename(folder)

    def rollback(self):
        self.holds_may_change = True
        if prune := self.chance.choice([[], ["--prune"]]):
            self.may_go |= GROUPS.keys() - {"a"}  # That one is in every manifest.
        self.command("rollback", *prune, *self.chance.choice([[], [], ["--original"]]), *self.only())

    def release(self):
        self.holds_may_change = True
        self.command("release", *self.only())

    def gc(self):
        keep, before = self.chance.randint(1, 3), []
        if self.is_undisturbed:
            with suppress(DamagedError):
                before = list(islice(Zoo(self.store).history(), keep))
        # An earlier gc that kept fewer, and was stopped, may have left manifests without their files.
        intact = [file for manifest in before for file in self.files(manifest) if self.site.zoo.holds_intact(file)]
        self.command("gc", "--keep", str(keep))
        for manifest in before:
            assert Zoo(self.store).manifest(manifest.id) == manifest
        assert all(map(self.site.zoo.holds_intact, intact))

    def check(self):
        is_damaged = self.is_undisturbed and not self.is_intact()
        assert self.command("check").exit_code == 1 or not is_damaged

    def repair(self):
        self.command("check", "--repair")

    def pull(self):
        exit_code = self.command("pull", str(self.host.parent)).exit_code
        if self.is_undisturbed and self.is_intact():
            self.look()
            assert (exit_code, self.served) == (0, self.published)

    # What must hold

    def files(self, manifest=None):
        return [file for entry in (manifest or self.manifest).entries for file in entry.all_files]

    def current(self):
        with suppress(DamagedError):
            return Zoo(self.store).published()

    def is_intact(self):
        return (manifest := self.current()) and all(map(self.site.zoo.holds_intact, self.files(manifest)))

    def look(self):
        if manifest := self.current():
            self._look_at(manifest)
        files = [path for path in self.host.rglob("*") if path.is_file() and not path.name.endswith(".run.json")]
        hashes = {str(path.relative_to(self.host)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        served = whole_groups(hashes)
        assert self.served.keys() - served.keys() <= self.may_leave_the_host, "the host lost a model"
        self.may_leave_the_host = (self.may_leave_the_host & served.keys()) | (GROUPS.keys() - self.published.keys())
        self.served = served

    def _look_at(self, manifest):
        hashes = {}
        for file in self.files(manifest):
            assert hashes.setdefault(file.path.removeprefix("zoo/"), file.sha256) == file.sha256, "two versions"
            assert file.key in self.damaged or self.site.zoo.holds_intact(file), f"{file.path} is lost"
        published = whole_groups(hashes)
        held_paths = {model.removeprefix("zoo/") for model in manifest.held}
        held = {group: published.get(group) for group, paths in GROUPS.items() if held_paths.intersection(paths)}
        assert self.published.keys() - published.keys() <= self.may_go, "the zoo lost a model"
        assert self.holds_may_change or held == self.held, "a hold was broken"
        assert not self.manifest or manifest.sequence >= self.manifest.sequence, "the history lost its end"
        self.may_leave_the_host |= GROUPS.keys() - published.keys()
        self.manifest, self.published, self.held = manifest, published, held
        # A command that was killed may have left a manifest, which a repair then takes for the latest.
        zoo = Zoo(self.store)
        if all(zoo.manifest(other).parent != manifest.id for other in zoo.manifest_ids()) and self.is_undisturbed:
            self.may_go, self.holds_may_change, self.is_pruning = set(), False, False

    # Sequences

    def meanwhile(self, request):
        """Something else happens, whole, between two requests. Writers would wait for gc's lease."""
        others = [self.change, self.change, self.remove, self.check]
        if not self.is_leased():
            others += [self.run, self.run, self.rollback, self.release, self.gc, self.gc, self.repair]
        print("meanwhile:", (other := self.chance.choice(others)).__name__)
        other()
        self.look()
        return request()

    def is_leased(self):
        with suppress(DamagedError, MissingError):
            return is_locked(self.site.zoo.pointer()[0])

    def step(self):
        events = [*[self.change] * 6, self.change_and_break, self.remove, self.damage_an_artifact]
        events += [self.break_the_interface, self.damage_the_pointer, self.leave_an_empty_note]
        commands = [*[self.run] * 6, self.run_some, self.run_with_a_mount_lost, *[self.pull] * 3, *[self.gc] * 2]
        commands += [*[self.rollback] * 2, *[self.release] * 2, self.check, self.repair]
        step = self.chance.choice(events + commands + [self.repair] * (0 if self.current() else 30))
        print(step.__name__, self.source, self.broken)
        wire = self.tripwire
        if step in commands and self.chance.random() < 0.6:
            wire.action = self.chance.choice([wire.refuse, wire.lose_reply, wire.kill, self.meanwhile, self.meanwhile])
            wire.countdown, self.is_undisturbed = self.chance.randrange(self.chance.choice([10, 30, 50])), False
            print("with", wire.action.__name__, "at request", wire.countdown)
        step()
        wire.countdown, wire.is_dead, self.is_undisturbed = None, False, True
        if self.is_leased():  # Two minutes pass.
            move(self.site.zoo, *self.site.zoo.pointer(), locked_until=datetime.now(UTC))
        self.look()

    def recover(self):
        """The manual's way out of anything."""
        for group in list(self.broken):
            self.write(group, self.source[group])
        self.repair()
        self.holds_may_change = True
        assert self.command("release").exit_code == 0
        self.run("--prune")
        self.gc()
        self.pull()
        assert self.served == self.published == self.source
        findings = json.loads(self.command("check", "--json").stdout)["findings"]
        assert [finding for finding in findings if finding["state"] != "stray"] == []


class InOrder(Executor):
    """So that a seed gives the same requests each time."""

    def __init__(self, _):
        pass

    def map(self, function, *arguments):
        return map(function, *arguments, strict=False)


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_no_sequence_loses_or_mixes_a_model(in_memory, untried, monkeypatch, seed):
    monkeypatch.setattr("workflow.store.ThreadPoolExecutor", InOrder)
    monkeypatch.setattr("workflow.serving.pull.AT_ONCE", 1)
    monkeypatch.setattr("tempfile.tempdir", str(in_memory))
    world = World(in_memory, seed, Tripwire(monkeypatch))
    for _ in range(STEPS):
        world.step()
    world.recover()
