"""The work folder: where steps leave things for each other, and for the next call."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[1]
"""The source that is being measured."""


class BenchmarkError(Exception):
    """Something for the caller to put right."""


@dataclass(frozen=True)
class Workspace:
    folder: Path
    zoo: Path
    device: str
    """`cpu`, `cuda` or `mock`."""
    precision: str

    @property
    def provider(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    def argument(self) -> str:
        """For a step's command line."""
        return json.dumps([str(self.folder), str(self.zoo), self.device, self.precision])

    @classmethod
    def from_argument(cls, argument: str) -> Self:
        folder, zoo, device, precision = json.loads(argument)
        return cls(Path(folder), Path(zoo), device, precision)

    def original(self, model: str) -> Path:
        return self.zoo / model / "model.onnx"

    def optimized(self, peer: str, model: str) -> Path:
        return self.folder / "peers" / peer / model / "model.onnx"

    def pulled(self, model: str) -> Path:
        return self.folder / "pulled" / "zoo" / model / "model.onnx"

    def log(self, step: str) -> Path:
        return self.folder / "logs" / step

    def result(self, step: str) -> Path:
        return self.folder / "results" / step


def write_whole(path: Path, text: str) -> None:
    """However the writer is stopped, a reader finds the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def write_json(path: Path, document: object) -> None:
    write_whole(path, json.dumps(document, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    """Empty where nothing has been written yet."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Leaves out a last line that is still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
