"""What the cases exercise. Agreement on an output that is always empty, or on a branch never taken, shows nothing."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from workflow.trial.child import ChildError
from workflow.trial.edits.graph import Graph, Node, own_name, raw_bytes, reads_values
from workflow.trial.edits.probes import gated_parts, switch_of, with_switches
from workflow.trial.inputs.cases import Case, Summary, elements, summarise
from workflow.trial.inputs.values import Style
from workflow.trial.verify.reference import Reference

SEARCHED = {
    "fresh values": Style(),
    "values from 0 to 1": Style(tame=True, integers=1),
    "zeros": Style(amplitude=0, integers=0),
    **{f"values around {mean}": Style(offset=mean, amplitude=abs(mean) / 2) for mean in (1, -1, 10, -10, 128, -128)},
    **{f"values times {amplitude}": Style(amplitude=amplitude) for amplitude in (0.1, 4, 16, 100, 1000)},
    **{f"values around {mean}": Style(offset=mean, amplitude=abs(mean) / 2) for mean in (1000, -1000)},
}
"""Where to look for inputs that show more, mildest first."""
ADVICE = "put a sample beside the model that does, as an .npz file with an array for each input"


class Evidence:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._device = reference, reference.device
        graph = reference.graph
        # An output that follows from the inputs' shapes alone is meant to be constant.
        varying = graph.downstream((port.name for port in reference.signature.inputs), reads_values)
        self._silent = [port for port in reference.signature.outputs if port.name in varying]
        self._silent = [port for port in self._silent if not has_varying_values(port.name, reference.cases.kept)]
        self._parts = gated_parts(graph, reference.maker.having("data", "ids", "cache", "category", "rate"))
        self._unreached = list(self._parts)
        if self._parts:
            self._switched = self._device.edited(reference.exact, with_switches(graph, self._parts))
        for case in sorted(reference.cases.regular, key=lambda case: (self._is_one_token(case), elements(case.shapes))):
            self._probe(case)
        for case in self._search():
            before = len(self._silent), len(self._unreached)
            cases = [*reference.cases.kept, case]
            self._silent = [port for port in self._silent if not has_varying_values(port.name, cases)]
            self._probe(case)
            if (len(self._silent), len(self._unreached)) != before:
                reference.cases.kept.append(case)

    def gap(self, candidate: Graph, folder: Path) -> str | None:
        """What the cases cannot show about a candidate, whose weights are in that folder."""
        if self._silent:
            name = self._silent[0].name
            return f"`{name}` is empty or the same on every input tried, so none exercises it: {ADVICE}"
        reached = set().union(*(values for last, values in self._parts.items() if last not in self._unreached))
        unseen = set().union(*(self._parts[last] for last in self._unreached)) - reached
        names = set(map(own_name, unseen))
        kept = {_content(node, candidate, folder) for node in candidate.nodes if own_name(node.output[0]) in names}
        graph, home = self._reference.graph, self._reference.baseline.path.parent
        for node in graph.nodes:
            if node.output[0] in unseen and _content(node, graph, home) not in kept:
                where = f"the {node.op_type} that gives `{own_name(node.output[0])}`"
                return f"{where} is changed, and no input tried lets it reach an output: {ADVICE}"
        return None

    def _is_one_token(self, case: Case) -> bool:
        """Such a case is cheap, but attends to nothing, and leaves much for the next."""
        lengths = [case.shapes[name][-1:] for name in self._reference.maker.having("ids")]
        return set(lengths) == {(1,)}

    def _search(self) -> Iterator[Case]:
        reference = self._reference
        bases = {str(case.shapes): case for case in (reference.small, reference.cases.timed[0])}
        for label, style in SEARCHED.items():
            for flipped in (False, True) if reference.maker.having("switch", "choice") else (False,):
                for base in bases.values():
                    if not self._silent and not self._unreached:
                        return
                    feeds = reference.maker.feeds(base.shapes, replace(style, flipped=flipped, from_sample=False))
                    name = f"{base.name}, {label}{', other branch' if flipped else ''}"
                    if case := reference.cases.attempt(name, feeds, "far-fetched"):
                        yield case

    def _probe(self, case: Case) -> None:
        """Strike off the parts whose zeroing changes this case's outputs."""
        if not self._unreached or (intact := self._zeroing(case, ())) is None:
            return
        if self._zeroing(case, self._unreached) != intact:
            self._unreached = [last for last in self._unreached if self._zeroing(case, [last]) == intact]

    def _zeroing(self, case: Case, zeroed: Iterable[str]) -> object:
        """A digest of the outputs, or None if the model then fails."""
        switches = {switch_of(last): np.array(last in zeroed) for last in self._parts}
        with suppress(ChildError), self._device.within(self._reference.cases.patience):
            outputs = summarise(self._device.native.run(self._switched, case.request | switches))
            return [(output.shape, output.checksum) for output in outputs.values()]
        return None


def select_summaries(output_name: str, case: Case) -> list[Summary]:
    """Return the summaries of the non-empty tensors of an output, which may be a sequence or a map."""
    prefixes = () if output_name in case.outputs else (f"{output_name}[", f"{output_name}.")
    parts = (summary for name, summary in case.outputs.items() if name == output_name or name.startswith(prefixes))
    return [summary for summary in parts if summary.glimpse.size]


def has_varying_values(output_name: str, cases: Iterable[Case]) -> bool:
    """Whether two inputs of the same shapes give the output different values."""
    seen: dict[str, set[object]] = defaultdict(set)
    for case in cases:
        seen[str(case.shapes)].add(tuple((part.shape, part.checksum) for part in select_summaries(output_name, case)))
    return any(len(values) > 1 for values in seen.values())


def _content(node: Node, graph: Graph, folder: Path) -> tuple[object, ...]:
    """What a node computes from what, with each constant's bytes in place of its name."""
    inputs = (
        _digest(graph.constants[name], folder) if name in graph.constants else own_name(name) for name in node.input
    )
    attributes = sorted(given.SerializeToString() for given in node.attribute)
    return node.op_type, own_name(node.output[0]), *inputs, *attributes


def _digest(tensor: onnx.TensorProto, folder: Path) -> tuple[object, ...]:
    return tensor.data_type, *tensor.dims, hashlib.sha1(raw_bytes(tensor, folder).data).digest()
