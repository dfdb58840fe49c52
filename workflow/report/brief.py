"""A model's story cut down to one screen."""

from dataclasses import replace

from workflow.records.verdict import Verdict
from workflow.report import story
from workflow.report.text import Table, clipped, counted

DETAILS = {
    *("Precision", "Speed-up", "Layers by scheme", "Speed-up with no fusion", "Tolerance"),
    *("Cases", "Clamped to fit fp16", "Device", "Versions"),
}
"""The facts that the headline gives, or that can wait."""
MOST_CANDIDATES, MOST_TIMINGS, MOST_LINES_OF_A_FACT = 5, 3, 3
FACT_WIDTH, REASON_WIDTH, SIZES_WIDTH = 110, 50, 36


def brief(verdict: Verdict) -> list[Table]:
    facts, timings = story.facts(verdict), story.timings(verdict, names=False)
    ranked = sorted(verdict.entries, key=lambda entry: (entry.outcome != "won", -(entry.speedup or 0)))
    candidates = story.candidates(verdict.model_copy(update={"entries": ranked[:MOST_CANDIDATES]}))
    tables = [
        replace(facts, rows=[(name, _shortened(text)) for name, text in facts.rows if name not in DETAILS]),
        replace(timings, rows=[(clipped(row[0], SIZES_WIDTH), *row[1:]) for row in timings.rows[:MOST_TIMINGS]]),
        replace(candidates, rows=[(*row[:-1], clipped(row[-1], REASON_WIDTH)) for row in candidates.rows]),
        story.hints(verdict),
    ]
    return [table for table in tables if table.rows]


def left_out(verdict: Verdict) -> list[str]:
    counts = {
        "other candidate": len(verdict.entries[MOST_CANDIDATES:]),
        "other timing": len(story.timings(verdict).rows[MOST_TIMINGS:]),
        "failed fusion": len(verdict.faults),
        "undone rewrite": len(verdict.culprits),
        "declined fusion": len(verdict.declined),
    }
    return [counted(count, what) for what, count in counts.items() if count]


def _shortened(text: str) -> str:
    lines = text.split("\n")
    if len(lines) > MOST_LINES_OF_A_FACT:
        lines[MOST_LINES_OF_A_FACT - 1 :] = [f"and {len(lines) - MOST_LINES_OF_A_FACT + 1} more"]
    return "\n".join(clipped(line, FACT_WIDTH) for line in lines)
