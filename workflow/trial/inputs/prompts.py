"""Gives a model's inputs their values from tokens, in batches like those of real traffic."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from workflow.trial.inputs.feeds import Feeds, MisfitError
from workflow.trial.inputs.roles import Role
from workflow.trial.inputs.signature import Port
from workflow.trial.inputs.sizes import Axes, Size

if TYPE_CHECKING:
    from workflow.trial.inputs.text import Text

Use = Literal["tokens", "segments", "mask", "positions", "cache", "has cache"]
TOKENIZERS_NAMES: dict[str, Use] = {"input_ids": "tokens", "attention_mask": "mask", "token_type_ids": "segments"}
USES: dict[str, Use] = {"mask": "mask", "positions": "positions", "cache": "cache", "switch": "has cache"}
MOST_SEGMENTS = 16

ROWS = (1, 8, 4, 8)
"""The sizes of the batches, in turn."""
MOST_BATCHES, TOKENS_IN_A_BATCH = 24, 512
MOST_TOKENS, MOST_TOKENS_OF_A_DECODER = 4096, 1536
"""Padding included. Every candidate runs on them all, and a decoder gives a whole vocabulary of logits for each."""


class TextInputs:
    def __init__(self, ports: tuple[Port, ...], roles: Mapping[str, Role]) -> None:
        """Raises MisfitError if the model takes anything that text does not give."""
        vocabulary = max((role.limit for role in roles.values()), default=0)
        self._ports, self._roles, self._axes = ports, roles, Axes(ports, roles, None)
        self._uses = {port.name: _use(port, roles[port.name], vocabulary) for port in ports}
        tokens = [port for port in ports if self._uses[port.name] == "tokens"]
        if len(tokens) != 1 or len(axes := tokens[0].axes or (None, None)) != 2:
            raise MisfitError("the model does not take one batch of tokens")
        self._rows, self.length = (axis if isinstance(axis, int) else None for axis in axes)
        self.caches = [name for name, use in self._uses.items() if use == "cache"]

    def batches(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        """Two in turn have the same number of rows, so that calibration and judging see the same sizes."""
        waiting, left = list(texts), MOST_TOKENS_OF_A_DECODER if self.caches else MOST_TOKENS
        most_rows = max(len(texts) // 4, 1) if "mask" in self._uses.values() else 1
        for number in range(MOST_BATCHES):
            batch = waiting[: self._rows or min(ROWS[number // 2 % len(ROWS)], most_rows)]
            while batch[1:] and not self._rows and self._size(batch) > TOKENS_IN_A_BATCH:
                batch.pop()
            if not batch or (left <= 0 and number % 2 == 0):
                return
            waiting, left = waiting[len(batch) :], left - self._size(batch)
            yield list(itertools.islice(itertools.cycle(batch), self._rows or len(batch)))

    def padded(self, batch: Sequence[Text], pad: int, *, left: bool) -> Feeds:
        shape = len(batch), self._size(batch) // len(batch)
        ids, segments, mask = np.full(shape, pad), np.zeros(shape, int), np.zeros(shape, int)
        for row, text in enumerate(batch):
            real = slice(shape[1] - len(text.ids), None) if left else slice(len(text.ids))
            ids[row, real], segments[row, real], mask[row, real] = text.ids, text.segments, 1
        return self._feeds(ids, segments, mask, {})

    def following(self, ids: Sequence[int], past: int = 0, caches: Feeds | None = None) -> Feeds:
        """One row of tokens, after `past` that are in the caches."""
        row = np.array([ids])
        return self._feeds(row, np.zeros_like(row), np.ones((1, past + len(ids)), int), caches or {})

    def _size(self, batch: Sequence[Text]) -> int:
        return len(batch) * (self.length or max(len(text.ids) for text in batch))

    def _feeds(self, ids: np.ndarray, segments: np.ndarray, mask: np.ndarray, caches: Feeds) -> Feeds:
        rows, length = ids.shape
        past = mask.shape[1] - length
        shapes = self._axes.shapes(Size(rows, length, past, ties="equal"))
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:]
        values = {"tokens": ids, "segments": segments, "mask": mask, "positions": positions}
        feeds = {}
        for port in self._ports:
            use = self._uses[port.name]
            if use == "cache":
                value = caches[port.name] if caches else np.zeros(shapes[port.name])
            elif use == "has cache":
                value = np.full(shapes[port.name], past > 0)
            else:
                value = np.zeros_like(ids) if self._roles[port.name].limit == 1 else values[use]
            feeds[port.name] = np.ascontiguousarray(value, port.dtype).reshape(value.shape)
        return feeds


def _use(port: Port, role: Role, vocabulary: int) -> Use:
    if port.dtype is not None and port.dtype.kind != "O" and not port.containers:
        if use := TOKENIZERS_NAMES.get(port.name) or USES.get(role.kind):
            return use
        if role.kind == "ids":
            return "tokens" if role.limit == vocabulary else "segments" if role.limit <= MOST_SEGMENTS else "positions"
    raise MisfitError(f"text gives no values for `{port}`")
