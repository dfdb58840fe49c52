"""Finds the changes to a model's inputs and outputs that break its callers."""

from collections.abc import Iterator

from workflow.records.manifest import Entry
from workflow.records.verdict import Port


def find_breaking_changes(previous: Entry, new: Entry) -> list[str]:
    """Describe each way in which a call that works on `previous` fails, or means something else, on `new`."""
    old_verdict, new_verdict = previous.verdict, new.verdict
    if not (old_verdict.gives and new_verdict.gives):  # Every model has an output, so no ports were recorded.
        return []
    # An unverified entry has only the declared shapes, in which an output's rank is often unknown.
    has_inferred_shapes = bool(previous.verification and new.verification)
    return [
        *_compare_inputs(old_verdict.takes, new_verdict.takes),
        *_compare_outputs(old_verdict.gives, new_verdict.gives, has_inferred_shapes),
    ]


def _compare_inputs(old_ports: tuple[Port, ...], new_ports: tuple[Port, ...]) -> Iterator[str]:
    """An input may accept more than before. Inputs are fed by name, so their order does not matter."""
    unmatched = {port.name: port for port in new_ports}
    for old in old_ports:
        if (new := unmatched.pop(old.name, None)) is None:
            yield f"input `{old.name}` was removed or renamed"
        elif not _is_same_type(old.type, new.type) and new.type != f"optional({old.type})":
            yield f"input `{old.name}` changed from {old.type} to {new.type}"
        elif not _accepts_shape(new, old):
            yield f"input `{old.name}` changed from shape {_format_shape(old)} to {_format_shape(new)}"
    yield from (f"input `{name}` is new and required" for name, port in unmatched.items() if not _is_optional(port))


def _compare_outputs(
    old_ports: tuple[Port, ...], new_ports: tuple[Port, ...], has_inferred_shapes: bool
) -> Iterator[str]:
    """Outputs may be appended. `session.run(None, ...)` returns a list, so an output's index matters too."""
    indices = {port.name: index for index, port in enumerate(new_ports)}
    for old_index, old in enumerate(old_ports):
        if (index := indices.get(old.name)) is None:
            yield f"output `{old.name}` was removed or renamed"
            continue
        new = new_ports[index]
        has_known_ranks = has_inferred_shapes or bool(old.shape and new.shape)
        if not _is_same_type(old.type, new.type):
            yield f"output `{old.name}` changed from {old.type} to {new.type}"
        elif has_known_ranks and _have_conflicting_shapes(old, new):
            yield f"output `{old.name}` changed from shape {_format_shape(old)} to {_format_shape(new)}"
        elif index != old_index:
            yield f"output `{old.name}` moved from index {old_index} to {index}"


def _accepts_shape(new: Port, old: Port) -> bool:
    """Whether the input `new` takes every shape that `old` does. onnxruntime checks nothing against an empty one."""
    if len(new.shape) != len(old.shape):
        return not new.shape
    return all(size == old_size for size, old_size in zip(new.shape, old.shape, strict=True) if _is_fixed(size))


def _have_conflicting_shapes(old: Port, new: Port) -> bool:
    """A symbolic output axis conflicts with no size: it follows the inputs, or shape inference did not resolve it."""
    if len(old.shape) != len(new.shape):
        return True
    return any(_is_fixed(a) and _is_fixed(b) and a != b for a, b in zip(old.shape, new.shape, strict=True))


def _is_same_type(old: str, new: str) -> bool:
    """An unverified entry names a container without its element type: `sequence` for `seq(tensor(float))`."""
    if "(" in old and "(" in new:
        return old == new
    return old[: len("seq")] == new[: len("seq")]


def _is_optional(port: Port) -> bool:
    return port.type.startswith("optional")


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size >= 0


def _format_shape(port: Port) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"
