"""Turns what a scheme spends of several limits, on several cases, into one harm."""

from collections.abc import Sequence

import numpy as np

ROUNDS, PACE = 200, 0.2
EVEN_SHARE = 0.2
"""Of the weight, what all limits get alike. Those that do not bind on the probes may on other samples."""


def limit_weights(savings: Sequence[np.ndarray], shares: Sequence[np.ndarray], aim: float) -> np.ndarray:
    """How much each limit counts, summing to 1. A layer has savings [schemes] and shares [schemes, limits].

    These are the prices at which each layer, choosing for itself, gives the fastest mix with every limit at `aim`.
    One token that is easily disturbed then holds back only the layers that disturb it.
    """
    count, most = shares[0].shape[1], 1 + max(map(len, savings))
    # Each layer is filled up with schemes that do nothing.
    saved = np.array([np.pad(one, (0, most - len(one))) for one in savings])
    spent = np.array([np.pad(one, ((0, most - len(one)), (0, 0))) for one in shares])
    prices, mean = np.full(count, 1 / count), np.zeros(count)
    worth = saved / saved.max(axis=1).sum()
    for round_ in range(ROUNDS):
        chosen = (worth - spent @ prices).argmax(axis=1)
        loads = spent[np.arange(len(chosen)), chosen].sum(axis=0)
        prices = prices * np.clip(loads / aim, 0.25, 4) ** PACE
        if round_ >= ROUNDS // 2:  # whole choices make the prices swing
            mean += prices / prices.sum()
    return (1 - EVEN_SHARE) * mean / mean.sum() + EVEN_SHARE / count
