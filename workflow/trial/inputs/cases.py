"""The inputs on which the original has run, each with its outputs as the reference."""

import math
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from workflow.trial.child import ChildError
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.signature import Signature
from workflow.trial.spool import Spool, Ticket

InputShapes = dict[str, tuple[int, ...]]
Kind = Literal["sample", "ordinary", "far-fetched", "irregular"]
"""Nobody may ever send a `far-fetched` input, such as a mask that hides everything. An `irregular` one is far-fetched
in its shapes: an axis is empty, or differs from those that it usually equals."""

PATIENCE, LEAST_PATIENCE = 30, 20.0
"""A made-up case counts as hung after this many times the slowest case so far, but not before so many seconds."""
MOST_HANGS = 2


@dataclass(frozen=True)
class Summary:
    """What is remembered of one output tensor."""

    shape: tuple[int, ...]
    checksum: int
    glimpse: np.ndarray
    """Its first few values."""
    has_nan: bool
    is_non_finite: bool
    """It holds a NaN or +inf, or only -inf. Some -inf among finite values are masked logits."""


@dataclass(eq=False)
class Case:
    name: str
    kind: Kind
    shapes: InputShapes
    outputs: dict[str, Summary]
    seconds: float
    stored_feeds: Ticket
    stored_request: Ticket
    stored_reference: Ticket
    timed: bool = False
    calibrates: bool = False
    """It is a sample for calibration. The other samples are held out, for judging."""
    odd_mask: bool = False
    """Its masks may leave a query with no key, for which the original may have no answer but NaN."""
    may_refuse: bool = False
    """A candidate may raise an error: it broadcasts between axes that the model names alike, or `violates_padding`."""
    violates_padding: bool = False
    """Its mask is not padded on the right, although `padding: right` is set."""
    stored_fill_independent_positions: Ticket | None = None
    """If it has an additive mask: for each output, where the original's result is the same for every finite fill."""

    @property
    def feeds(self) -> Feeds:
        """An array for each input."""
        return self.stored_feeds.read()

    @property
    def request(self) -> dict[str, Any]:
        """The feeds as onnxruntime takes them, with sequences as lists and maps as dicts."""
        return self.stored_request.read()

    @property
    def reference(self) -> dict[str, Any]:
        return self.stored_reference.read()

    @property
    def is_plausible(self) -> bool:
        return self.kind in ("sample", "ordinary")


class Cases:
    def __init__(self, signature: Signature, run: Callable[[dict[str, Any], Kind, float], dict], spool: Spool) -> None:
        """`run` takes a request, its kind and a limit in seconds, and raises ChildError if the original refuses it."""
        self._wrapped = {port.name: port for port in signature.inputs if port.containers}
        self._run, self._spool = run, spool
        self._hangs = 0
        self.kept: list[Case] = []
        self.notes: list[str] = []
        self.refusal = ChildError("", "")
        """Why the last attempt failed."""

    def add(self, name: str, feeds: Feeds, kind: Kind = "ordinary") -> Case | None:
        if case := self.attempt(name, feeds, kind):
            self.kept.append(case)
        return case

    def attempt(self, name: str, feeds: Feeds, kind: Kind = "ordinary") -> Case | None:
        """The case, if the original runs on it. It is not kept."""
        if self._hangs >= (MOST_HANGS if self.kept else 1):  # each further attempt could cost as long
            return None
        request, start = self.request(feeds), time.monotonic()
        try:
            reference = self._run(request, kind, math.inf if kind == "sample" else self.patience)
        except ChildError as error:
            self.refusal = error
            if error.kind == "hang":
                self._hangs += 1
                self.notes.append(f"`{name}` is not used: the original hung on it")
            return None
        seconds = time.monotonic() - start
        stored = self._spool.put(feeds)
        stored_request = self._spool.put(request) if self._wrapped else stored
        outputs = summarise(reference)
        return Case(name, kind, shapes_of(feeds), outputs, seconds, stored, stored_request, self._spool.put(reference))

    def request(self, feeds: Feeds) -> dict[str, Any]:
        return {name: self._wrapped[name].wrap(x) if name in self._wrapped else x for name, x in feeds.items()}

    def at(self, shapes: InputShapes) -> Case | None:
        return next((case for case in self.kept if case.shapes == shapes), None)

    @property
    def patience(self) -> float:
        """The seconds after which a run on made-up values counts as hung."""
        return max(PATIENCE * max((case.seconds for case in self.kept), default=math.inf), LEAST_PATIENCE)

    @property
    def timed(self) -> list[Case]:
        return [case for case in self.kept if case.timed]

    @property
    def samples(self) -> list[Case]:
        return [case for case in self.kept if case.kind == "sample"]

    @property
    def for_calibration(self) -> list[Case]:
        return [case for case in self.samples if case.calibrates]

    @property
    def held_out(self) -> list[Case]:
        return [case for case in self.samples if not case.calibrates]

    @property
    def regular(self) -> list[Case]:
        return [case for case in self.kept if case.kind != "irregular"]


def shapes_of(feeds: Feeds) -> InputShapes:
    return {name: value.shape for name, value in feeds.items()}


def elements(shapes: InputShapes) -> int:
    return max(map(math.prod, shapes.values()), default=0)


def tensors(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Outputs as plain tensors: sequences and maps are taken apart, and an absent optional has none."""
    flat: dict[str, np.ndarray] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            flat |= tensors({f"{name}[{n}]": item for n, item in enumerate(value)})
        elif isinstance(value, dict):
            flat |= {f"{name}.keys": np.array(list(value)), f"{name}.values": np.array(list(value.values()))}
        elif value is not None:
            flat[name] = np.asarray(value)
    return flat


def summarise(outputs: Mapping[str, Any]) -> dict[str, Summary]:
    summaries = {}
    for name, value in tensors(outputs).items():
        content = np.ascontiguousarray(value.astype(str) if value.dtype.kind == "O" else value)
        maximum = value.max() if value.dtype.kind == "f" and value.size else 0.0
        checksum = zlib.crc32(content.ravel().view(np.uint8).data)
        summaries[name] = Summary(
            value.shape, checksum, value.flat[:64], math.isnan(maximum), not math.isfinite(maximum)
        )
    return summaries
