"""What a serving host does with a published zoo. The commands and `import zoofuse` both come here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workflow.architecture import ARCHITECTURES, get_host_architecture, normalize_architecture
from workflow.paths import exists, is_directory, resolve_path
from workflow.report.text import counted
from workflow.serving import pull as pulling
from workflow.serving.bundle import PLAIN, Layout
from workflow.serving.server import Server
from workflow.serving.triton import TRITON
from workflow.spec.errors import RefusedError, WorkflowError, unknown
from workflow.spec.location import Location
from workflow.zoo import Zoo

if TYPE_CHECKING:
    from workflow.spec.config import Config

LAYOUTS = {layout.name: layout for layout in (PLAIN, TRITON)}
PathLike = str | os.PathLike[str]


@dataclass
class PullResult(pulling.Pull):
    manifest: str = ""
    target: str = ""


class PullError(WorkflowError):
    """Some models keep their previous files. `result` says which and why, and what became of the others."""

    def __init__(self, result: PullResult) -> None:
        model, cause = min(result.failed.items())
        others = len(result.failed) - 1
        super().__init__(f"cannot pull {model}: {cause}" + (f" ({counted(others, 'other')} failed too)" * bool(others)))
        self.result = result


def open_zoo(where: PathLike | Zoo, **store: Any) -> tuple[Zoo, "Config | None"]:
    """By the publish store's URL or folder, with the keys that a config would give it; or by a config."""
    if isinstance(where, Zoo):
        return where, None
    where = os.fspath(where)
    if "://" in where or is_directory(Path(where)):
        return Zoo.at(_location(where, store)), None
    if not exists(Path(where)) and not where.lower().endswith((".yaml", ".yml")):
        raise RefusedError(f"{where} is neither a store's folder nor a config; a bucket's URL starts with s3://")
    if not find_spec("workflow.spec.config"):
        raise RefusedError(f"zoofuse-client reads no config: give the publish store's URL or folder for {where}")
    from workflow.spec.config import load_config

    config = load_config(where)
    return Zoo.at(replace(config.published, **store)), config


def pull(
    url: PathLike | Zoo,
    dest: PathLike,
    *,
    target: str | None = None,
    only: str | Sequence[str] | None = None,
    manifest: str | None = None,
    layout: str = PLAIN.name,
    runtime: str | None = None,
    triton: str | None = None,
    architecture: str | None = None,
    progress: bool = False,
    **store: Any,
) -> PullResult:
    """Bring `dest` up to date with the published zoo, as `zoofuse pull` does with the options of the same names.

    `store` takes a store's keys, such as `endpoint` or `profile`. If a model fails, the others are still pulled, and
    `PullError` is raised.
    """
    if layout not in LAYOUTS:
        raise RefusedError(unknown("layout", layout, LAYOUTS))
    chosen, root = LAYOUTS[layout], Path(dest)
    server = Server.named(runtime, triton) or (Server.oldest_triton() if chosen is TRITON else Server.installed())
    guarded = _restrict_to_architecture(server.guarding(chosen) if server else chosen, architecture)
    patterns = [only] if isinstance(only, str) else list(only or ())
    zoo, config = open_zoo(url, **store)
    if config and chosen is PLAIN:
        _refuse_sources(config, root)
    wanted = zoo.named(manifest) if manifest else zoo.published()
    target = pulling.chosen_target(wanted, target, config.targets if config else ())
    done = pulling.pull(wanted, target, zoo.store, root, guarded, patterns, progress)
    result = PullResult(**vars(done), manifest=wanted.id, target=target)
    if result.failed:
        raise PullError(result)
    return result


def _restrict_to_architecture(layout: Layout, name: str | None) -> Layout:
    if name is None:
        advice = "if another host will serve it, give that host's architecture with --architecture"
        return layout.restrict_to_architecture(get_host_architecture(), advice)
    if (architecture := normalize_architecture(name)) not in ARCHITECTURES:
        raise RefusedError(unknown("architecture", name, ARCHITECTURES))
    return layout.restrict_to_architecture(architecture)


def _location(url: str, settings: dict[str, Any]) -> Location:
    try:
        location = Location.of(url, **settings)
    except ValueError as error:
        raise RefusedError(f"that is no store's URL: {error}") from None
    if location.kind == "hf":
        raise RefusedError("a zoo is published to S3 or a folder, and never to Hugging Face")
    return location


def _refuse_sources(config: "Config", dest: Path) -> None:
    for name in config.sources:
        if str(resolve_path(dest / name)) == config.stores[name].location.url:
            raise RefusedError(f"{dest / name} holds the originals; pull into another folder")
