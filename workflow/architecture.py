"""Which CPU architecture may serve a model. Imports only the standard library at run time, for `open_model`.

onnxruntime's float32 CPU kernels differ between architectures only in rounding. Its quantized and 16-bit kernels are
different algorithms, so a verification on one architecture does not bound their error on another.
"""

import platform
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workflow.records.verdict import Verdict

RUN_FILE_KEY = "required_architecture"
"""In a `.run.json`. Absent if the model may run on any architecture."""
ARCHITECTURES = ("x86_64", "aarch64", "ppc64le", "s390x", "riscv64", "loongarch64")
ALIASES = {"amd64": "x86_64", "x64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}
QUANTIZED_OPERATOR = re.compile(r"NBits|Integer|Quantize|Dequantize|QLinear|QGemm|QAttention|QMoE")


class ArchitectureError(RuntimeError):
    """The model was verified on a CPU architecture whose kernels differ from this machine's."""


def normalize_architecture(name: str) -> str:
    """Return the name that Linux's `uname -m` uses. macOS, Windows and Docker have others."""
    name = name.strip().lower()
    return ALIASES.get(name, name)


def get_host_architecture() -> str:
    return normalize_architecture(platform.machine())


def get_required_architecture(verdict: "Verdict") -> str | None:
    """Return the only architecture that may serve the published file, or None if any may."""
    winner = verdict.winner
    if not winner or winner.recipe.provider == "cuda":  # A plug-in's provider may compute on the CPU.
        return None
    # A float32 build of a quantized source has quantized kernels too.
    if winner.recipe.precision == "fp32" and not any(map(QUANTIZED_OPERATOR.search, winner.report.operators_after)):
        return None
    architecture = verdict.architecture or (verdict.device and _infer_architecture(verdict.device))
    return normalize_architecture(architecture) or None


def describe_architecture_mismatch(required: str | None, actual: str) -> str | None:
    """Return why a host of architecture `actual` must not serve the model and the remedy, or None if it may."""
    if required in (None, actual):
        return None
    return (
        f"it was verified on {required}, and its quantized or 16-bit kernels compute different results on {actual}; "
        f"serve it on {required}, or publish it from {actual} workers with `zoofuse run --force`"
    )


def check_host_architecture(model_name: str, required: str | None) -> None:
    """Raise `ArchitectureError` unless this machine may serve the model. `required` is from its `.run.json`."""
    if mismatch := describe_architecture_mismatch(required, get_host_architecture()):
        raise ArchitectureError(f"cannot open {model_name}: {mismatch}")


def _infer_architecture(device: str) -> str:
    """For entries without `architecture`.

    Their `device` is the `model name` in /proc/cpuinfo or else `platform.machine()`. Linux gives every x86 processor a
    model name, and an Arm processor either none or "ARMv8 Processor".
    """
    if normalize_architecture(device) in ARCHITECTURES:
        return device
    return "aarch64" if re.search(r"\b(ARMv[89]|Neoverse|Cortex)", device, re.IGNORECASE) else "x86_64"
