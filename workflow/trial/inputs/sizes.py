"""Gives the inputs' dynamic axes sizes that agree with each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from workflow.spec.trial import Shapes
from workflow.trial.errors import TrialError
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.roles import Role
from workflow.trial.inputs.signature import Port

Key = str | tuple[str, int]
"""A dynamic axis: its name, or else its input and position."""
Kind = Literal["batch", "length", "past", "total"]
Ties = Literal["apart", "equal", "no total"]
"""Shapes do not say which lengths must agree. Lengths that differ test more, so those are tried first."""


@dataclass(frozen=True)
class Size:
    """None keeps the sample's own size."""

    batch: int | None
    length: int | None
    past: int = 5
    ties: Ties = "apart"
    one_token: bool = False
    """A decoder's step, whatever the length of what it attends to."""


class Axes:
    def __init__(self, ports: tuple[Port, ...], roles: Mapping[str, Role], sample: Feeds | None) -> None:
        self._ports, self._roles, self.sample = ports, roles, sample
        self.keys = {port.name: self._keys(port) for port in ports}
        dynamic = [(port, n, key) for port in ports for n, key in self._dynamic(port)]
        batches = {key for port, n, key in dynamic if n == 0 or (n == 1 and self._stacks_states(port))}
        uncached = {key for port, _, key in dynamic if roles[port.name].kind != "cache"}
        pasts = {key for _, _, key in dynamic} - uncached - batches
        not_of_masks = {key for port, _, key in dynamic if roles[port.name].kind != "mask"}
        self.kinds: dict[tuple[str, int], Kind] = {}
        for port, n, key in dynamic:
            covers_past = pasts and key not in not_of_masks and n == len(self.keys[port.name]) - 1
            length: Kind = "total" if covers_past else "length"
            self.kinds[port.name, n] = "batch" if key in batches else "past" if key in pasts else length
        self._lengths = list(dict.fromkeys(key for port, n, key in dynamic if self.kinds[port.name, n] == "length"))
        self.has_past = bool(pasts)
        of_tokens = {key for port, _, key in dynamic if roles[port.name].kind in ("ids", "positions")}
        self._tokens = of_tokens.intersection(self._lengths) or set(self._lengths)
        data = [axes for name, axes in self.keys.items() if roles[name].kind == "data"]
        grids = [axes for axes in data if len(axes) >= 4 and sum(key in self._lengths for key in axes) > 1]
        # A bias of queries by keys is no image: each of its sides is the one length of some other input.
        lengths = ({key for key in axes if key in self._lengths} for axes in self.keys.values())
        of_sequences = {key for keys in lengths if len(keys) == 1 for key in keys}
        grids = [axes for axes in grids if of_sequences.isdisjoint(axes)]
        self.is_image = bool(grids)
        photos = all(len(axes) == 4 and {axes[1], axes[3]} & {1, 3} for axes in grids)
        # Attention over a latent or a volume the size of a photo would take tens of gigabytes.
        self.typical_length = 128 if not grids else 224 if photos else 32

    def shapes(self, size: Size, wanted: Shapes | None = None) -> dict[str, tuple[int, ...]]:
        """Each input's shape at `size`, except where `wanted` says otherwise."""
        pinned, batch = self._pin(wanted or {})
        shapes = {name: list(map(_fixed, axes)) for name, axes in self.keys.items()}
        for (name, n), kind in sorted(self.kinds.items(), key=lambda item: item[1] == "total"):
            key = self.keys[name][n]
            own = self.sample[name].shape[n] if self.sample else 1
            if key in pinned:
                shapes[name][n] = pinned[key]
            elif kind == "batch":
                shapes[name][n] = batch or size.batch or own
            elif kind == "total" and size.ties != "no total":
                shapes[name][n] = self.past_length(shapes) + self._new_tokens(shapes)
            elif size.one_token and key in self._tokens:
                shapes[name][n] = 1
            elif size.length is None:
                shapes[name][n] = own
            elif kind == "past":
                shapes[name][n] = size.past
            else:
                step = 32 if size.length % 32 == 0 else 2
                nth = self._lengths.index(key) % 3 if size.ties == "apart" and key in self._lengths else 0
                shapes[name][n] = size.length + step * nth
        given = {name: shape for name, shape in (wanted or {}).items() if name in shapes and isinstance(shape, tuple)}
        return {name: tuple(shape) for name, shape in shapes.items()} | given

    def past_length(self, shapes: Mapping[str, list[int] | tuple[int, ...]]) -> int:
        return next((shapes[name][n] for (name, n), kind in self.kinds.items() if kind == "past"), 0)

    def is_step(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether these are a decoder's inputs for one more token."""
        has_tokens = any(role.kind == "ids" for role in self._roles.values())
        return has_tokens and self.past_length(shapes) > 0 and self._new_tokens(shapes) == 1

    def batch_size(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        return next((shapes[name][n] for (name, n), kind in self.kinds.items() if kind == "batch"), 1)

    def _new_tokens(self, shapes: Mapping[str, list[int] | tuple[int, ...]]) -> int:
        ordered = sorted(self._ports, key=lambda port: self._roles[port.name].kind != "ids")
        steps = (shapes[port.name] for port in ordered if self._roles[port.name].kind not in ("mask", "cache"))
        return next((shape[1] for shape in steps if len(shape) > 1), 1)

    def _pin(self, wanted: Shapes) -> tuple[dict[object, int], int | None]:
        """The sizes that the user gave, by axis, and the batch size among them."""
        pinned: dict[object, int] = {}
        ports = {port.name: port for port in self._ports}
        for name, value in wanted.items():
            if isinstance(value, int):
                pinned[name] = value
            elif name in ports:
                if not ports[name].fits(value):
                    raise TrialError(f"`shapes` gives {list(value)} for the input `{ports[name]}`")
                pinned |= dict(zip(self.keys[name], value, strict=False))
        keys = {self.keys[name][n]: kind for (name, n), kind in self.kinds.items()}
        known = {name for name, value in wanted.items() if name in (keys if isinstance(value, int) else ports)}
        # One entry may cover many models, so a name that this one lacks matters only if it leaves an axis open.
        if (unknown := sorted(wanted.keys() - known)) and not keys.keys() <= pinned.keys():
            inputs = "; ".join(map(str, self._ports))
            raise TrialError(f"`shapes` names `{unknown[0]}`, which is no input or dynamic axis of: {inputs:.600}")
        return pinned, next((pinned[key] for key, kind in keys.items() if kind == "batch" and key in pinned), None)

    def _keys(self, port: Port) -> list[int | Key]:
        rank = self.sample[port.name].ndim if self.sample else 2
        axes = (None,) * rank if port.axes is None else port.axes
        return [(port.name, n) if axis is None else axis for n, axis in enumerate(axes)]

    def _dynamic(self, port: Port) -> list[tuple[int, Key]]:
        return [(n, key) for n, key in enumerate(self.keys[port.name]) if not isinstance(key, int)]

    def _stacks_states(self, port: Port) -> bool:
        """Recurrent states and packed caches are laid out as [layers, batch, ...]."""
        axes = self.keys[port.name]
        return len(axes) > 2 and _fixed(axes[0]) > 1 and isinstance(axes[-1], int)


def _fixed(axis: int | Key) -> int:
    return axis if isinstance(axis, int) else 0
