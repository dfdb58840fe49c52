"""Has onnxruntime load what `fuse` wrote, before it takes its place. The large weights are not read."""

import multiprocessing
import os
import re
import signal
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import fusions
from fusions.backends import BACKENDS
from fusions.precisions import FULL
from fusions.recipe import DEFAULT_PROVIDER, precisions_of
from workflow.trial.child import KILL_SIGNALS, MAX_ATTEMPTS, describe_exit

_CUSTOM_OPERATOR = re.compile(r"(?<![\w.])(?!com\.microsoft:)[\w.-]+:\w+\(-1\) is not a registered function/op")
# onnxruntime looks for kernels last, when it has checked every name, type and shape.
_NO_KERNEL = "NOT_IMPLEMENTED"
_HOST = BACKENDS[DEFAULT_PROVIDER]
"""What the check loads with, whatever the target."""


class LoadError(Exception):
    """onnxruntime loads the source, and not the result."""


@dataclass
class LoadCheck:
    source: Path
    provider: str
    precision: str = FULL
    caveats: list[str] = field(default_factory=list)
    _source_errors: dict[str, str] = field(default_factory=dict)

    def __call__(self, result: Path) -> None:
        """Raises LoadError for a fault of ours, and ModelError if the source is as bad."""
        skeleton, target = fusions.with_weights_as_inputs(result), BACKENDS[self.provider]
        is_foreign = target is not _HOST
        lacking = {name.removeprefix("ms::") for name in target.kernels if not _HOST.has(name)}
        lacks_type = self.precision not in precisions_of(DEFAULT_PROVIDER)
        # The higher levels rewrite a graph for the CPU. A source that loads only with none sets the same bar.
        for level in ("ORT_ENABLE_BASIC" if is_foreign else "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
            ours = _error(skeleton, level)
            if not ours or (_NO_KERNEL in ours and (lacks_type or lacking & set(re.findall(r"(\w+)\(1\)", ours)))):
                return
            if level not in self._source_errors:
                self._source_errors[level] = _error(self.source, level)
            if not (theirs := self._source_errors[level]):
                raise LoadError(f"onnxruntime does not load the result: {ours}")
        if _CUSTOM_OPERATOR.search(ours) and _CUSTOM_OPERATOR.search(theirs):
            self.caveats = [f"like its source, it loads only with a library of custom operators: {theirs}"]
        elif is_foreign and _NO_KERNEL in ours and _NO_KERNEL in theirs:
            self.caveats = [f"like its source, it needs a kernel that the CPU provider lacks: {theirs}"]
        else:
            raise fusions.ModelError(f"onnxruntime does not load {self.source.name}, fused or not: {theirs}")


def _error(model: Path | bytes, level: str) -> str:
    """Why the model does not load, or nothing. Loading can crash, so a child does it.

    Raises ChildProcessError, which blames no rewrite, if every attempt is killed or runs out of memory.
    """
    for _ in range(MAX_ATTEMPTS):
        status, message = _load_in_subprocess(model, level)
        if -status not in KILL_SIGNALS and "bad_alloc" not in message:
            return message
    raise ChildProcessError(f"the load check failed in all {MAX_ATTEMPTS} attempts: {message}")


def _load_in_subprocess(model: Path | bytes, level: str) -> tuple[int, str]:
    """Return the subprocess's exit status and its error message."""
    # A new interpreter would add a third to the time of a whole `fuse`. Only on Linux is a fork safe.
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_send_load_error, args=(writer, model, level), daemon=True)
    with reader:
        with writer:
            process.start()
        try:
            return 0, reader.recv()
        except EOFError:
            process.join()
            assert process.exitcode is not None
            return process.exitcode, describe_exit(process.exitcode)
        finally:
            process.kill()
            process.join()


def _send_load_error(writer: Connection, model: Path | bytes, level: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the command's handler
    writer.send(_load(model, level))


def _load(model: Path | bytes, level: str) -> str:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        ort.InferenceSession(model, options, providers=[_HOST.ort_provider], enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no other base
        return str(error).strip() or type(error).__name__
    return ""
