"""Where the stages find one another's files."""

import argparse
from pathlib import Path

BUDGETS = (0.02, 0.05, 0.1)
PADDED_BUDGET = 0.05
OURS, PADDED = "zoofuse", "zoofuse, padding: right"
MODEL, HELD_OUT = "model.onnx", "held_out/test.npz"


def arguments(description: str | None) -> tuple[Path, Path, list[str]]:
    """The folder of models with real inputs, the one for results, and the models' names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("real", type=Path, help="what `inputs` wrote")
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="by default, all")
    given = parser.parse_args()
    models = given.models or sorted(path.parent.name for path in given.real.glob(f"*/{MODEL}"))
    return given.real.absolute(), given.out.absolute(), models


def result_folder(out: Path, who: str, setting: str, model: str) -> Path:
    return out / "models" / who / setting / model
