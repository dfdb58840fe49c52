"""The sections of a config: each one's keys, defaults and own checks."""

import re
from pathlib import Path
from typing import Annotated, Any, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fusions.backends import BACKENDS, version_of
from fusions.precisions import PRECISIONS
from fusions.recipe import Padding, variants
from workflow.spec.config_globs import matches
from workflow.spec.config_types import Mistake, Seconds, Section, choice, one_or_more
from workflow.spec.location import PATIENCE, TIMEOUT, Addressing, Kind, Location, kind_of, local_path, tidy_url
from workflow.spec.trial import Shapes, TrialSettings

TRIAL = TrialSettings()
AnyPrecision = Annotated[str, choice("precision", PRECISIONS)]
Words = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_more(str)]


class StoreConfig(Section):
    """A place that holds models."""

    url: str
    """`s3://bucket/prefix`, `hf://owner/repository` (read only), or a folder, relative to this file."""
    endpoint: str | None = None
    """The address of an S3-compatible server. The default is AWS."""
    region: str | None = None
    profile: str | None = None
    """The AWS profile that holds this store's credentials."""
    addressing: Annotated[Addressing, choice("addressing style", get_args(Addressing))] = "auto"
    """Whether the bucket's name goes in the path or in the host name."""
    anonymous: bool = False
    """Send no credentials, as to a public bucket."""
    requester_pays: bool = False
    """Agree to pay for reading a bucket whose owner asks for that."""
    kms_key: str | None = None
    """The KMS key to write with. The default is the bucket's own."""
    patience: Seconds = PATIENCE
    """How long a request is tried again while the store is down or throttling."""
    timeout: Seconds = TIMEOUT
    """After how long a silence one try at a request has failed."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.url)

    @property
    def location(self) -> Location:
        return Location.of(**self.model_dump())

    @field_validator("url")
    @classmethod
    def _tidy_url(cls, url: str, info: ValidationInfo) -> str:
        return tidy_url(url, _folder(info))

    @field_validator("endpoint")
    @classmethod
    def _tidy_endpoint(cls, endpoint: str) -> str:
        if "@" in endpoint:
            raise ValueError("credentials come from boto3's usual chain, never from an address")
        address = urlsplit(endpoint.strip().rstrip("/"))
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError("expected an address that starts with http:// or https://")
        return address.geturl()

    @model_validator(mode="after")
    def _s3_keys_need_s3(self) -> Self:
        extra = sorted(self.model_dump(exclude_defaults=True, exclude={"url", "patience", "timeout"}))
        if extra and self.kind != "s3":
            raise Mistake((extra[0],), "only a store whose url starts with s3:// takes this key")
        return self


class Target(Section):
    """A kind of device that models are built for, and timed on."""

    provider: Annotated[str, choice("provider", BACKENDS)]
    accelerator: str | None = None
    """Ray's name for the kind of GPU, such as `H100`. The default is any GPU."""
    precisions: Annotated[tuple[AnyPrecision, ...], one_or_more(AnyPrecision), Field(min_length=1)] = TRIAL.precisions
    """The precisions to race. `fp32` keeps the model's own types."""
    threads: PositiveInt | None = None
    """Threads for each onnxruntime session. The default is one for each core."""
    runtime: str | None = None
    """The version of onnxruntime that will serve the models, such as `1.23`. The default is the installed one."""
    runtime_path: str | None = None
    """A directory on every worker that holds that version. By default each worker installs it, once."""

    @field_validator("runtime")
    @classmethod
    def _known_version(cls, runtime: str) -> str:
        version_of(runtime := runtime.strip().removeprefix("v"))
        return runtime

    @field_validator("runtime_path")
    @classmethod
    def _locate(cls, path: str, info: ValidationInfo) -> str:
        return str(local_path(path, _folder(info)))

    @model_validator(mode="after")
    def _fits_provider(self) -> Self:
        if self.runtime_path and not self.runtime:
            raise Mistake(("runtime_path",), "say with `runtime` which version that folder holds")
        if self.accelerator and not BACKENDS[self.provider].on_gpu:
            able = " or ".join(f"`provider: {name}`" for name, backend in BACKENDS.items() if backend.on_gpu)
            raise Mistake(("accelerator",), f"an accelerator needs {able}")
        try:
            for precision in self.precisions:
                variants(self.provider, precision)
        except ValueError as error:
            raise Mistake(("precisions",), str(error)) from None
        return self


def _for_every_precision(given: Any) -> Any:
    return given if isinstance(given, dict) else dict.fromkeys(PRECISIONS, given)


def _locate_callable(named: str, info: ValidationInfo) -> str:
    module, _, function = named.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError("expected module:function or file.py:function")
    return f"{local_path(module, _folder(info))}:{function}" if module.endswith(".py") else named


Function = Annotated[str, AfterValidator(_locate_callable)]


class OwnMeasure(Section):
    """Your own measure of a model's outputs."""

    function: Function
    """`module:function` or `file.py:function`, called as `function(inputs, original, candidate)` for a number."""
    budget: PositiveFloat
    """How far a candidate's score may be from that of the original's own outputs."""
    replaces_l2: bool = False
    """Judge a quantized model on the samples by this measure, in place of the default limits."""


class ModelEntry(Section):
    """Some of a store's models, and how to treat them. Where entries overlap on a target, the last one applies."""

    store: str
    include: Annotated[Words, Field(min_length=1)] = ("**/*.onnx",)
    """Files or folders in the store. `*` stays within a folder, and `**` crosses folders."""
    exclude: Words = ()
    side_files: Words = ()
    """Further files to publish with each model: patterns relative to the directory of its `.onnx` file."""
    fusion_sets: Annotated[Words, Field(min_length=1)] = ("default",)
    """The sets to race. `default` holds every fusion."""
    targets: Annotated[Words, Field(min_length=1)] | None = None
    """The default is all of them."""
    padding: Annotated[Padding, choice("padding", get_args(Padding))] = TRIAL.padding
    """`right` promises that callers pad on the right and ignore padded positions, which allows faster kernels."""
    min_speedup: NonNegativeFloat = TRIAL.min_speedup
    """The gain below which the original is published. 0 publishes the best right candidate whatever it gains."""
    require: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Fail the model unless each of these fusions fired at least this often."""
    tolerance: Annotated[
        dict[AnyPrecision, PositiveFloat],
        BeforeValidator(_for_every_precision, json_schema_input_type=float | dict[AnyPrecision, float]),
    ] = Field(default_factory=dict)
    """The relative error allowed: one number, or one for each precision. The default follows the precision."""
    shapes: Annotated[tuple[Shapes, ...], one_or_more(Shapes)] = ()
    """The sizes to time, by dynamic axis (`batch: 8`) or by input (`pixels: [1, 3, 224, 224]`)."""
    custom_ops: Words = ()
    """Custom-operator libraries, which must be at the same path on every worker."""
    accept: Function | None = None
    """Your own check, `module:function` or `file.py:function`, called as `function(inputs, original, candidate)`."""
    measure: OwnMeasure | None = None
    samples: Annotated[str, Field(min_length=1)] | None = None
    """A file or a folder of samples, relative to this file: text, images, sounds or `.npz`."""
    time_budget: Seconds = TRIAL.race_seconds
    """How long an undecided race may go on."""
    repair_budget: Seconds = TRIAL.repair_seconds
    """How long the search for the rewrites that make a candidate wrong may go on."""
    timeout: Seconds = TRIAL.timeout_seconds
    """How long one build, load or run may take before it counts as hung."""
    time_limit: Seconds = TRIAL.limit_seconds
    """How long a job may work in all. It then publishes the best that it has proven."""

    @field_validator("custom_ops")
    @classmethod
    def _locate_libraries(cls, libraries: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return tuple(str(local_path(library, _folder(info))) for library in libraries)

    @field_validator("samples")
    @classmethod
    def _locate_samples(cls, samples: str, info: ValidationInfo) -> str:
        if "://" in samples:
            raise ValueError("expected a file or a folder; samples in a store are found beside their model")
        return str(local_path(samples, _folder(info)))

    def excludes(self, path: str) -> bool:
        return any(matches(pattern, path) for pattern in self.exclude)


class Publish(Section):
    """Where the results go."""

    store: str
    metrics: Path | None = None
    """A file that each run replaces with its Prometheus metrics."""
    prune: bool = False
    """Unpublish the models that the config no longer selects, or whose source is gone, as `run --prune` does."""

    @field_validator("metrics")
    @classmethod
    def _locate(cls, path: Path, info: ValidationInfo) -> Path:
        return local_path(path, _folder(info))


class Cluster(Section):
    """Where the work runs."""

    address: str = "local"
    """`local` starts a Ray of its own, `auto` joins this machine's, and `ray://host:port` or `host:port` a head's."""
    wait: Seconds = 600
    """How long to wait for a node that can serve a target, which allows for autoscaling from zero."""
    max_in_flight: PositiveInt | None = None
    """The most jobs under way at once. The default follows the size of the cluster."""
    retries: NonNegativeInt = 2
    """How often a job is tried again after losing its worker."""

    @field_validator("address")
    @classmethod
    def _tidy_address(cls, address: str) -> str:
        address = address.strip().rstrip("/").lower()
        head = re.fullmatch(r"(ray://)?([\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", address)
        if address not in ("local", "auto") and not (head and (head[1] or head[3]) and int(head[3] or 0) < 2**16):
            raise ValueError("expected local, auto, ray://host:port or host:port; a dashboard's address will not do")
        return address


class Limits(Section):
    """How much a run takes on."""

    model_size: ByteSize = ByteSize(64 * 2**30)
    """The largest model, weights included, such as `20GiB`."""
    deadline: Seconds | None = None
    """How long a run may work. It then publishes the best that is proven, and leaves the rest to the next run."""


def _folder(info: ValidationInfo) -> Path:
    return info.context or Path.cwd()
