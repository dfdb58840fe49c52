"""What would make a model faster, as far as its verdict shows."""

from workflow.records.verdict import Attempt, Verdict
from workflow.report.text import small, times

FULL, FOR_DECODERS = "fp32", "int4"
LOWER_PRECISION = {"CPUExecutionProvider": "int8", "CUDAExecutionProvider": "fp16"}


def advice(verdict: Verdict) -> list[str]:
    if not verdict.entries or verdict.status == "failed":
        return []
    hints = (_cut_short, _precision, _samples, _budget, _padding, _gate)
    return [text for hint in hints if (text := hint(verdict))]


def fastest_right(verdict: Verdict) -> Attempt | None:
    timed = [entry for entry in verdict.entries if entry.outcome in ("won", "right") and entry.timings]
    return max(timed, key=lambda entry: entry.speedup or 0, default=None)


def _cut_short(verdict: Verdict) -> str | None:
    if verdict.interrupted:
        return "A subprocess was killed or timed out. Give the workers more memory, or raise `timeout`."
    if not verdict.lasting:
        return "Run again: the run's deadline cut this trial short."
    return "Raise `time_limit`: it cut this search short." if verdict.timed_out else None


def _precision(verdict: Verdict) -> str | None:
    lower = LOWER_PRECISION.get(verdict.run.provider) if verdict.run else None
    tried = set(map(_precision_of, verdict.entries))
    if lower and tried == {FULL}:
        untried = lower
    elif lower and verdict.tokens_per_second and FOR_DECODERS not in tried:
        untried = FOR_DECODERS
    else:
        return None
    return f"Add {untried} to the target's `precisions`. It is published only if it is right and faster."


def _samples(verdict: Verdict) -> str | None:
    if verdict.inputs != "generated":
        return None
    return "Put real samples beside the model. They set the sizes that are timed, and quantization needs them."


def _budget(verdict: Verdict) -> str | None:
    passed = {_precision_of(entry) for entry in verdict.entries if entry.outcome in ("won", "right")}
    misses = [
        (entry.error, entry.tolerance, _precision_of(entry))
        for entry in verdict.entries
        if entry.error and entry.tolerance and entry.tolerance < entry.error < 1
        if _precision_of(entry) not in {FULL, *passed}
    ]
    if not misses or verdict.inputs == "generated":
        return None
    error, allowed, precision = min(misses)
    return (
        f"{precision} had an error of {small(error)}, where {small(allowed)} is allowed. "
        "If your task can spare that, say so with `tolerance` or `measure`."
    )


def _padding(verdict: Verdict) -> str | None:
    """For a text encoder: attention, and no inputs but tables of whole numbers, such as tokens and their mask."""
    is_text = len(verdict.takes) > 1 and all(len(port.shape) == 2 and "int" in port.type for port in verdict.takes)
    if is_text and verdict.padding == "any" and verdict.counts.get("attention"):
        return "If callers pad on the right and ignore the padded positions, set `padding: right`."
    return None


def _gate(verdict: Verdict) -> str | None:
    best = fastest_right(verdict)
    if verdict.status == "original" and best and all(timing.low > 1 for timing in best.timings):
        return f"{best.name} is right, and ran at {times(best.speedup)}. `min_speedup: 0` would publish it."
    return None


def _precision_of(entry: Attempt) -> str:
    """0.1.0 recorded no recipes, but began each name with the precision."""
    return entry.recipe.precision if entry.recipe else entry.name.partition("-")[0]
