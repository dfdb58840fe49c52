"""Reads YAML into plain values, remembering the line of each so that a mistake can be pointed at."""

import os
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from workflow.spec.errors import ConfigError

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

MAX_BYTES = 4 * 2**20
MAX_VALUES = 500_000
MAX_DEPTH = 20
MAX_MERGES = 200
MAX_TEXT = 4096
"""Characters in one key or value, which is as long as a path can be."""
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}|\$\$|\$[{A-Za-z_]")
NULL = "tag:yaml.org,2002:null"
MERGE = "tag:yaml.org,2002:merge"


@dataclass
class ConfigFile:
    path: Path
    lines: dict[Place, int] = field(default_factory=dict)
    _values: int = 0
    _characters: int = 0

    def read(self) -> Any:
        """Every scalar stays text for the schema to convert: to YAML, `1e-3` is no number and `no` is no name."""
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise ConfigError(f"{self.path}: a config may hold {MAX_BYTES // 2**20} MiB at most")
            root = yaml.compose(content, yaml.SafeLoader)
        except OSError as error:
            if isinstance(error, IsADirectoryError) or self.path.parts[:1] in (("s3:",), ("hf:",)):
                raise ConfigError("this command takes a config file, and no store's URL or folder") from None
            raise ConfigError(f"{self.path}: {error.strerror}; `zoofuse init` writes a new config") from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            raise ConfigError(f"{self.path}:{line}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{self.path}: nested more than {MAX_DEPTH} deep") from None
        return self._value(root, ()) if root else {}

    def locate(self, at: Place) -> Place:
        """The part of a location that the file spells out. It leaves out `[0]` where one item stands for a list."""
        found: Place = ()
        for key in at:
            if (*found, key) in self.lines:
                found = (*found, key)
        return found

    def describe(self, at: Place, cause: str) -> str:
        """`file:line: models[0].store: cause`, on the line of the closest enclosing value that the file holds."""
        line = self.lines.get(self.locate(at), 1)
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in at).removeprefix(".")
        return f"{self.path}:{line}: {keys}: {cause}" if keys else f"{self.path}:{line}: {cause}"

    def error(self, at: Place, cause: str) -> ConfigError:
        return ConfigError(self.describe(at, cause))

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f", {error.context} on line {error.context_mark.line + 1}"
        around = (error.problem_mark.buffer or "").splitlines()[max(line - 2, 0) : line] if error.problem_mark else []
        if "\N{NO-BREAK SPACE}" in "".join(around):
            cause += "; this line or the one above holds a no-break space, where YAML needs a plain one"
        elif r"'\t'" in cause:
            cause += "; YAML takes spaces, not tabs"
        elif "alias" in cause or "got '{'" in cause:
            cause += "; put quotes around a value that starts with * or holds ${...}"
        return ConfigError(f"{self.path}:{line}: {cause}")

    def _value(self, node: yaml.Node, at: Place) -> Any:
        self._count(at, node.value if isinstance(node, yaml.ScalarNode) else "")
        if isinstance(node, yaml.ScalarNode):
            return VARIABLE.sub(lambda match: self._count(at, self._variable(match, at)), node.value)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*at, index): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [self._value(item, (*at, index)) for index, item in enumerate(node.value)]
        values = {}
        for name, (key, value) in self._pairs(node, at, set()).items():
            # A top-level `x-` key only holds anchors.
            if at or not name.startswith("x-"):
                self.lines[(*at, name)] = key.start_mark.line + 1
                values[name] = None if value.tag == NULL else self._value(value, (*at, name))
        return values

    def _count(self, at: Place, text: str) -> str:
        """Aliases let a small file stand for a vast one, so the limits are on what it expands to."""
        self._values += 1
        self._characters += len(text)
        if len(text) > MAX_TEXT:
            raise self.error(at, f"a key or a value may hold {MAX_TEXT:,} characters at most")
        if len(at) > MAX_DEPTH or self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_DEPTH} levels, {MAX_VALUES:,} values or {MAX_BYTES // 2**20} MiB"
            raise self.error(at[:2], f"expands to more than {limits}")
        return text

    def _pairs(
        self, node: yaml.Node, at: Place, seen: set[int], depth: int = 0
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own pairs, over those that it merges in with `<<`."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(at, "`<<` takes a mapping, or a list of them")
        if depth > MAX_MERGES:
            raise self.error(at, f"`<<` may be chained {MAX_MERGES} times at most")
        self._count(at, "")
        if id(node) in seen:
            return {}
        seen.add(id(node))
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(at, "a key must be a plain name")
            self._count(at, key.value)
            if key.tag == MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, pair in self._pairs(other, at, seen, depth + 1).items():
                        merged.setdefault(self._count(at, name), pair)
            elif key.value in own:
                self.lines[(*at, key.value)] = key.start_mark.line + 1
                first = own[key.value][0].start_mark.line + 1
                raise self.error((*at, key.value), f"duplicate key, first given on line {first}")
            else:
                own[key.value] = key, value
        return merged | own

    def _variable(self, match: re.Match[str], at: Place) -> str:
        name, default = match.groups()
        if match[0] == "$$":
            return "$"
        if name is None:
            raise self.error(at, "write a variable as ${NAME} or ${NAME:-default}, and a dollar sign as $$")
        if value := os.environ.get(name):
            return value
        if default is not None:
            return default
        # An empty variable would turn `s3://bucket/${PREFIX}` into another place without a word.
        cause = f"the variable {name} is {'empty' if name in os.environ else 'not set'}"
        nearest = get_close_matches(name, set(os.environ) - {name}, n=1, cutoff=0.8)
        hint = f"did you mean {nearest[0]}?" if nearest else f"set it, or write ${{{name}:-default}}"
        raise self.error(at, f"{cause}; {hint}")
