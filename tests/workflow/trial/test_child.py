import os
import select
import subprocess
import sys

import pytest

from workflow.trial.child import Child, ChildError, MachineFaultError, borrow

pytestmark = pytest.mark.slow


@pytest.fixture
def child():
    child = Child(timeout=60)
    yield child
    child.stop()


@pytest.mark.parametrize(
    ("code", "kind", "cause"),
    [
        ("import ctypes, os; os.write(2, b'last words'); ctypes.string_at(0)", "crash", r"SIGSEGV.*last words"),
        ("raise SystemExit(3)", "crash", "status 3"),
    ],
)
def test_a_death_is_an_error_and_the_next_call_works(child, code, kind, cause):
    with pytest.raises(ChildError, match=cause) as caught:
        child.call("builtins:exec", code)
    assert caught.value.kind == kind
    assert child.call("math:sqrt", 9) == 3


MACHINE_FAULTS = [
    ("os.kill(os.getpid(), signal.SIGKILL)", "lack of memory"),
    ("os.kill(os.getpid(), signal.SIGTERM)", "SIGTERM"),
    ("bytearray(2**60)", "out of memory"),
]


@pytest.mark.parametrize(("statement", "cause"), MACHINE_FAULTS)
def test_a_machine_fault_is_retried_and_is_never_a_child_error(child, tmp_path, statement, cause):
    marker = tmp_path / "marker"
    marker.touch()
    child.call("builtins:exec", f"import os, signal\nif os.path.exists(p := '{marker}'): os.remove(p); {statement}")
    assert (marker.exists(), child.machine_fault) == (False, None)
    with pytest.raises(MachineFaultError, match=cause):
        child.call("builtins:exec", f"import os, signal; {statement}")
    assert cause in child.machine_fault


def test_a_probe_that_asks_for_too_much_memory_is_only_refused(child):
    with child.probe(60), pytest.raises(ChildError, match="MemoryError"):
        child.call("builtins:bytearray", 2**60)
    assert child.machine_fault is None


def test_a_machine_fault_does_not_quote_standard_error(child):
    with pytest.raises(MachineFaultError) as caught:
        child.call("builtins:exec", "import os; os.write(2, b'row 4711'); os.kill(os.getpid(), 9)")
    assert "4711" not in str(caught.value) + child.machine_fault


def test_a_probe_that_is_always_killed_is_no_machine_fault(child):
    with child.probe(60), pytest.raises(ChildError, match="SIGKILL"):
        child.call("builtins:exec", "import os; os.kill(os.getpid(), 9)")
    assert (child.machine_fault, child.has_lost_a_probe) == (None, True)


def test_a_hang_is_stopped(child):
    pid = child.call("os:getpid")
    child.timeout = 0.2
    with pytest.raises(ChildError, match="hung"):
        child.call("time:sleep", 1000)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_child_is_reused_only_while_the_search_path_holds(monkeypatch, tmp_path):
    def pid(reuse=True):
        with borrow(60, reuse=reuse) as child:
            return child.call("os:getpid")

    first = pid()
    assert pid() == first
    monkeypatch.syspath_prepend(tmp_path)
    assert first != pid() != pid(reuse=False)


def test_a_child_stuck_in_native_code_dies_with_a_killed_parent(tmp_path):
    fifo = tmp_path / "alive"
    os.mkfifo(fifo)
    stuck = f"import ctypes; held = open({str(fifo)!r}, 'w'); ctypes.PyDLL(None).sleep(100)"  # keeps the GIL
    code = f"from workflow.trial.child import Child; Child(100).call('builtins:exec', {stuck!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as parent, fifo.open() as alive:
        parent.kill()
        assert select.select([alive], [], [], 30)[0], "the child still holds the pipe"
