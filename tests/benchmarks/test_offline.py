import random
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.offline import parts
from benchmarks.offline.install import INDEX, IncompleteError, install
from benchmarks.offline.pack import copy_interpreter, pack_source
from benchmarks.workspace import BenchmarkError, write_json


def bundle_of(content, folder, size=100):
    folder.mkdir()
    (folder / "archive").write_bytes(content)
    return parts.split(folder / "archive", folder, size)


@pytest.mark.parametrize("length", [1, 100, 101, 1234])
def test_parts_that_arrive_one_by_one_in_any_order_give_the_archive(length, tmp_path):
    chance = random.Random(length)
    content, arrivals = chance.randbytes(length), tmp_path / "arrivals"
    checksums = bundle_of(content, tmp_path / "sent")
    assert max((tmp_path / "sent" / name).stat().st_size for name in checksums) <= 100
    missing = list(checksums)
    arrivals.mkdir()
    for name in chance.sample(missing, len(missing)):
        shutil.copy(tmp_path / "sent" / name, arrivals)
        missing.remove(name)
        assert parts.collect(checksums, arrivals, tmp_path / "kept") == missing
        (arrivals / name).unlink()
    parts.join(checksums, tmp_path / "kept", tmp_path / "joined")
    assert (tmp_path / "joined").read_bytes() == content


def test_a_damaged_part_is_named_and_the_sound_ones_are_kept(tmp_path):
    sent, kept = tmp_path / "sent", tmp_path / "kept"
    checksums = bundle_of(random.Random(0).randbytes(300), sent)
    (sent / "02.part").write_bytes((sent / "02.part").read_bytes()[:-1])
    with pytest.raises(BenchmarkError, match=r"^02\.part in .*damaged"):
        parts.collect(checksums, sent, kept)
    assert parts.collect(checksums, tmp_path / "nothing", kept) == ["02.part"]


def test_the_parts_of_an_earlier_bundle_do_not_count(tmp_path):
    earlier, later = bundle_of(b"a" * 150, tmp_path / "earlier"), bundle_of(b"b" * 150, tmp_path / "later")
    assert parts.collect(earlier, tmp_path / "earlier", tmp_path / "kept") == []
    assert parts.collect(later, tmp_path / "nothing", tmp_path / "kept") == ["01.part", "02.part"]


def test_a_bundle_for_another_python_is_refused_before_any_part_is_sent(tmp_path):
    write_json(tmp_path / INDEX, {"python": "3.2", "parts": {"01.part": "0" * 64}})
    with pytest.raises(BenchmarkError, match=f"--python {sysconfig.get_python_version()}"):
        install(tmp_path, tmp_path / "work", tmp_path / "log")


def test_the_index_need_only_come_once(tmp_path):
    write_json(tmp_path / INDEX, {"python": sysconfig.get_python_version(), "parts": {"01.part": "0" * 64}})
    for bundle in (tmp_path, tmp_path / "nothing"):
        with pytest.raises(IncompleteError, match=r"01\.part"):
            install(bundle, tmp_path / "work", tmp_path / "log")


def test_the_launcher_needs_only_the_standard_library(tmp_path):
    pack_source(tmp_path / "benchmarks.pyz")
    write_json(tmp_path / INDEX, {"python": sysconfig.get_python_version(), "parts": {"01.part": "0" * 64}})
    bare = [sys.executable, "-I", "-S", "benchmarks.pyz", "out", "--work", "work"]
    done = subprocess.run(bare, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "benchmarks: of 1 parts, these have yet to arrive: 01.part\n")


def test_the_packed_interpreter_runs_from_another_directory(tmp_path):
    if sys.base_prefix in ("/usr", "/usr/local"):
        with pytest.raises(SystemExit, match="cannot be moved"):
            copy_interpreter(Path(sys.base_prefix), tmp_path / "python")
        return
    copy_interpreter(Path(sys.base_prefix), tmp_path / "python")
    command = [tmp_path / "python/bin/python", "-I", "-c", "import ctypes, ssl, sys; print(sys.prefix)"]
    assert subprocess.check_output(command, text=True).strip() == str(tmp_path / "python")
