"""Has `zoofuse run` publish each model under each budget, and pulls the results. One that is there stays."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.accuracy.layout import BUDGETS, HELD_OUT, MODEL, OURS, PADDED, PADDED_BUDGET, arguments, result_folder
from benchmarks.stages.publish import zoofuse


def publish(source: Path, budget: float, padding: str, folder: Path) -> None:
    config = {
        # In a config, a dollar sign is written twice.
        "stores": {"zoo": {"url": str(source).replace("$", "$$")}, "published": {"url": "store"}},
        "targets": {"cpu": {"provider": "cpu", "precisions": ["int8"], "threads": 1}},
        "models": [{"store": "zoo", "tolerance": {"int8": budget}, "padding": padding}],
        "publish": {"store": "published"},
    }
    with tempfile.TemporaryDirectory() as work:
        path, start = Path(work, "zoofuse.yaml"), time.monotonic()
        path.write_text(json.dumps(config))  # JSON is YAML.
        if zoofuse("run", path) == 0:
            seconds = time.monotonic() - start
            zoofuse("pull", path, Path(work, "pulled"))
            shutil.copytree(Path(work, "pulled/zoo"), folder, dirs_exist_ok=True)
            shutil.copytree(Path(work, "store/manifests"), folder / "manifests", dirs_exist_ok=True)
            (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    real, out, models = arguments(__doc__)
    for model in models:
        settings = [(OURS, budget, "any") for budget in BUDGETS]
        if "attention_mask" in np.load(real / model / HELD_OUT):
            settings.append((PADDED, PADDED_BUDGET, "right"))
        for who, budget, padding in settings:
            if not ((folder := result_folder(out, who, str(budget), model)) / MODEL).exists():
                publish(real / model, budget, padding, folder)
