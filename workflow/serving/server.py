"""The onnxruntime that will serve what is pulled. A model that is not safe on it is not pulled."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from workflow.compatibility import release, too_old
from workflow.records.manifest import Entry
from workflow.serving.bundle import Bundle, Layout
from workflow.spec.errors import RefusedError, WorkflowError

TRITON_BUNDLES = {
    "24.12": "1.20",
    "25.11": "1.23",
    "26.02": "1.24",
    "26.03": "1.24",
    "26.07": "1.27",
    "26.08": "1.28",
    "26.09": "1.30",
    "26.10": "1.30",
    "26.11": "1.31",
    "26.12": "1.31",
}
"""The onnxruntime in each of these releases of Triton's container. One in between has at least the one before it."""


@dataclass(frozen=True)
class Server:
    name: str
    onnxruntime: str
    advice: str = ""
    """How to name another server, where this one is a guess."""

    @classmethod
    def named(cls, runtime: str | None, triton: str | None) -> "Server | None":
        if runtime and triton:
            raise RefusedError("give either --runtime or --triton: a release of Triton stands for its onnxruntime")
        try:
            return _triton(triton) if triton else _runtime(runtime) if runtime else None
        except ValueError as error:
            raise RefusedError(str(error)) from None

    @classmethod
    def oldest_triton(cls) -> "Server":
        advice = "if yours is a later Triton, say which with --triton, or its onnxruntime with --runtime"
        return replace(_triton(min(TRITON_BUNDLES)), advice=advice)

    @classmethod
    def installed(cls) -> "Server | None":
        """Read as text: it has wheels of many names, and importing it would double the time of a pull."""
        package = find_spec("onnxruntime")
        source = Path(package.origin).read_text() if package and package.origin else ""
        if not (version := re.search(r'^__version__ = "(.+)"', source, re.MULTILINE)):
            return None
        return cls("this environment", version[1], "if another will serve it, give its version with --runtime")

    def guarding(self, layout: Layout) -> Layout:
        """The same layout, for only those models that this server can be given."""

        def bundle(entry: Entry) -> Bundle:
            verified_on = entry.verdict.versions.get("onnxruntime")
            if entry.verdict.status != "original" and (cause := too_old(self.name, self.onnxruntime, verified_on)):
                raise WorkflowError("; ".join(filter(None, (cause, self.advice))))
            return layout.bundle(entry)

        return replace(layout, bundle=bundle)


def _runtime(version: str) -> Server:
    if release(version)[0] != 1:
        raise ValueError(f"{version} is no version of onnxruntime; a release of Triton goes in --triton")
    return Server("your server", version)


def _triton(name: str) -> Server:
    year_and_month = re.match(r"r?(\d\d\.\d\d)(\D|$)", name.strip())
    earlier = [known for known in TRITON_BUNDLES if year_and_month and known <= year_and_month[1]]
    if not earlier:
        raise ValueError(f"--triton takes a container's release from {min(TRITON_BUNDLES)} on, and not '{name}'")
    known = max(earlier)
    advice = "" if known in name else f"if {name} has a later one, give that with --runtime"
    return Server(f"Triton {known}", TRITON_BUNDLES[known], advice)
