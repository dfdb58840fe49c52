"""The user's own measure: a function that scores outputs, and how far its score may move from the original's."""

from collections.abc import Mapping

from workflow.spec.trial import Measure, Score
from workflow.trial.device import Device
from workflow.trial.inputs.cases import Case
from workflow.trial.spool import Ticket


class OwnMeasure:
    def __init__(self, measure: Measure, device: Device) -> None:
        self.settings, self._device = measure, device
        self.name = measure.function.rpartition(":")[2]
        self._originals: dict[tuple[Case, ...], float] = {}

    def score(self, outputs: Mapping[Case, Ticket]) -> Score:
        """Of these cases together. Raises ChildError if the function fails."""
        original, budget = self.of_original(tuple(outputs)), self.settings.budget
        return Score(measure=self.name, value=self._call(outputs), least=original - budget, most=original + budget)

    def share(self, case: Case, outputs: Ticket) -> float:
        """How much of the budget one sample would spend, were it the only one."""
        return abs(self._call({case: outputs}) - self.of_original((case,))) / self.settings.budget

    def of_original(self, cases: tuple[Case, ...]) -> float:
        if cases not in self._originals:
            self._originals[cases] = self._call({case: case.stored_reference for case in cases})
        return self._originals[cases]

    def _call(self, outputs: Mapping[Case, Ticket]) -> float:
        inputs, original = [case.stored_request for case in outputs], [case.stored_reference for case in outputs]
        return self._device.native.score(self.settings.function, inputs, original, list(outputs.values()))
