"""Makes feeds of any shape, from the smallest sample if there is one."""

from collections.abc import Mapping

import numpy as np

from workflow.trial.inputs.cases import InputShapes
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.roles import Role
from workflow.trial.inputs.signature import Port
from workflow.trial.inputs.sizes import Axes
from workflow.trial.inputs.values import Pattern, Style, make_mask, make_up, resize, vary


class Maker:
    def __init__(self, ports: tuple[Port, ...], roles: Mapping[str, Role], sample: Feeds | None) -> None:
        self.ports, self.roles, self.sample = ports, roles, sample
        self.axes = Axes(ports, roles, sample)
        self.style = Style()
        """The one that suits the model."""
        self.caches: Feeds = {}
        """Those of a sample whose cache is not empty, to cut others from."""
        self._rng = np.random.default_rng(0)

    def having(self, *kinds: str) -> list[str]:
        """The inputs with one of these roles."""
        return [name for name, role in self.roles.items() if role.kind in kinds]

    def feeds(self, shapes: InputShapes, style: Style | None = None) -> Feeds:
        style = style or self.style
        return {port.name: np.array(self._values(port, shapes, style), port.dtype, order="C") for port in self.ports}

    def varied(self, feeds: Feeds, pattern: Pattern) -> Feeds:
        """Other values in the same shapes."""
        varied = {}
        for name, value in feeds.items():
            role = self.roles.get(name, Role())
            changed = make_mask(value.shape, pattern, self._rng) if role.kind == "mask" else vary(value, role)
            picks_branch = role.kind in ("switch", "choice") and value.size == 1  # the other may need other shapes
            varied[name] = value if picks_branch else np.array(changed, value.dtype, order="C")
        return varied

    def _values(self, port: Port, shapes: InputShapes, style: Style) -> np.ndarray:
        assert port.dtype is not None
        role, shape = self.roles[port.name], shapes[port.name]
        is_sampled = style.from_sample or role.kind not in ("data", "ids")
        sample = self.caches.get(port.name, self.sample[port.name]) if self.sample and is_sampled else None
        if role.kind == "mask":
            return make_mask(shape, style.mask, self._rng)
        if role.kind == "positions" and len(shape) > 1:
            return np.broadcast_to(self.axes.past_length(shapes) + np.arange(shape[-1]), shape)
        if sample is None or not sample.size or sample.ndim != len(shape):
            value = np.asarray(make_up(role, shape, port.dtype, style, self._rng), port.dtype)
        else:
            value = np.asarray(resize(sample, shape), port.dtype)
            if role.kind == "data" and port.dtype.kind == "i" and len(shape) == 1:
                value = self._shorten(value, shapes)
        return vary(value, role) if style.flipped and role.kind in ("switch", "choice") else value

    def _shorten(self, value: np.ndarray, shapes: InputShapes) -> np.ndarray:
        """One integer per row may be that row's length, which must not pass the end of a cropped axis."""
        for name, sample in (self.sample or {}).items():
            for old, new in zip(sample.shape[1:], shapes.get(name, ())[1:], strict=False):
                if new < old and value.max(initial=0) <= old:
                    value = np.minimum(value, new)
        return value
