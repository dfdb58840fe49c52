"""The original as a standard: the cases on which it runs, its outputs on each, and how others differ from them."""

import math
import statistics
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from fusions.backends import BACKENDS
from fusions.graph.files import read_skeleton
from fusions.precisions import FULL, PRECISIONS
from fusions.recipe import DEFAULT_PROVIDER
from workflow.spec.trial import TrialSettings
from workflow.trial.child import ChildError
from workflow.trial.device import GPU_FAULT, GPU_MEMORY, Device
from workflow.trial.edits.draws import random_names, with_fixed_draws
from workflow.trial.edits.graph import Graph
from workflow.trial.edits.lookups import only_lookups
from workflow.trial.errors import DeviceError, TrialError
from workflow.trial.inputs.cases import Case, Cases, Kind, tensors
from workflow.trial.inputs.edges import Edges
from workflow.trial.inputs.finder import CaseFinder
from workflow.trial.inputs.groups import find_groups
from workflow.trial.inputs.samples import Samples
from workflow.trial.inputs.signature import own_precision, read_signature
from workflow.trial.load import Load
from workflow.trial.spool import Spool
from workflow.trial.verify.difference import FEWEST_FOR_A_NORM, Difference, MismatchError, magnitude, measure, widest
from workflow.trial.verify.kinds import is_concatenation, read_kinds
from workflow.trial.verify.own_measure import OwnMeasure
from workflow.trial.verify.parts import Part, find_parts, select_non_empty
from workflow.trial.verify.value_cases import ValueCases
from workflow.trial.verify.visibility import Visibility

SINGLE_SCALE_KINDS = ("embedding", "tokens", "cache")
"""Outputs whose channels are read together."""
MIN_SAMPLES_FOR_PARTS = 4
"""With fewer samples, synthetic inputs also count toward the scales of an output's channels."""


class Reference:
    def __init__(self, model: Path, device: Device, settings: TrialSettings, *, alone: bool = True) -> None:
        """`alone` says that no other model shares its folder, and with it the samples."""
        self.device, skeleton = device, read_skeleton(model)
        self.signature, self.precision = read_signature(skeleton), own_precision(skeleton)
        self.is_quantized = PRECISIONS[self.precision].rounding is None
        self.floats = PRECISIONS[FULL if self.is_quantized else self.precision]
        """The precision of the original's floats, which a candidate that lowers nothing is held to."""
        self.source = Graph(skeleton)
        self.random_names = random_names(self.source)
        self.baseline = device.load(model)
        """What users have today: the rival in every race."""
        self._open_original(device.exact(self.baseline))
        self.memory: int | None = None
        """What `memory_of` gives for it, if it runs as users load it."""
        self.as_loaded = self.with_same_draws(self.baseline, self.source)
        self.exact = device.exact(self.as_loaded)
        """Gives the reference outputs."""
        self.graph = graph_of(self.exact, self.source)
        if self.exact.edited:
            device.close()
            self._open_original(self.exact)
        self._lookups = None if device.backend.checks_indices else self._lookups_on_cpu()

        self.cases = Cases(self.signature, self._run, Spool(device.scratch / "reference"))
        samples = Samples(model, self.source, self.signature, settings, device.child, alone=alone)
        found = samples.read(partial(self._run, kind="sample", seconds=math.inf), self.cases.notes)
        finder = CaseFinder(self.source, self.signature, found, settings, self.cases)
        self.generations = samples.generations
        self.own_measure = OwnMeasure(settings.measure, device) if settings.measure else None
        self.maker, self.small = finder.maker, finder.find()
        self.groups = find_groups(self.maker.axes.kinds, [case.shapes for case in self.cases.regular])
        edges = Edges(self.cases, self.maker, self.groups, self.small)
        edges.add_lengths(on_gpu=device.backend.on_gpu)
        edges.add_empty_axes()
        edges.add_unequal_axes()

        self.initial_cases = self.cases.regular
        """Without those that the search for coverage adds later, at extreme amplitudes."""
        self._usual = self._usual_magnitudes()
        self._visibility, self._pads_right = Visibility(self.cases.regular, self.maker), settings.padding == "right"
        self.kinds = read_kinds(self.source, self.maker, self.cases.samples)
        self.value_cases = self._create_value_cases()

    @property
    def inputs(self) -> Literal["samples", "generated"]:
        return "samples" if self.maker.sample else "generated"

    @cached_property
    def parts(self) -> dict[str, list[Part]]:
        """For each output. It is computed on first use, after the search for coverage has added its cases."""
        typical_cases = self.cases.samples if len(self.cases.samples) >= MIN_SAMPLES_FOR_PARTS else self.initial_cases
        kinds, parts = self.kinds or read_kinds(self.source, self.maker, typical_cases[::-1]), {}
        for name, output in typical_cases[0].outputs.items():
            # In a detector or a binary classifier, the background's probability would hide the others.
            is_distribution = kinds.get(name) == "probabilities" and len(output.shape) == 2 and output.shape[1] > 2
            if not is_distribution and kinds.get(name) not in SINGLE_SCALE_KINDS:
                # A detector may find nothing on typical inputs.
                cases = select_non_empty(typical_cases, name) or select_non_empty(self.cases.regular, name)
                parts[name] = find_parts(cases, name, is_joined=is_concatenation(self.source, name))
        return parts

    def with_same_draws(self, load: Load, graph: Graph) -> Load:
        """The load of a model whose random operators, if the original has any, draw what the original's do."""
        if not self.random_names:
            return load
        try:
            return self.device.edited(load, with_fixed_draws(graph, self.random_names))
        except RuntimeError as error:
            cause = f"its random operators cannot be given fixed draws ({error!s:.300})"
            raise TrialError(f"{cause}: export it at opset 11 or later") from None

    def try_as_users_load_it(self) -> None:
        """If onnxruntime's optimizer breaks the original, the rival in the races is the original without it."""
        try:
            self.memory = self.memory_of(self.baseline)
        except ChildError as error:
            if error.kind == GPU_MEMORY:
                raise DeviceError(f"while the original ran, {error}") from None
            self.cases.notes.append(f"the original fails at onnxruntime's default optimization level: {error}")
            self.baseline = replace(self.baseline, optimized=False)
            self.as_loaded = replace(self.as_loaded, optimized=False)

    def memory_of(self, load: Load) -> int:
        """The bytes of main memory that a freshly loaded model holds after the timed cases."""
        return self.device.native.memory(load, [case.request for case in self.cases.timed])

    def differences(
        self, case: Case, outputs: dict[str, Any], *, real_only: bool = False, fill_independent_only: bool = False
    ) -> dict[str, Difference]:
        """With `real_only`, a value at a masked position need only be finite. With `fill_independent_only`, a position
        that depends on the size of an additive mask's fill value is not compared."""
        stored_positions = case.stored_fill_independent_positions if fill_independent_only else None
        fill_independent = stored_positions.read() if stored_positions else {}
        expected, actual = tensors(case.reference), tensors(outputs)
        if odd := sorted(actual.keys() ^ expected.keys()):
            raise MismatchError(f"only one of the two models gives `{odd[0]}`", odd[0])
        differences = {}
        for name, reference in expected.items():
            try:
                read = self._read(case, name, reference)
                if (
                    real_only
                    and (real := self.unpadded(case, name)) is not None
                    and _are_alike(reference, actual[name])
                ):
                    read = (real | ~np.isfinite(actual[name])) & (True if read is None else read)
                if name in fill_independent:
                    read = fill_independent[name] & (True if read is None else read)
                differences[name] = self.measure_output(name, reference, actual[name], read)
            except MismatchError as mismatch:
                raise MismatchError(f"`{name}` {mismatch}", name) from None
        return differences

    def measure_output(
        self, name: str, expected: np.ndarray, actual: np.ndarray, read: np.ndarray | None
    ) -> Difference:
        """Return the largest error of the whole output and of each of its parts. Raises MismatchError."""
        difference = measure(expected, actual, self._usual.get(name, 0.0), read)
        for part in self.parts.get(name, ()):
            if part.fits(expected.shape):
                part_read = None if read is None else part.select(np.broadcast_to(read, expected.shape))
                part_difference = measure(part.select(expected), part.select(actual), 0.0, part_read, part.scale)
                difference = widest(difference, part_difference)
        return difference

    def get_visible_positions(self, case: Case, output: str) -> np.ndarray | None:
        """Return the positions that callers read under `padding: right`, or None for all."""
        return self.unpadded(case, output) if self._pads_right else None

    def unpadded(self, case: Case, output: str) -> np.ndarray | None:
        """Where an output belongs to real tokens; None for everywhere."""
        return self._visibility.of(case, output)

    def _run(self, request: dict[str, Any], kind: Kind, seconds: float) -> dict[str, Any]:
        self.device.native.open(self.exact)  # a load may take longer than any run
        with self.device.within(seconds):
            if self._lookups and kind != "sample":
                self.device.native.run(self._lookups, request)
            return self.device.native.run(self.exact, request)

    def _lookups_on_cpu(self) -> Load | None:
        """A GPU gives zeros for an index outside its table. Only a CPU says that such an input is invalid."""
        if (lookups := only_lookups(self.graph)) is None:
            return None
        load = replace(
            self.device.edited(self.exact, lookups), provider=BACKENDS[DEFAULT_PROVIDER].ort_provider, options=()
        )
        try:
            self.device.native.open(load)
        except ChildError:
            return None  # an operator before them has no CPU kernel
        return load

    def _read(self, case: Case, name: str, reference: np.ndarray) -> np.ndarray | None:
        """Which of an output's values count; None for all."""
        visible = self.get_visible_positions(case, name)
        if case.odd_mask and case.outputs[name].has_nan:
            return ~np.isnan(reference) & (True if visible is None else visible)
        return visible

    def _create_value_cases(self) -> ValueCases:
        value_cases = ValueCases(self.cases, self.maker, Spool(self.device.scratch / "dependence"))
        on_gpu = self.device.backend.on_gpu
        value_cases.add_perturbations(self.small, self.groups, on_gpu=on_gpu, pads_right=self._pads_right)
        value_cases.add_additive_masks(self.source, self.small, pads_right=self._pads_right)
        if self._pads_right:
            value_cases.add_padding_violations(self.small)
        return value_cases

    def _usual_magnitudes(self) -> dict[str, float]:
        usual = {}
        for name, first in self.cases.kept[0].outputs.items():
            glimpses = [case.outputs[name].glimpse for case in self.cases.regular if name in case.outputs]
            glimpses = [glimpse for glimpse in glimpses if glimpse.size]
            if first.glimpse.dtype.kind == "f" and any(glimpse.size < FEWEST_FOR_A_NORM for glimpse in glimpses):
                usual[name] = statistics.median(map(magnitude, glimpses))
        return usual

    def _open_original(self, load: Load) -> None:
        try:
            self.device.native.open(load)
        except ChildError as error:
            if error.kind in ("ProviderError", GPU_MEMORY) or GPU_FAULT.search(str(error)):
                raise DeviceError(str(error)) from None
            unknown_operator = "is not a registered function/op" in str(error)
            advice = ". If it uses custom operators, name their library in `custom_ops`" if unknown_operator else ""
            raise TrialError(f"onnxruntime cannot load the model: {error}{advice}") from None


def _are_alike(reference: np.ndarray, actual: np.ndarray) -> bool:
    """Whether they are floats of one type and shape."""
    return (reference.dtype, reference.shape) == (actual.dtype, actual.shape) and reference.dtype.kind == "f"


def graph_of(load: Load, unedited: Graph) -> Graph:
    """The graph that a load runs. An edited one is read whole, since its own constants lie in no weight file."""
    return Graph(onnx.load(load.edited, load_external_data=False)) if load.edited else unedited
