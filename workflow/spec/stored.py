"""The one way from the trial's types to the stored ones."""

from typing import Any

from workflow.records import verdict as records
from workflow.spec.trial import Verdict

NOT_STORED: dict[str, Any] = {
    # Lists of single nodes, which served only to bisect, and grow with the model.
    "winner": {
        "report": {"applied": True, "declined": True, "faults": True, "lowered": True},
        "recipe": {"calibration": True},  # a scratch folder
    },
    "entries": {"__all__": {"recipe": {"calibration": True, "schemes": True}}},
}
"""Every other field must be declared in `records/verdict.py`, and a test sees to that."""


def stored(verdict: Verdict) -> records.Verdict:
    return records.Verdict.model_validate_json(verdict.model_dump_json(exclude=NOT_STORED))
