"""Each side's speed-up within each budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.accuracy.layout import BUDGETS, OURS, PADDED, PADDED_BUDGET


@dataclass(frozen=True)
class Result:
    model: str
    who: str
    setting: str
    error: float
    speedup: float


def table(results: Sequence[Result]) -> str:
    """In Markdown. A peer gets its best result within a budget, in hindsight."""
    models = list(dict.fromkeys(result.model for result in results))
    rows = [["Budget", *models, "Mean"], ["---"] * (len(models) + 2)]
    for who, budget in (*((OURS, budget) for budget in BUDGETS), (PADDED, PADDED_BUDGET)):
        ours = {one.model: one for one in results if (one.who, one.setting) == (who, str(budget))}
        pairs = {model: (_counted(ours[model], budget), _best_peer(results, model, budget)) for model in ours}
        if pairs:
            means = [geometric_mean(side) for side in zip(*pairs.values(), strict=True)]
            cells = (_cell(*pairs[model]) if model in pairs else "" for model in models)
            rows.append([f"{budget}{who.removeprefix(OURS)}", *cells, _cell(*means)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _counted(result: Result, budget: float) -> float:
    """A result outside the budget counts as the original."""
    return result.speedup if result.error <= budget else 1.0


def _best_peer(results: Sequence[Result], model: str, budget: float) -> float:
    return max(
        [1.0, *(_counted(one, budget) for one in results if one.model == model and one.who not in (OURS, PADDED))]
    )


def _cell(ours: float, peer: float) -> str:
    return f"{ours:.2f} / {peer:.2f}"
