"""The real job on some models, as a user does it: `zoofuse run`, `zoofuse pull`, and a request through `open_model`."""

import glob
import json
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.race.contestants import Contestants, relative_error
from benchmarks.workspace import Workspace, read_json, write_json


def zoofuse(*arguments: str | Path) -> int:
    return subprocess.run([sys.executable, "-m", "workflow", *arguments]).returncode


def write_config(workspace: Workspace, settings: dict[str, Any], models: list[str]) -> Path:
    path = workspace.folder / "zoofuse.yaml"
    config = {
        # In a config, a dollar sign is written twice.
        "stores": {"zoo": {"url": str(workspace.zoo).replace("$", "$$")}, "published": {"url": "store"}},
        "targets": {"device": {"provider": workspace.provider, "precisions": [workspace.precision]}},
        "models": [settings | {"store": "zoo", "include": [f"{glob.escape(model)}/model.onnx" for model in models]}],
        "publish": {"store": "published"},
    }
    write_json(path, config)  # JSON is YAML.
    return path


def published(workspace: Workspace, model: str) -> dict[str, Any]:
    """What the manifest says of the model's latest attempt."""
    store = workspace.folder / "store"
    manifest = read_json(store / f"manifests/{read_json(store / 'current.json').get('manifest')}.json")
    for record in (*manifest.get("failures", ()), *manifest.get("entries", ())):
        if record["model"] == f"zoo/{model}/model.onnx":
            return {"failure": record.get("reason"), "verdict": record.get("verdict")}
    return {"failure": "it is not in the manifest"}


def serve(workspace: Workspace, model: str) -> dict[str, Any]:
    """Compares the pulled model with the original on each sample."""
    contestants = Contestants(workspace, model)
    samples = (dict(np.load(path)) for path in workspace.original(model).parent.glob("*.npz"))
    try:
        errors = [relative_error(contestants.call_ours(feeds), contestants.call_original(feeds)) for feeds in samples]
    except Exception as error:
        traceback.print_exception(error)
        return {"failure": f"open_model: {error}"}
    served = contestants.judge(errors)
    return {"failure": None if served["right"] else "it is wrong through open_model", "error": served["error"]}


def run_and_pull(workspace: Workspace, settings: dict[str, Any], models: list[str]) -> dict[str, dict[str, Any]]:
    config = write_config(workspace, settings, models)
    # `run` would keep its earlier result, and a step that has ended comes again only to be redone.
    redone = any(_mark_of_an_end(workspace, model).exists() for model in models)
    if (status := zoofuse("run", config, *(["--force"] if redone else []))) not in (0, 1):
        return {model: {"failure": f"`zoofuse run` ended with status {status}"} for model in models}
    zoofuse("pull", config, workspace.folder / "pulled")
    return {model: published(workspace, model) | {"settings": settings} for model in models}


def _mark_of_an_end(workspace: Workspace, model: str) -> Path:
    return workspace.folder / "tried" / model


def main(workspace: Workspace, settings: dict[str, Any], models: list[str]) -> None:
    paths = {model: workspace.result(f"run.{model}") for model in models}
    for path in paths.values():
        path.unlink(missing_ok=True)
    results: dict[str, dict[str, Any]] = {model: {"failure": "it was not exported"} for model in models}
    if exported := [model for model in models if workspace.original(model).exists()]:
        results |= run_and_pull(workspace, settings, exported)
    for model, result in results.items():  # The verdicts are kept even if serving crashes.
        write_json(paths[model], result | {"failure": result["failure"] or "open_model has not answered"})
        write_json(_mark_of_an_end(workspace, model), {})
    for model, result in results.items():
        if not result["failure"]:
            write_json(paths[model], result | serve(workspace, model))


if __name__ == "__main__":
    main(Workspace.from_argument(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
