"""A whole config: its sections together, what they say about each other, and the models that they pick."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, PrivateAttr, ValidationError, model_validator

import fusions
from fusions.recipe import DEFAULT_PROVIDER
from workflow.spec.config_globs import is_graph, matches, reaches
from workflow.spec.config_sections import Cluster, Limits, ModelEntry, Publish, StoreConfig, Target, Words
from workflow.spec.config_types import Mistake, Name, Section, explain, one_or_more, shorthand
from workflow.spec.config_yaml import ConfigFile, Place
from workflow.spec.errors import ConfigError, suggestion, unknown
from workflow.spec.location import Location
from workflow.spec.trial import Measure, TrialSettings

CHECKPOINT = re.compile(r"\.(safetensors|pth?|ckpt|h5|msgpack)$|pytorch_model[^/]*\.bin$")


class Config(Section):
    """A zoofuse config."""

    model_config = ConfigDict(json_schema_extra={"patternProperties": {"^x-": {}}})

    stores: dict[Name, Annotated[StoreConfig, shorthand(StoreConfig, "url")]]
    fusion_sets: dict[str, Words] = Field(default_factory=dict)
    """Named lists of fusions. `default` is built in and holds every fusion."""
    targets: Annotated[dict[Name, Annotated[Target, shorthand(Target, "provider")]], Field(min_length=1)] = Field(
        default_factory=lambda: {DEFAULT_PROVIDER: Target(provider=DEFAULT_PROVIDER)}
    )
    """The default is one target, `cpu`."""
    models: Annotated[tuple[ModelEntry, ...], one_or_more(ModelEntry), Field(min_length=1)]
    publish: Annotated[Publish, shorthand(Publish, "store")]
    cluster: Annotated[Cluster, shorthand(Cluster, "address")] = Field(default_factory=Cluster)
    limits: Limits = Field(default_factory=Limits)

    _file: ConfigFile = PrivateAttr(default_factory=lambda: ConfigFile(Path("config")))

    @property
    def sources(self) -> list[str]:
        """The names of the stores that models come from."""
        return list(dict.fromkeys(entry.store for entry in self.models))

    @property
    def published(self) -> Location:
        return self.stores[self.publish.store].location

    def origin(self, name: str) -> str:
        """What tells a source from another that goes by the same name in another config.

        A folder's links are not followed, so `current` may be pointed at the next release. A server is named only if
        it is not the publish store's, since one server can have several addresses.
        """
        store = self.stores[name]
        if store.kind == "s3" and _server(store) != _server(self.stores[self.publish.store]):
            return f"{store.url} at {_server(store) or 'AWS'}"
        return store.url

    def select(self, store: str, paths: Iterable[str]) -> dict[str, dict[str, ModelEntry]]:
        """Pick the models from a store's listing: path -> target -> the entry that applies."""
        paths = list(paths)
        graphs = sorted(filter(is_graph, paths))
        chosen: dict[str, dict[str, ModelEntry]] = {}
        for index, entry in enumerate(self.models):
            if entry.store == store:
                for path in self._picked_by(index, graphs, paths):
                    chosen.setdefault(path, {}).update(dict.fromkeys(entry.targets or self.targets, entry))
        return chosen

    def trial_settings(self, entry: ModelEntry, target: str) -> TrialSettings:
        device = self.targets[target]
        return TrialSettings(
            provider=device.provider,
            precisions=tuple(dict.fromkeys(device.precisions)),
            threads=device.threads,
            runtime=device.runtime,
            runtime_path=device.runtime_path,
            fusion_sets=tuple(dict.fromkeys(self.fusion_sets.get(name) for name in entry.fusion_sets)),
            race_seconds=entry.time_budget,
            repair_seconds=entry.repair_budget,
            timeout_seconds=entry.timeout,
            limit_seconds=entry.time_limit,
            padding=entry.padding,
            min_speedup=entry.min_speedup,
            require=entry.require,
            tolerance=entry.tolerance,
            shapes=entry.shapes,
            custom_ops=entry.custom_ops,
            accept=entry.accept,
            measure=Measure(**entry.measure.model_dump()) if entry.measure else None,
            samples=entry.samples,
        )

    def _picked_by(self, index: int, graphs: list[str], paths: list[str]) -> list[str]:
        entry, picked = self.models[index], []
        for position, pattern in enumerate(entry.include):
            found = [path for path in graphs if matches(pattern, path)]
            if not found:
                cause = f"'{pattern}' matches no .onnx file in {self.stores[entry.store].location.url}"
                raise self._file.error(("models", index, "include", position), cause + _hint(pattern, graphs, paths))
            picked += [path for path in found if not entry.excludes(path)]
        if not picked:
            raise self._file.error(("models", index, "exclude"), "this excludes every model of the entry")
        return picked

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        for at, kind, name, valid in self._references():
            if name not in valid:
                raise Mistake(at, unknown(kind, name, valid))
        if self.stores[self.publish.store].kind == "hf":
            raise Mistake(("publish", "store"), "a Hugging Face store is read only; publish to S3 or a folder")
        for index, entry in enumerate(self.models):
            if _reads_back(entry, self.stores[entry.store], self.stores[self.publish.store]):
                cause = f"what is published to '{self.publish.store}' would be read back by models[{index}]"
                raise Mistake(("publish", "store"), f"{cause}; publish outside '{entry.store}', or exclude that folder")
        return self

    def _references(self) -> Iterator[tuple[Place, str, str, Iterable[str]]]:
        """Each use of a name: where it stands, what it names, and the names that are valid there."""
        uses_fusions = self.fusion_sets or any(entry.require for entry in self.models)
        available = fusions.available() if uses_fusions else {}
        for set_name, names in self.fusion_sets.items():
            for position, name in enumerate(names):
                yield ("fusion_sets", set_name, position), "fusion", name, available
        for index, entry in enumerate(self.models):
            yield ("models", index, "store"), "store", entry.store, self.stores
            for position, name in enumerate(entry.fusion_sets):
                yield ("models", index, "fusion_sets", position), "fusion set", name, ["default", *self.fusion_sets]
            for position, name in enumerate(entry.targets or ()):
                yield ("models", index, "targets", position), "target", name, self.targets
            for name in entry.require:
                yield ("models", index, "require", name), "fusion", name, available
        yield ("publish", "store"), "store", self.publish.store, self.stores


def load_config(path: Path | str) -> Config:
    """Read and check a config. A `ConfigError` has one line for each mistake: file, line, key and cause."""
    file = ConfigFile(Path(path))
    try:
        if not (content := file.read()):
            raise ConfigError(f"{file.path} is empty; delete it, and `zoofuse init` writes a config to start from")
        config = Config.model_validate(content, context=file.path.absolute().parent)
    except ValidationError as error:
        raise ConfigError(explain(error, file)) from None
    config._file = file
    return config


def _hint(pattern: str, graphs: list[str], paths: list[str]) -> str:
    checkpoints = (path for path in paths if CHECKPOINT.search(path) and (not graphs or matches(pattern, path)))
    if checkpoint := min(checkpoints, default=None):
        return f"; {checkpoint} must be exported first, as by `optimum-cli export onnx --model NAME FOLDER`"
    deeper = f"**/{pattern}"
    if any(matches(deeper, path) for path in graphs):
        return f"; did you mean '{deeper}'?"
    return suggestion(pattern, graphs) if graphs else ", which holds none"


def _server(store: StoreConfig) -> str:
    """Empty for AWS, and for what is not S3. It is published, so any credentials in it are left out."""
    endpoint = store.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    host = endpoint.lower().rstrip("/").rpartition("//")[2].rpartition("@")[2]
    return re.sub("^localhost", "127.0.0.1", host) if store.kind == "s3" else ""


def _reads_back(entry: ModelEntry, source: StoreConfig, published: StoreConfig) -> bool:
    if _server(source) != _server(published):
        return False
    root, artifacts = source.location.url.rstrip("/") + "/", published.location.url + "/artifacts/"
    if not artifacts.startswith(root):
        return root.startswith(artifacts)
    folder = artifacts.removeprefix(root)
    return not entry.excludes(folder) and any(reaches(pattern, folder.rstrip("/")) for pattern in entry.include)
