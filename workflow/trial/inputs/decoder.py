"""Runs a decoder as its users do: on a prompt, and then token by token on its own cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workflow.trial.inputs.feeds import Feeds, MisfitError
from workflow.trial.inputs.prompts import TextInputs

Run = Callable[[Feeds], dict[str, Any]]
NEW_TOKENS = 24
PROBED_PAST = 2


class Decoder:
    def __init__(self, inputs: TextInputs, run: Run, token: int) -> None:
        """One step on a cache of random values shows which output continues each of its parts."""
        self._inputs, rng = inputs, np.random.default_rng(0)
        feeds = inputs.following([token], PROBED_PAST)
        feeds |= {name: rng.normal(size=feeds[name].shape).astype(feeds[name].dtype) for name in inputs.caches}
        outputs = {name: value for name, value in run(feeds).items() if isinstance(value, np.ndarray)}
        self._continued = {name: _continuation(name, feeds[name], outputs) for name in inputs.caches}
        others = {name: x for name, x in outputs.items() if name not in self._continued.values() and x.ndim in (2, 3)}
        if not others:
            raise MisfitError("it gives no logits")
        self.logits = max(others, key=lambda name: others[name].shape[-1])

    def steps(self, run: Run, prompt: Sequence[int], given: Sequence[int] = ()) -> Iterator[tuple[Feeds, int]]:
        """The feeds of each run, and the token that it finds likeliest. That is fed next, unless others are `given`."""
        feeds = self._inputs.following(prompt)
        for step in range(len(given) or NEW_TOKENS):
            outputs = run(feeds)
            logits = outputs[self.logits]
            token = int(logits.reshape(-1, logits.shape[-1])[-1].argmax())
            yield feeds, token
            caches = {name: outputs[output] for name, output in self._continued.items()}
            feeds = self._inputs.following([given[step] if given else token], len(prompt) + step, caches)


@dataclass(frozen=True)
class Generation:
    """What the original wrote after a held-out prompt."""

    decoder: Decoder
    prompt: Sequence[int]
    tokens: Sequence[int]

    def departures(self, run: Run) -> int:
        """At how many of these tokens another model, which keeps a cache of its own, would have written another."""
        chosen = (token for _, token in self.decoder.steps(run, self.prompt, self.tokens))
        return sum(theirs != ours for theirs, ours in zip(chosen, self.tokens, strict=True))


def _continuation(name: str, past: np.ndarray, outputs: dict[str, np.ndarray]) -> str:
    start = tuple(map(slice, past.shape))
    for output, value in outputs.items():
        if value.ndim == past.ndim and value.size > past.size and np.array_equal(value[start], past):
            return output
    raise MisfitError(f"no output continues the cache `{name}`")
