"""What a difference means for the task: measures that give one loss for each row of an output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from workflow.trial.verify.kinds import OutputKind

Measure = Literal["cosine", "KL divergence", "agreement", "generated tokens"]
MEASURES: dict[OutputKind, tuple[Measure, ...]] = {
    "embedding": ("cosine",),
    "logits": ("KL divergence", "agreement"),
    "probabilities": ("KL divergence", "agreement"),
    "tokens": ("KL divergence", "agreement"),
}
VALUES_AT_ONCE = 2**18
TINY = 1e-30


@dataclass(frozen=True)
class Loss:
    """Summed over some rows. It is 0 where nothing differs, so a cosine and an agreement count by what they lack."""

    total: float = 0.0
    rows: int = 0

    def __add__(self, other: Loss) -> Loss:
        return Loss(self.total + other.total, self.rows + other.rows)

    @property
    def mean(self) -> float:
        return self.total / max(self.rows, 1)


def losses(kind: OutputKind, reference: np.ndarray, actual: np.ndarray, read: np.ndarray | None) -> dict[Measure, Loss]:
    """Over the rows where `read` is true."""
    found = dict.fromkeys(MEASURES[kind], Loss())
    for old, new in _chunks(reference, actual, read):
        if kind == "probabilities":
            old, new = (np.log(np.maximum(rows, TINY)) for rows in (old, new))
        for measure in found:
            of_rows = _BY_ROW[measure](old, new)
            found[measure] += Loss(max(float(of_rows.sum()), 0.0), len(of_rows))
    return found


def _chunks(reference: np.ndarray, actual: np.ndarray, read: np.ndarray | None) -> Iterator[tuple[np.ndarray, ...]]:
    """A few rows at a time, in doubles. A row for which the original has no answer is left out."""
    width = reference.shape[-1]
    counts = np.isfinite(reference.max(-1))
    if read is not None and read.shape[-1] == 1:
        counts &= read[..., 0]
    chosen, step = np.flatnonzero(counts), max(VALUES_AT_ONCE // width, 1)
    both = reference.reshape(-1, width), actual.reshape(-1, width)
    for start in range(0, len(chosen), step):
        yield tuple(np.maximum(rows[chosen[start : start + step]].astype(np.float64), -1 / TINY) for rows in both)


def _cosine_distance(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    old, new = (rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), TINY) for rows in (old, new))
    return np.square(old - new).sum(-1) / 2


def _divergence(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    old, new = (rows - rows.max(-1, keepdims=True) for rows in (old, new))
    odds = np.exp(old)
    old_sum, new_sum = odds.sum(-1), np.exp(new).sum(-1)
    return np.einsum("ij,ij->i", odds, old - new) / old_sum + np.log(new_sum / old_sum)


def _disagreement(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return old.argmax(-1) != new.argmax(-1)


_BY_ROW = {"cosine": _cosine_distance, "KL divergence": _divergence, "agreement": _disagreement}
