"""Finds the cases that a trial starts from: the samples, the sizes to time, and a few small ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from fusions.backends import BACKENDS
from workflow.spec.trial import Shapes, TrialSettings
from workflow.trial.device import GPU_MEMORY
from workflow.trial.edits.graph import Graph
from workflow.trial.errors import DeviceError, TrialError
from workflow.trial.inputs.cases import Case, Cases, InputShapes, Kind, elements
from workflow.trial.inputs.feeds import Sample
from workflow.trial.inputs.maker import Maker
from workflow.trial.inputs.roles import Role, read_roles
from workflow.trial.inputs.signature import Signature
from workflow.trial.inputs.sizes import Axes, Size, Ties
from workflow.trial.inputs.values import Pattern, Style
from workflow.trial.redaction import redact_runtime_error

LENGTHS = (32, 64, None, 128, 224, 256, 512, 1024, 1, 16000)
"""What to try when a model refuses the length asked for: its strides or windows accept only some."""
TIES: tuple[Ties, ...] = ("apart", "equal", "no total")
LARGEST_MADE_UP_INPUT = 2**25
"""In elements."""
SLOW_SECONDS = 2
"""A model that takes longer on one made-up item is not timed on a batch too: that race would take minutes."""
SHORTER_LENGTHS = (8, 16, 32, 64)
FALLBACKS = {"positive values": Style(tame=True, integers=1), "indices of 0": Style(tame=True, integers=0)}
"""For a model that refuses ordinary values, or gives NaN for them."""


class CaseFinder:
    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        samples: Iterable[Sample],
        settings: TrialSettings,
        cases: Cases,
    ) -> None:
        self._graph, self._signature, self._settings, self._cases = graph, signature, settings, cases
        self._on_gpu = BACKENDS[settings.provider].on_gpu
        if others := [port for port in signature.inputs if port.dtype is None]:
            raise TrialError(f"onnxruntime's Python interface has no way to feed the input `{others[0]}`")
        self._add_samples(samples)
        roles = {name: self._confirm(name, role) for name, role in read_roles(graph, signature.inputs).items()}
        self.maker = Maker(signature.inputs, roles, cases.kept[0].feeds if cases.kept else None)
        if fullest := max(cases.kept, key=lambda case: self.maker.axes.past_length(case.shapes), default=None):
            self.maker.caches = {name: fullest.feeds[name] for name in self.maker.having("cache")}

    def find(self) -> Case:
        """Add the cases, and return a small one of odd sizes, from which others can be derived."""
        maker = self.maker
        self._add_timed()
        maker.axes = Axes(maker.ports, maker.roles, self._cases.kept[0].feeds)  # sizes that are now known to run
        small = self._add_small()
        self._add_masks(small)
        self._add_amplitudes(small, maker.style)
        self._add_other_paths()
        self._add_overrides()
        # A GPU's kernels are chosen by shape, and a replay must be seen to read its inputs.
        for case in self._cases.timed[: None if self._on_gpu else 1]:
            self._add_twin(case)
        return small

    def _add_samples(self, samples: Iterable[Sample]) -> None:
        cases, settled = self._cases, dict[Case, bool]()
        for name, feeds, calibrates in samples:
            if (case := cases.add(name, feeds, "sample")) is None:
                self._require_room()
                cause = redact_runtime_error(cases.refusal, name)
                cases.notes.append(f"{name} is not used: the model does not run on it: {cause:.300}")
            elif calibrates is not None:
                settled[case] = calibrates
        cases.kept.sort(key=lambda case: elements(case.shapes))
        parts = settled | dict(zip((case for case in cases.kept if case not in settled), cycle((False, True))))
        for case in () if all(parts.values()) else parts:  # judging comes first
            case.calibrates = parts[case]

    def _add_timed(self) -> None:
        samples = self._cases.kept
        if self._settings.shapes:
            timed = [self._add_typical(_describe(wanted), wanted) for wanted in self._settings.shapes]
        elif samples:
            sizes = list({str(case.shapes): case for case in reversed(samples)}.values())[::-1]
            steps = [case for case in sizes if self.maker.axes.is_step(case.shapes)]
            others = [case for case in sizes if case not in steps] or sizes
            ends = steps or others  # a decoder spends its time on steps
            timed = [ends[0], others[len(others) // 2], ends[-1]]
        else:
            self.maker.axes.typical_length = self._affordable_length()
            timed = [self._add_typical("typical size")]
            larger = [] if not self._on_gpu and timed[0].seconds > SLOW_SECONDS else self._typical_sizes(4)
            timed += filter(None, [self._search("batch of 4", larger, self.maker.style, fresh=True)])
        for case in {str(case.shapes): case for case in reversed(timed)}.values():
            case.timed = True

    def _affordable_length(self) -> int:
        """The typical length, unless a shorter one is slow already: a token may stand for a second of sound."""
        axes = self.maker.axes
        for length in () if axes.is_image or axes.has_past else SHORTER_LENGTHS:
            shapes = axes.shapes(Size(1, length, ties="equal"))
            if shapes == axes.shapes(Size(1, axes.typical_length, ties="equal")):
                break
            case = self._cases.attempt(f"length {length}", self.maker.feeds(shapes))
            if case and case.seconds > SLOW_SECONDS / 2:
                return length
        return axes.typical_length

    def _add_typical(self, name: str, wanted: Shapes | None = None) -> Case:
        """A case that must run. The first also settles what values suit the model."""
        maker, cases, sizes = self.maker, self._cases, self._typical_sizes(1)
        if maker.axes.has_past:  # a decoder spends its time on steps of one token
            sizes = [replace(size, past=128, one_token=True) for size in sizes] + sizes
        if maker.sample:
            sizes.insert(0, Size(None, None))
        case, refusal = self._search(name, sizes, maker.style, wanted), cases.refusal
        for label, style in () if maker.sample else FALLBACKS.items():
            if case and not any(output.has_nan for output in case.outputs.values()):
                break
            if (tamed := self._search(f"{name}, {label}", sizes, style, wanted)) and case:
                cases.kept.remove(case)
            if tamed:
                case, maker.style = tamed, style
                break
        if case is None:
            cases.refusal = refusal
            self._require_room()
            supply = f"correct `shapes` ({name}), or put" if wanted else "give `shapes` in the config, or put"
            inputs = "; ".join(map(str, self._signature.inputs))
            message = redact_runtime_error(refusal, name) if maker.sample else refusal
            cause = f"onnxruntime said: {message}" if str(refusal) else "an input would be too large to make up"
            raise TrialError(
                f"the model does not run on made-up inputs: {supply} a sample beside it, as an .npz file with an "
                f"array for each input ({inputs:.600}). {'; '.join([cause, *cases.notes[:3]])}"
            )
        return case

    def _add_small(self) -> Case:
        style = self.maker.style
        self._search("batch of 1", self._sizes([1], self._odd_length - 6), style, fresh=True)
        if self.maker.having("ids"):
            one_token = [Size(2, length, ties=ties, one_token=True) for length in (7, 1) for ties in TIES]
            self._search("one token", one_token, style, fresh=True)
        odd = self._search("odd sizes", self._sizes([3, 2, 1], self._odd_length), style, fresh=True)
        return odd or self._cases.kept[0]

    def _add_masks(self, base: Case) -> None:
        patterns: list[Pattern] = ["right", "left", "holed", "empty"]
        for pattern in patterns[: 1 if self._settings.padding == "right" else None]:
            if self.maker.having("mask"):
                kind: Kind = "far-fetched" if pattern in ("holed", "empty") else "ordinary"
                self._add(f"{pattern} mask", base.shapes, replace(self.maker.style, mask=pattern), kind)

    def _add_amplitudes(self, base: Case, style: Style) -> None:
        """Faint values show a wrong epsilon, and strong ones a wrong clip. Samples set the range themselves."""
        floats = [name for name, value in base.feeds.items() if value.dtype.kind == "f"]
        if self.maker.sample or set(floats) <= set(self.maker.having("mask", "rate")):
            return
        few_values = elements(base.shapes) < 64  # one draw of those may well miss a sign
        for amplitude in (0.03, 0.1, 0.3, 0.5, 1.5, 2, 2.5, 3) if few_values else (0.03, 3):
            self._add(
                f"{base.name}, times {amplitude}", base.shapes, replace(style, amplitude=amplitude), "far-fetched"
            )

    def _add_other_paths(self) -> None:
        maker = self.maker
        no_past = [replace(size, past=0) for size in self._sizes([2, 1], self._odd_length)]
        flipped = replace(maker.style, flipped=True)
        if maker.having("switch", "choice") and (branch := self._search("other branch", no_past, flipped)):
            self._add_amplitudes(branch, flipped)
        if maker.axes.has_past:
            self._search("empty cache", no_past[: len(TIES)], maker.style)
        first = self._cases.kept[0]
        for port in (port for port in maker.ports if port.containers[:1] == ("optional",)):
            for label, feeds in (("", first.feeds), (", varied", maker.varied(first.feeds, "right"))):
                del feeds[port.name]
                self._cases.add(f"without `{port.name}`{label}", feeds, "irregular")

    def _add_overrides(self) -> None:
        defaults = {port.name: self._graph.value(port.name) for port in self._signature.overridable}
        floats = {name: value for name, value in defaults.items() if value is not None and value.dtype.kind == "f"}
        changed = {name: np.asarray(0.9 * value + 0.01, value.dtype) for name, value in floats.items()}
        if changed:
            self._cases.add("overridden initializers", self._cases.kept[0].feeds | changed)

    def _add_twin(self, case: Case) -> None:
        feeds = self.maker.varied(case.feeds, "right" if self._settings.padding == "right" else "mixed")
        if twin := self._cases.add(f"{case.name}, varied", feeds, "far-fetched"):
            twin.odd_mask = bool(self.maker.having("mask"))

    @property
    def _odd_length(self) -> int:
        return 33 if self.maker.axes.is_image else 13

    def _typical_sizes(self, batch: int) -> list[Size]:
        return sorted(self._sizes([batch], self.maker.axes.typical_length), key=lambda size: size.ties == "apart")

    def _sizes(self, batches: list[int], first: int) -> list[Size]:
        lengths = [length for length in dict.fromkeys([first, *LENGTHS]) if length or self.maker.axes.sample]
        return [Size(batch, length, ties=ties) for batch in batches for length in lengths for ties in TIES]

    def _search(
        self, name: str, sizes: Iterable[Size], style: Style, wanted: Shapes | None = None, *, fresh: bool = False
    ) -> Case | None:
        """Add a case at the first size that runs. With `fresh`, a case that has that size already will do."""
        first_refusal = None
        for shapes in self._distinct_shapes(sizes, wanted):
            if case := (fresh and self._cases.at(shapes)) or self._add(name, shapes, style):
                return case
            first_refusal = first_refusal or self._cases.refusal
            if self._cases.refusal.kind == GPU_MEMORY:
                break
        self._cases.refusal = first_refusal or self._cases.refusal
        return None

    def _distinct_shapes(self, sizes: Iterable[Size], wanted: Shapes | None) -> Iterator[InputShapes]:
        tried: list[InputShapes] = []
        for size in sizes:
            shapes = self.maker.axes.shapes(size, wanted)
            as_given = not tried and (wanted or not self._cases.kept)
            if shapes not in tried and (as_given or elements(shapes) <= LARGEST_MADE_UP_INPUT):
                tried.append(shapes)
                yield shapes

    def _add(self, name: str, shapes: InputShapes, style: Style, kind: Kind = "ordinary") -> Case | None:
        if case := self._cases.add(name, self.maker.feeds(shapes, style), kind):
            case.odd_mask = style.mask not in ("batched", "right")
        return case

    def _confirm(self, name: str, role: Role) -> Role:
        """Samples show better than the graph does whether an input is a mask."""
        samples = self._cases.kept
        if not samples or role.kind not in ("data", "mask"):
            return role
        first, values = samples[0].feeds[name], (case.feeds[name] for case in samples)
        binary = all(value.dtype.kind in "biuf" and value.ndim > 1 and np.isin(value, (0, 1)).all() for value in values)
        likely = role.kind == "mask" or (first.ndim == 2 and first.any())
        return Role("mask" if binary and likely else "data")

    def _require_room(self) -> None:
        if self._cases.refusal.kind == GPU_MEMORY:
            raise DeviceError(f"while the original ran, {self._cases.refusal}")


def _describe(wanted: Shapes) -> str:
    return ", ".join(f"{name}={size if isinstance(size, int) else list(size)}" for name, size in wanted.items())
