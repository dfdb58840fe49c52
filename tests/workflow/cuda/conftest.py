import pytest

from workflow.trial.child import Child


@pytest.fixture
def gpu(mock_gpu, monkeypatch):
    """Gives new processes a mock GPU that computes, and takes its switches: `gpu(MOCK_MEMORY=4096)`."""

    def plug_in(**switches):
        for name, value in (mock_gpu.environment() | {"MOCK_COMPUTE": 1} | switches).items():
            monkeypatch.setenv(name, str(value))

    plug_in()
    return plug_in


@pytest.fixture
def on_gpu(gpu):
    """Calls a function of `serving.py` in a process that has the mock GPU."""
    child = Child(120)
    yield lambda function, *arguments: child.call(f"tests.workflow.cuda.serving:{function}", *arguments)
    child.stop()
